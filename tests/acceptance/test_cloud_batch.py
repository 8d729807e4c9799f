"""Cloud Batch's stand-in from real Airflow. Its faults are in `tests/backends/cloud_batch`."""

import json

import pytest

from scripts.local_airflow import wait_until
from tests.acceptance.scenario import controller_of


@pytest.fixture
def backend(airflow, stand_in):
    """The id of a jobgrid connection that leads to the stand-in."""
    conn_id, extra = (
        stand_in.endpoint.replace(":", "-"),
        {"backend": "cloud_batch", "endpoint": stand_in.endpoint},
    )
    airflow.api(
        "POST", "/connections", {"connection_id": conn_id, "conn_type": "jobgrid", "extra": json.dumps(extra)}
    )
    return conn_id


def test_two_thousand_items_get_their_own_results_from_a_handful_of_batch_jobs(airflow, stand_in, backend):
    run = airflow.trigger("squares_on_cloud_batch", backend=backend, count=2000)
    assert (run.wait(), run.xcom("check")) == ("success", 2000)
    assert len(stand_in.created) == 2


def test_marking_the_task_failed_cancels_its_batch_job(start, stand_in, backend):
    run = start("elsewhere", backend=backend)
    run.wait_for_log("job", "waiting at the gate")
    run.mark("job", "failed")
    wait_until(lambda: run.jobs()[0]["state"] == "cancelled", run.jobs)
    assert stand_in.calls["CancelJob"] >= 1


def test_two_preemptions_spend_no_retry_and_the_third_attempt_is_on_demand(start, stand_in, backend):
    run = start("elsewhere", backend=backend)
    for attempt in (1, 2):
        wait_until(lambda n=attempt: run.starts() == {"job": n}, run.starts)
        assert stand_in.preempt(stand_in.created[-1].job_id, 0)
    run.touch()
    assert (run.wait(), run.xcom("job"), run.tasks["job"]["try_number"]) == ("success", 3, 1)
    models = [
        sent.job.allocation_policy.instances[0].policy.provisioning_model.name for sent in stand_in.created
    ]
    assert models == ["SPOT", "SPOT", "STANDARD"]


def test_a_job_that_fails_before_its_task_runs_ends_the_airflow_task_with_why(start, stand_in, backend):
    stand_in.refuse_vms("no such machine")
    stand_in.throttle("GetJob", 2)
    run = start("elsewhere", backend=backend)
    assert run.wait() == "failed"
    assert "failed with cause unschedulable: its Batch job failed (" in run.log("job")
    assert "no such machine" in run.log("job")


@pytest.mark.alone
def test_a_lost_create_reply_and_a_controller_killed_just_after_run_the_work_once(
    start, airflow, stand_in, backend
):
    stand_in.lose_reply("CreateJob")
    controller = controller_of(airflow.process("triggerer"))
    run = start("elsewhere", backend=backend)
    wait_until(lambda: stand_in.created, "the Batch job", pause=0.02)
    controller.kill()
    run.touch()
    assert (run.wait(), run.starts(), len(stand_in.created)) == ("success", {"job": 1}, 1)

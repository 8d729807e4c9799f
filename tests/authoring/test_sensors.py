"""Mistakes in sensors, watchers and announcements show when the DAG is parsed."""

from datetime import timedelta

import pytest
from airflow.sdk import DAG

from airflow_jobgrid import (
    InvalidJobError,
    Job,
    JobEventSensor,
    JobEventTrigger,
    JobGroup,
    JobGroupSensor,
    JobOperator,
    Webhook,
)

JOB = Job(command=["true"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: JobEventTrigger(kind="job_fail"), "Did you mean 'job_failed'"),
        (lambda: JobEventTrigger(labels={"a": "b"}), "Only jobs have labels"),
        (lambda: JobEventTrigger(kind="job_failed", state="failed"), "Only the end of a group"),
        (lambda: JobEventSensor(task_id="s", group="g", fraction_done=80), "such as 0.8"),
        (lambda: JobEventSensor(task_id="s", fraction_done=0.8), "needs group="),
        (
            lambda: JobEventSensor(task_id="s", group="g", external_dag_id="d", fraction_done=1),
            "external_run_id",
        ),
        (lambda: JobGroupSensor(task_id="s", group="g", failed_states=["fail"]), "Did you mean 'failed'"),
        (
            lambda: JobGroupSensor(task_id="s", group="g", external_run_id="r", execution_delta=timedelta(1)),
            "not both",
        ),
        (lambda: Webhook("https://example.org/hook"), "not the address itself"),
        (lambda: JobOperator(task_id="t", job=JOB, webhook="https://example.org/hook"), r"takes Webhook\("),
        (lambda: JobOperator(task_id="t", job=JOB, markers="s3://ann:pw@bucket/x"), "password"),
        (lambda: JobGroup("g", markers=JobOperator(task_id="t", job=JOB).output), "no XComArg"),
    ],
)
def test_a_mistake_is_named(make, message):
    with DAG("dag"), pytest.raises(InvalidJobError, match=message):
        make()


def test_a_watcher_is_the_same_trigger_however_its_filter_is_spelt():
    one, other = (
        JobEventTrigger(state=["failed", "cancelled"]),
        JobEventTrigger(state=("cancelled", "failed"), kind="finished"),
    )
    path, arguments = one.serialize()
    assert (path, arguments) == other.serialize() == JobEventTrigger(**arguments).serialize()
    assert path == "airflow_jobgrid.triggers.JobEventTrigger"


@pytest.mark.parametrize(
    ("mode", "given", "used"), [("reschedule", 1, 10), ("reschedule", 60, 60), ("poke", 1, 1)]
)
def test_a_sensor_is_not_rescheduled_while_its_last_process_lingers(mode, given, used):
    assert JobEventSensor(task_id="s", mode=mode, poke_interval=given).poke_interval == used

"""Pods from real Airflow. The ways in which pods go wrong are in `tests/backends/kubernetes`."""

import json

import pytest

from scripts.local_airflow import wait_until
from tests.support.kubernetes import BUSYBOX


@pytest.fixture
def backend(airflow, namespace):
    """The id of a jobgrid connection that leads to the namespace."""
    cluster = {
        "connection_id": f"{namespace.name}-cluster",
        "conn_type": "kubernetes",
        "extra": json.dumps(namespace.connections["lab"]),
    }
    extra = {"backend": "kubernetes", "conn_id": cluster["connection_id"]}
    airflow.api("POST", "/connections", cluster)
    airflow.api(
        "POST",
        "/connections",
        {"connection_id": namespace.name, "conn_type": "jobgrid", "extra": json.dumps(extra)},
    )
    return namespace.name


def test_the_example_runs(airflow, backend):
    assert airflow.trigger("checksums_on_kubernetes", backend=backend, image=BUSYBOX).wait() == "success"


def test_a_deferred_task_shows_why_its_pod_waits_and_a_clear_gives_a_fresh_pod(start, backend, namespace):
    run = start("pod", backend=backend)
    run.wait_for_log("job", 'secret "late" not found')
    run.wait_for("job", "deferred")
    namespace.create("secrets", "late", stringData={"k": "v"})
    run.wait_for_log("job", "ready")
    old = namespace.pod_in("Running")
    run.clear("job")
    wait_until(lambda: [row["state"] for row in run.jobs(history=True)] == ["cancelled", "running"], run.jobs)
    assert namespace.pod_in("Running") != old
    run.touch()
    assert run.wait() == "success"
    assert run.xcom("job") == 1

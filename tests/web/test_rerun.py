"""Rerunning failed jobs, against task instances whose states the tests write in place of a scheduler."""

import sqlite3
from contextlib import closing

from airflow_jobgrid.core.states import Cause
from tests.support.plans import single

DAG = """
from airflow.sdk import DAG, BaseOperator

with DAG("rerun", schedule=None):
    for name in ("failed", "up_for_retry", "deferred"):
        BaseOperator(task_id=name)
"""


def test_only_tasks_that_airflow_has_finished_are_cleared(client, grid, server):
    (server.home / "dags").mkdir(exist_ok=True)
    (server.home / "dags" / "rerun.py").write_text(DAG)
    server.cli("dags", "reserialize")
    api, runs = client("root"), f"{server.url}/api/v2/dags/rerun/dagRuns"
    api.post(runs, json={"dag_run_id": "run", "logical_date": None}).raise_for_status()
    with closing(sqlite3.connect(server.home / "airflow.db", timeout=30)) as database, database:
        database.execute("UPDATE task_instance SET state = task_id, try_number = 1 WHERE dag_id = 'rerun'")
    tasks = [("rerun", name) for name in ("failed", "up_for_retry", "deferred")] + [("deleted", "t")]
    for dag, task in tasks:
        grid.submit(single(), task, dag=dag)
        grid.end(0, Cause.EXIT_CODE, task=task)

    assert api.post("/rerun-failed", json={"run_id": "run"}).json() == {"n_tasks": 1, "n_jobs": 1}
    found = api.get(f"{runs}/run/taskInstances").json()["task_instances"]
    states = {task["task_id"]: task["state"] for task in found}
    assert states == {"failed": None, "up_for_retry": "up_for_retry", "deferred": "deferred"}
    assert api.post("/rerun-failed", json={"run_id": "run"}).status_code == 409

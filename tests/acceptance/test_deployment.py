"""Airflow as on several hosts: CeleryExecutor, PostgreSQL, two triggerers, and a home for each component."""

import base64
import json
import os
import shutil
import subprocess
import uuid

import pytest
import sqlalchemy as sa

from airflow_jobgrid.backends.registry import dump_config
from scripts.local_airflow import COMPONENTS, LocalAirflow, free_port, wait_until
from tests.acceptance.examples import ROOT
from tests.support.kubernetes import PYTHON
from tests.support.servers import unavailable

pytestmark = pytest.mark.xdist_group("deployment")

WORKER = [
    "celery",
    "worker",
    "--skip-serve-logs",
    "--concurrency",
    "2",
    "--without-mingle",
    "--without-gossip",
]
ANSWER = {"007": 2, "NA": 0, "Zoë 1": 3}


@pytest.fixture(scope="module")
def redis_url():
    if not shutil.which("redis-server"):
        unavailable("redis-server is not on PATH. On Debian: apt-get install redis-server")
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        yield f"redis://127.0.0.1:{port}/0"
        server.terminate()


@pytest.fixture(scope="module")
def deployment(shared_folder, postgres_server, redis_url):
    name, server = (
        f"deployment_{uuid.uuid4().hex}",
        postgres_server.replace("postgresql:", "postgresql+psycopg:"),
    )
    with sa.create_engine(
        server, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
    ).connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    database = f"{server.rpartition('/')[0]}/{name}"
    with sa.create_engine(database, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA jobgrid")
    (dags := shared_folder / "deployed-dags").mkdir()
    for file in ("sample_sheet.py", "samples.csv"):
        shutil.copy(ROOT / "dags" / file, dags)
    settings = {
        "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
        "AIRFLOW__CORE__FERNET_KEY": base64.urlsafe_b64encode(os.urandom(32)).decode(),
        "AIRFLOW__CELERY__BROKER_URL": redis_url,
        "AIRFLOW__CELERY__RESULT_BACKEND": redis_url,
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database,
        "AIRFLOW__JOBGRID__LEDGER_URL": f"{database}?options=-csearch_path%3Djobgrid",
        "AIRFLOW__JOBGRID__LOCAL_POOL": "True",
    }
    airflow = LocalAirflow(shared_folder / "airflow-deployment").create(dags, env=settings)
    try:
        commands = COMPONENTS | {"second-triggerer": COMPONENTS["triggerer"], "worker": WORKER}
        for component, arguments in commands.items():
            airflow.start(component, *arguments, env={"AIRFLOW_HOME": str(airflow.home / component)})
        airflow.wait_until_healthy()
        airflow.api("POST", "/connections", {"connection_id": "jobgrid_default", "conn_type": "jobgrid"})
        yield airflow
    finally:
        airflow.stop_all()


def local(_request, _airflow):
    return {"backend": "local", "containers": False}


def kubernetes(request, airflow):
    extra = json.dumps(request.getfixturevalue("namespace").connections["lab"])
    airflow.api("POST", "/connections", {"connection_id": "lab", "conn_type": "kubernetes", "extra": extra})
    return {"backend": "kubernetes", "conn_id": "lab"}


def cloud_batch(request, _airflow):
    return {"backend": "cloud_batch", "endpoint": request.getfixturevalue("stand_in").endpoint}


def slurm(request, _airflow):
    cluster, workdir = request.getfixturevalue("slurm_cluster"), request.getfixturevalue("tmp_path")
    return dump_config(cluster.backend(workdir, containers=False, poll_interval=1))


@pytest.mark.parametrize("backend", [local, kubernetes, cloud_batch, slurm])
def test_one_dag_gives_one_answer_on_every_backend(deployment, request, backend):
    connection = {"connection_id": "jobgrid_default", "conn_type": "jobgrid"}
    extra = json.dumps(backend(request, deployment))
    deployment.api("PATCH", "/connections/jobgrid_default", connection | {"extra": extra})
    run = deployment.trigger("sample_sheet", image=PYTHON)
    assert run.wait() == "success", worker_log(deployment, run)
    assert run.xcom("motifs.gather") == ANSWER
    assert run.states["motifs.done"] == "success"
    jobs = deployment.api("GET", f"{deployment.url}/jobgrid/api/v1/jobs", run_id=run.run_id)
    assert [job["target"].partition("/")[0] for job in jobs] == [backend.__name__] * 5


def test_with_the_default_ledger_a_task_fails_at_once_and_says_what_to_set(deployment):
    deployment.stop("worker")
    own = {"AIRFLOW_HOME": str(deployment.home / "worker"), "AIRFLOW__JOBGRID__LEDGER_URL": ""}
    deployment.start("worker", *WORKER, env=own)
    run = deployment.trigger("sample_sheet")
    run.wait_for("motifs.complement", "failed")
    wait_until(
        lambda: "Set [jobgrid] ledger_url to a PostgreSQL" in worker_log(deployment, run), "the advice"
    )
    assert not list(deployment.home.rglob("ledger.db"))


def worker_log(airflow, run):
    files = (airflow.home / "worker").glob(f"logs/*/run_id={run.run_id}/*/*.log")
    return "\n".join(file.read_text() for file in files)

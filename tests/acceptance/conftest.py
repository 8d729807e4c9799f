"""One real Airflow for all acceptance tests, also when pytest-xdist spreads them over processes."""

import fcntl
import json
import shutil

import pytest

from scripts.local_airflow import LocalAirflow
from tests.acceptance.examples import ROOT, examples
from tests.acceptance.scenario import DAGS, PASSWORD, Scenario
from tests.support.postgres import has_postgres, start_postgres
from tests.support.servers import locked

ENVIRONMENT = {
    # Most test jobs only wait for a file, so many fit on a small machine.
    "AIRFLOW_CONN_JOBGRID_DEFAULT": json.dumps(
        {
            "conn_type": "jobgrid",
            "extra": {"backend": "local", "capacity": {"jobs": 100}, "rates": {"cpu": 3600}},
        }
    ),
    "AIRFLOW__JOBGRID__RETRY_GRACE": "60s",
}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("alone") is not None)


def metadata_database(shared_folder):
    """Prefer PostgreSQL for Airflow's own database, since many tests at once strain SQLite."""
    if not has_postgres():
        return {}
    url = start_postgres(shared_folder)["LAB_PG_AIRFLOW_URL"]
    return {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url.replace("postgresql:", "postgresql+psycopg:")}


def add_examples(dags, shared_folder):
    files = (*(ROOT / "dags").glob("*_on_*.py"), *(ROOT / "dags").glob("*_markers.py"))
    for name, code in ({file.stem: file.read_text() for file in files} | examples()).items():
        if "def test_" not in code:
            # Their folders in /tmp may be another user's, or hold an earlier run's markers.
            (dags / f"{name}.py").write_text(code.replace('"/tmp/', f'"{shared_folder}/'))


@pytest.fixture(scope="session")
def shared_airflow(shared_folder):
    airflow = LocalAirflow(shared_folder / "airflow")
    with locked(shared_folder / "starting", fcntl.LOCK_EX):
        if not airflow.home.exists():
            dags = shutil.copytree(DAGS, shared_folder / "dags")
            add_examples(dags, shared_folder)
            # Whatever works below a path works without one.
            airflow.create(dags, path="/team/airflow", env=ENVIRONMENT | metadata_database(shared_folder))
            airflow.start_all()
            connection = {"connection_id": "warehouse", "conn_type": "generic", "password": PASSWORD}
            airflow.api("POST", "/connections", connection)
            (shared_folder / "started").touch()
    assert (shared_folder / "started").exists(), "Airflow did not start; the first error says why"
    return airflow


@pytest.fixture(autouse=True)
def turn(request, shared_folder):
    """Keep tests that are marked `alone` apart from all others."""
    is_alone = request.node.get_closest_marker("alone")
    with locked(shared_folder / "turn", fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH):
        yield


@pytest.fixture
def airflow(shared_airflow, turn):
    yield shared_airflow
    if not shared_airflow.process("triggerer"):
        shared_airflow.start("triggerer")


@pytest.fixture
def start(airflow, tmp_path_factory):
    """Start a run of one of the DAGs in `dags/`."""

    def start(dag_id, run_id=None, scratch=None, **conf):
        scratch = scratch or tmp_path_factory.mktemp(dag_id)
        return Scenario(
            airflow, dag_id, airflow.trigger(dag_id, run_id, scratch=str(scratch), **conf).run_id, scratch
        )

    return start

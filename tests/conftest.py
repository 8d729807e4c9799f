import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest
import sqlalchemy as sa

from scripts.local_airflow import free_port
from tests.support.servers import lab

# Before anything imports Airflow, which reads its settings once.
AIRFLOW_HOME = tempfile.mkdtemp(prefix="jobgrid-tests-")
for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[name]
os.environ |= {
    "AIRFLOW_HOME": AIRFLOW_HOME,
    "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}


def pytest_unconfigure():
    shutil.rmtree(AIRFLOW_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def postgres_server():
    """The address of a PostgreSQL server of this process's own."""
    folder = tempfile.mkdtemp(prefix="jobgrid-lab-")
    Path(folder).chmod(0o755)
    env = {"LAB_DIR": folder, "LAB_PG_PORT": str(free_port())}
    try:
        yield lab("postgres.sh", "up", env=env)["LAB_PG_URL"]
        lab("postgres.sh", "down", env=env)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def postgres_url(postgres_server):
    """The address of an empty schema."""
    schema = f"test_{uuid.uuid4().hex}"
    engine = sa.create_engine(postgres_server.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
    engine.dispose()
    return f"{postgres_server}?options=-csearch_path%3D{schema}"


@pytest.fixture(params=["sqlite", "postgresql"])
def ledger_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'ledger.db'}"
    return request.getfixturevalue("postgres_url")

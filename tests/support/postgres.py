"""One PostgreSQL server for the whole test run, started by whichever process needs it first."""

from pathlib import Path

from scripts.local_airflow import free_port
from tests.support.servers import lab, locked


def has_postgres():
    return any(Path("/usr/lib/postgresql").glob("*/bin/initdb"))


def start_postgres(shared_folder):
    shared_folder.chmod(0o711)  # Under root, the server runs as another user.
    with locked(shared_folder / "starting-postgres"):
        return lab("postgres.sh", "up", env={"LAB_DIR": str(shared_folder), "LAB_PG_PORT": str(free_port())})


def stop_postgres(shared_folder):
    if (shared_folder / "postgres").exists():
        lab("postgres.sh", "down", env={"LAB_DIR": str(shared_folder)})

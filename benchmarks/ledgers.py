"""An empty ledger on each database."""

from contextlib import contextmanager

from tests.support.postgres import start_postgres, stop_postgres

DATABASES = ("SQLite", "PostgreSQL")


@contextmanager
def ledger_url(database, folder):
    try:
        yield (
            f"sqlite:///{folder}/ledger.db" if database == "SQLite" else start_postgres(folder)["LAB_PG_URL"]
        )
    finally:
        stop_postgres(folder)

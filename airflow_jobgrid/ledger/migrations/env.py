"""Alembic runs this file to apply migrations."""

from alembic import context

from airflow_jobgrid.ledger.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()

"""How busy a target is. No query here grows with the number of finished jobs."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_jobgrid.core.capacity import Resources
from airflow_jobgrid.core.states import GroupState
from airflow_jobgrid.core.submissions import Counts
from airflow_jobgrid.ledger import rows
from airflow_jobgrid.ledger.database import Transaction
from airflow_jobgrid.ledger.schema import IS_LIVE, jobs, submissions


def counts_by_target(tx: Transaction) -> dict[str, Counts]:
    """Count the jobs of unfinished submissions. A target without work is left out."""
    sums = (sa.func.sum(submissions.c[name]) for name in rows.COUNT_COLUMNS)
    query = sa.select(submissions.c.target, *sums).where(submissions.c.state == GroupState.RUNNING)
    return {target: Counts(*counts) for target, *counts in tx.execute(query.group_by(submissions.c.target))}


def in_use(tx: Transaction, target: str) -> Resources:
    sums = sa.func.count(), *(sa.func.sum(column) for column in jobs.c["cpu", "memory", "gpu"])
    amounts = tx.execute(sa.select(*sums).where(jobs.c.target == target, IS_LIVE)).one()
    return Resources(*(int(amount or 0) for amount in amounts))

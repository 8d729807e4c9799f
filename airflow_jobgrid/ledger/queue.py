"""What a controller reads of one target's jobs. No query here grows with the number of finished jobs."""

from __future__ import annotations

from collections.abc import Iterator

import sqlalchemy as sa

from airflow_jobgrid.core.lifecycle import JobRecord
from airflow_jobgrid.core.states import GroupState
from airflow_jobgrid.core.submissions import Submission
from airflow_jobgrid.ledger import rows, targets
from airflow_jobgrid.ledger.batch import JobBatch
from airflow_jobgrid.ledger.database import Transaction
from airflow_jobgrid.ledger.schema import IS_HELD, IS_LIVE, IS_READY, jobs, submissions

UNTIL_PREDECESSOR_ENDS = 1e18
"""The `not_before` of jobs that must not run beside the attempts of an earlier try."""

_ON_TARGET = jobs.c.target == sa.bindparam("on_target")
_READY = (
    rows.SELECT_JOBS.where(_ON_TARGET, jobs.c.dag_id == sa.bindparam("dag_id"), IS_READY)
    .order_by(jobs.c.priority.desc(), jobs.c.id)
    .limit(sa.bindparam("most"))
    .offset(sa.bindparam("skip"))
)
_NEXT_RELEASE = sa.select(sa.func.min(jobs.c.not_before)).where(_ON_TARGET, IS_HELD)


def unfinished_submissions(tx: Transaction, target: str) -> list[Submission]:
    return rows.find_submissions(
        tx, submissions.c.state == GroupState.RUNNING, submissions.c.target == target
    )


def live_jobs(tx: Transaction, target: str) -> list[JobRecord]:
    return JobBatch(tx).select(rows.SELECT_JOBS.where(_ON_TARGET, IS_LIVE), {"on_target": target})


def ready_jobs(batch: JobBatch, target: str, dag_id: str, *, expected: int) -> Iterator[JobRecord]:
    """Yield a DAG's queue by priority and age, reading about `expected` jobs at first."""
    skip, most = 0, expected
    while True:
        page = batch.select(_READY, {"on_target": target, "dag_id": dag_id, "most": most, "skip": skip})
        yield from page
        if len(page) < most:
            return
        skip, most = skip + most, 2 * most


def release_due(tx: Transaction, target: str) -> float | None:
    """Let go of jobs whose delay is over, and return when the next one's is."""
    due: float | None = tx.execute(_NEXT_RELEASE, {"on_target": target}).scalar()
    if due is None or due > tx.now:
        return due
    is_over = (jobs.c.target == target, IS_HELD, jobs.c.not_before <= tx.now)
    tx.execute(jobs.update().where(*is_over).values(not_before=None))
    return release_due(tx, target)


def release_successor(tx: Transaction, submission: Submission) -> None:
    is_held = (jobs.c.submission_id == submission.id, jobs.c.not_before == UNTIL_PREDECESSOR_ENDS)
    tx.execute(jobs.update().where(*is_held).values(not_before=None))
    rows.update_submission(tx, submission.id, revision=submissions.c.revision + 1)
    targets.touch(tx, submission.target)

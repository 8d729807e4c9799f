"""Recording what has become of the task that owns a submission."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_jobgrid.core.groups import Group
from airflow_jobgrid.core.states import GroupState
from airflow_jobgrid.core.submissions import Standing, Stop, Submission
from airflow_jobgrid.ledger import rows, settling
from airflow_jobgrid.ledger.database import Transaction
from airflow_jobgrid.ledger.schema import groups, submissions

_IS_OPEN = groups.c.ending.is_(None)


def open_groups(tx: Transaction) -> list[Group]:
    return rows.find_groups(tx, _IS_OPEN)


def watched_submissions(tx: Transaction) -> list[Submission]:
    """Return the current submissions that are unfinished, or that count toward an open group."""
    is_unfinished = submissions.c.state == GroupState.RUNNING
    is_current = submissions.c.standing == Standing.CURRENT
    return [
        *rows.find_submissions(tx, is_current, is_unfinished),
        *rows.find_submissions(
            tx, is_current, ~is_unfinished, submissions.c.group_id.in_(rows.subtree(_IS_OPEN))
        ),
    ]


def time_out(tx: Transaction, submission_id: int) -> None:
    submission = rows.get_submission(tx, submission_id)
    settling.stop_submission(tx, submission, Stop.TIMEOUT, "its task ran past its execution_timeout")


def abandon(tx: Transaction, submission_id: int, reason: str) -> None:
    settling.stop_submission(tx, rows.get_submission(tx, submission_id), Stop.ABANDONED, reason)


def retire(tx: Transaction, submission_id: int, reason: str) -> None:
    if rows.get_submission(tx, submission_id).standing is Standing.CURRENT:
        rows.update_submission(tx, submission_id, standing=Standing.RETIRED)
        abandon(tx, submission_id, reason)


def learn(tx: Transaction, submission_id: int, facts: Mapping[str, bool]) -> None:
    """Record `confirmed`, `task_succeeded` or `last_try`."""
    rows.update_submission(tx, submission_id, **facts)
    if facts.get("last_try"):
        settling.enforce_group_limits(tx, rows.get_submission(tx, submission_id))

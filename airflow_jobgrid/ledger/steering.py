"""What people do to jobs: cancel them, change their priority, and rerun those that failed."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from airflow_jobgrid.core.errors import JobGridError, NoMatchError
from airflow_jobgrid.core.events import EventKind
from airflow_jobgrid.core.output import printable
from airflow_jobgrid.core.selection import Selection
from airflow_jobgrid.core.states import FINISHED, GroupState, JobState
from airflow_jobgrid.core.submissions import Standing, Stop, Submission
from airflow_jobgrid.ledger import rows, settling, targets
from airflow_jobgrid.ledger.database import Transaction
from airflow_jobgrid.ledger.schema import jobs, submissions
from airflow_jobgrid.ledger.selection import group_conditions, matches

_IS_UNFINISHED = submissions.c.state == GroupState.RUNNING


def cancel(tx: Transaction, selection: Selection, by: str, why: str | None = None) -> int:
    """Cancel jobs and the groups that the selection covers whole. Return how many jobs that stopped."""
    _require_filter(selection)
    reason = printable(f"cancelled by {by}" + (f": {why}" if why else ""), 500)
    groups = rows.find_groups(tx, *group_conditions(selection)) if selection.names_whole_groups else []
    if not groups and not matches(tx, selection):
        raise NoMatchError(
            "Nothing matches. `airflow jobgrid jobs` and `airflow jobgrid groups` list what there is."
        )
    cancelled = sum(settling.cancel_group(tx, group, reason) for group in groups)
    for submission, narrowed_by, _ in matches(tx, selection, _IS_UNFINISHED):
        if not narrowed_by:
            cancelled += settling.stop_submission(tx, submission, Stop.CANCELLED, reason)
        else:
            spared = [] if selection.names_single_jobs else [jobs.c.always_run.is_(False)]
            cancelled += settling.cancel_jobs(tx, submission, reason, *narrowed_by, *spared)
    return cancelled


def reprioritize(tx: Transaction, selection: Selection, priority: int, by: str) -> int:
    """Give unfinished jobs a new priority, and return how many."""
    _require_filter(selection)
    changed = 0
    for match in matches(tx, selection, _IS_UNFINISHED):
        update = (
            jobs.update().where(*match.conditions, jobs.c.state.not_in(FINISHED)).values(priority=priority)
        )
        if count := tx.execute(update).rowcount:
            message = f"{by} set the priority of {count:,} jobs to {priority}"
            tx.log_event(EventKind.REPRIORITIZED, message, submission_id=match.submission.id)
            targets.touch(tx, match.submission.target)
            changed += count
    return changed


def worth_rerunning(tx: Transaction, selection: Selection) -> list[Submission]:
    """Return the finished job tasks in which a selected job did not succeed."""
    _require_filter(selection)
    is_settled_task = (submissions.c.standing == Standing.CURRENT, submissions.c.slot == "", ~_IS_UNFINISHED)
    return [
        match.submission
        for match in matches(
            tx, selection, *is_settled_task, submissions.c.n_failed + submissions.c.n_cancelled > 0
        )
        if tx.execute(
            sa.select(sa.exists().where(*match.conditions, jobs.c.state != JobState.SUCCEEDED))
        ).scalar()
    ]


def keep_successes(tx: Transaction, chosen: Sequence[Submission], by: str) -> None:
    """Make the next clear of each task act like a retry."""
    for submission in chosen:
        rows.update_submission(tx, submission.id, keeps_successes=True)
        message = f"{by} asked to rerun the jobs that did not succeed"
        tx.log_event(EventKind.RERUN_REQUESTED, message, submission_id=submission.id)


def keep_no_successes(tx: Transaction, chosen: Sequence[Submission]) -> None:
    for submission in chosen:
        rows.update_submission(tx, submission.id, keeps_successes=False)


def _require_filter(selection: Selection) -> None:
    if selection.is_everything:
        raise JobGridError("That would reach every job of every DAG. Name a DAG, run, task, group or job.")

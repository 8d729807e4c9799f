"""What people do to jobs: cancel them and change their priority."""

from __future__ import annotations

from airflow_jobgrid.core.errors import JobGridError
from airflow_jobgrid.core.events import EventKind
from airflow_jobgrid.core.output import printable
from airflow_jobgrid.core.selection import Selection
from airflow_jobgrid.core.states import FINISHED
from airflow_jobgrid.core.submissions import Stop
from airflow_jobgrid.ledger import rows, settling, targets
from airflow_jobgrid.ledger.database import Transaction
from airflow_jobgrid.ledger.schema import jobs
from airflow_jobgrid.ledger.selection import group_conditions, matches


def cancel(tx: Transaction, selection: Selection, by: str, why: str | None = None) -> int:
    """Cancel jobs and the groups that the selection covers whole. Return how many jobs that stopped."""
    _require_filter(selection)
    reason = printable(f"cancelled by {by}" + (f": {why}" if why else ""), 500)
    groups = rows.find_groups(tx, *group_conditions(selection)) if selection.names_whole_groups else []
    if not groups and not matches(tx, selection):
        raise JobGridError(
            "Nothing matches. `airflow jobgrid jobs` and `airflow jobgrid groups` list what there is."
        )
    cancelled = sum(settling.cancel_group(tx, group, reason) for group in groups)
    for submission, narrowed_by in matches(tx, selection):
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
    for match in matches(tx, selection):
        update = (
            jobs.update().where(*match.conditions, jobs.c.state.not_in(FINISHED)).values(priority=priority)
        )
        if count := tx.execute(update).rowcount:
            message = f"{by} set the priority of {count:,} jobs to {priority}"
            tx.log_event(EventKind.REPRIORITIZED, message, submission_id=match.submission.id)
            targets.touch(tx, match.submission.target)
            changed += count
    return changed


def _require_filter(selection: Selection) -> None:
    if selection.is_everything:
        raise JobGridError("That would reach every job of every DAG. Name a DAG, run, task, group or job.")

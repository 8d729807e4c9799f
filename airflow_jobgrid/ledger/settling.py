"""What follows when jobs change: failure limits, cancellation flowing down, and completion."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_jobgrid.core.events import Cancelled, EventKind
from airflow_jobgrid.core.groups import Group
from airflow_jobgrid.core.states import FINISHED, GroupState, JobState
from airflow_jobgrid.core.submissions import Standing, Stop, Submission, TaskKey
from airflow_jobgrid.ledger import announcing, failures, queue, rows, targets
from airflow_jobgrid.ledger.batch import JobBatch, Tally
from airflow_jobgrid.ledger.database import PAGE, Transaction
from airflow_jobgrid.ledger.schema import jobs, submissions


def settle(tx: Transaction, changed: Mapping[int, Tally]) -> None:
    for submission_id, tally in changed.items():
        submission = _complete_if_done(tx, submission_id)
        has_new_failures = tally.states[JobState.FAILED] > 0
        if has_new_failures and submission.has_reached_failure_limit and not submission.stop:
            reason = _limit_reason(tx, "its task", submission.counts.failed, [submission])
            stop_submission(tx, submission, Stop.FAILURE_LIMIT, reason)
        if has_new_failures or submission.state is GroupState.SUCCEEDED:
            enforce_group_limits(tx, submission)


def stop_submission(tx: Transaction, submission: Submission, stop: Stop, reason: str) -> int:
    """Cancel a submission's jobs, and return how many. The first reason is the one that stays."""
    if submission.is_complete:
        return 0
    if not submission.stop:
        rows.update_submission(tx, submission.id, stop=stop)
    spared = [jobs.c.always_run.is_(False)] if stop.spares_always_run else []
    return cancel_jobs(tx, submission, reason, *spared)


def cancel_jobs(tx: Transaction, submission: Submission, reason: str, *conditions: rows.Condition) -> int:
    """Cancel those of a submission's unfinished jobs that meet the conditions, and return how many."""
    if submission.is_complete:
        return 0
    query = rows.SELECT_JOBS.where(
        jobs.c.submission_id == submission.id,
        jobs.c.state.not_in(FINISHED),
        jobs.c.stop_cause.is_distinct_from("cancelled"),
        *conditions,
    )
    cancelled, position = 0, -1
    while True:
        batch = JobBatch(tx)
        page = batch.select(query.where(jobs.c.position > position).order_by(jobs.c.position).limit(PAGE))
        if not page:
            break
        if not cancelled:
            tx.log_event(EventKind.CANCEL_REQUESTED, reason, submission_id=submission.id)
        for job in page:
            batch.apply(Cancelled(job.id, reason))
        batch.write()
        cancelled, position = cancelled + len(page), page[-1].position
    if cancelled:
        rows.update_submission(tx, submission.id, cancel_reason=submission.cancel_reason or reason)
        targets.touch(tx, submission.target)
    _complete_if_done(tx, submission.id)
    return cancelled


def cancel_group(tx: Transaction, group: Group, reason: str) -> int:
    """Stop the jobs below a group and refuse new ones. Return how many jobs that cancelled."""
    if group.verdict:
        return 0
    if not group.cancel_reason:
        rows.update_group(tx, group.id, cancel_reason=reason, cancelled_in=list(group.stint))
        tx.log_event(EventKind.GROUP_CANCELLED, reason, group_id=group.id)
    below = rows.submissions_below(tx, group.id)
    return sum(stop_submission(tx, submission, Stop.CANCELLED, reason) for submission in below)


def enforce_group_limits(tx: Transaction, submission: Submission) -> None:
    """Cancel each group above a submission whose failure limit that submission has helped to reach."""
    if not submission.failures_for_group:
        return
    for group in rows.lineage(tx, submission.group_id):
        limit = group.definition.cancel_after_n_failures
        if limit is None or group.cancel_reason:
            continue
        failing = [s for s in rows.submissions_below(tx, group.id) if s.confirmed and s.failures_for_group]
        if (failed := sum(s.failures_for_group for s in failing)) >= limit:
            cancel_group(tx, group, _limit_reason(tx, f"group {group.definition.key.name}", failed, failing))


def has_unfinished_predecessor(tx: Transaction, task: TaskKey, slot: str) -> bool:
    is_superseded = submissions.c.standing == Standing.SUPERSEDED
    is_unfinished = submissions.c.state == GroupState.RUNNING
    return bool(rows.find_submissions(tx, *rows.same_task(task, slot), is_superseded, is_unfinished))


def _complete_if_done(tx: Transaction, submission_id: int) -> Submission:
    submission = rows.get_submission(tx, submission_id)
    if submission.is_complete or (state := submission.verdict()) is GroupState.RUNNING:
        return submission
    rows.update_submission(tx, submission.id, state=state, completed_at=tx.now)
    tx.log_event(EventKind.COMPLETED, state, submission_id=submission.id)
    targets.touch(tx, submission.target)
    task, slot = submission.task, submission.slot
    if submission.standing is Standing.SUPERSEDED and not has_unfinished_predecessor(tx, task, slot):
        is_latest = submissions.c.standing != Standing.SUPERSEDED
        for successor in rows.find_submissions(tx, *rows.same_task(task, slot), is_latest):
            queue.release_successor(tx, successor)
    submission = rows.get_submission(tx, submission_id)
    announcing.finish_task(tx, submission)
    for group in rows.lineage(tx, submission.group_id):
        announcing.finish_group(tx, group)
    return submission


def _limit_reason(tx: Transaction, who: str, failed: int, failing: list[Submission]) -> str:
    first = failures.earliest(tx, failing)
    count = "1 failure" if failed == 1 else f"{failed:,} failures"
    return f"{who} reached its limit with {count}" + (f"; the first: {first}" if first else "")

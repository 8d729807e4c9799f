"""How a task ends once its jobs have."""

from __future__ import annotations

import logging
from typing import Any

from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, AirflowTaskTimeout
from airflow.sdk.serde import serialize

from airflow_jobgrid import settings
from airflow_jobgrid.core.output import printable
from airflow_jobgrid.core.quantities import format_size, parse_size
from airflow_jobgrid.core.states import GroupState
from airflow_jobgrid.core.submissions import Standing, Stop, Submission
from airflow_jobgrid.exceptions import JobCancelledError, JobFailedError
from airflow_jobgrid.execution.task import RunningTask
from airflow_jobgrid.ledger import failures, groups, ownership, results, rows
from airflow_jobgrid.ledger.database import Transaction

log = logging.getLogger(__name__)


def conclude_jobs(task: RunningTask, submission_id: int, *, skip_if_cancelled: bool) -> Any:
    """Push the summary, then return the results or raise what ends the task as its jobs ended."""
    with task.ledger.read() as tx:
        submission = rows.get_submission(tx, submission_id)
        summary = results.summary(tx, submission)
        waited = submission.policy.wait
        is_success = submission.state is GroupState.SUCCEEDED or not (waited or submission.stop)
        error = None if is_success else _error(tx, submission, skip=skip_if_cancelled)
        value = _results_for_xcom(tx, submission, summary) if waited and is_success else None
    task.instance.xcom_push("summary", summary)
    if task_end := _task_end(error, submission):
        with task.ledger.write() as tx:
            # A task that was cleared on its worker gets here too, but it will run again.
            if rows.get_submission(tx, submission_id).standing is Standing.CURRENT:
                ownership.learn(tx, submission_id, {"task_end": task_end})
    if error:
        raise error
    return value


def time_out(task: RunningTask, submission_id: int) -> None:
    with task.ledger.write() as tx:
        ownership.time_out(tx, submission_id)


def _task_end(error: BaseException | None, submission: Submission) -> str | None:
    """Return the state that Airflow will give the task, unless it may retry it. The sweep learns the rest."""
    if error is None:
        return "success"
    if isinstance(error, AirflowSkipException):
        return "skipped"
    return "failed" if submission.last_try or isinstance(error, AirflowFailException) else None


def _results_for_xcom(tx: Transaction, submission: Submission, summary: dict[str, Any]) -> Any:
    size, limit = results.total_size(tx, submission), settings.parsed("max_xcom_size", parse_size)
    summary["results_pushed"] = size <= limit
    if size <= limit:
        return _fit_for_xcom(results.read(tx, submission), submission)
    log.warning(
        "The results are %s, which is more than [jobgrid] max_xcom_size (%s), so they are not pushed. "
        "Read them with JobGridHook().results(%d, offset=..., limit=...).",
        *(format_size(size), format_size(limit), submission.id),
    )
    return None


def _fit_for_xcom(value: Any, submission: Submission) -> Any:
    try:
        serialize(value)
    except AttributeError as error:  # how Airflow refuses keys such as __classname__
        raise AirflowFailException(
            f"XCom cannot carry a result ({printable(str(error), 200)}). Rename that key, or read the "
            f"results with JobGridHook().results({submission.id})."
        ) from None
    return value


def _error(tx: Transaction, submission: Submission, *, skip: bool) -> BaseException:
    if submission.state is not GroupState.FAILED:
        message = f"The jobs were cancelled: {submission.cancel_reason}"
        return AirflowSkipException(message) if skip else JobCancelledError(message)
    if submission.stop is Stop.TIMEOUT:
        return AirflowTaskTimeout(f"The jobs were stopped: {submission.cancel_reason}")
    message = failures.explain(tx, submission)
    # A retry would only be refused, and would turn this failure into a cancellation.
    is_final = submission.stop is Stop.CANCELLED or groups.cancel_reason(
        rows.lineage(tx, submission.group_id)
    )
    return AirflowFailException(message) if is_final and not submission.last_try else JobFailedError(message)

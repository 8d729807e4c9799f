"""One step of driving a target: observe the backend, record in the ledger, then act on the backend.

Nothing is launched before it is recorded, and nothing is released before its end is. A driver that
raises is thrown away; the next one recovers from the ledger and the backend alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from airflow_jobgrid.backends.base import Backend, Report, Unstarted
from airflow_jobgrid.controller.dispatch import Dispatcher
from airflow_jobgrid.controller.live import LiveAttempt, attempt_name
from airflow_jobgrid.controller.log_copying import LogCopier
from airflow_jobgrid.controller.metrics import send_attempts
from airflow_jobgrid.controller.secrets import Secrets
from airflow_jobgrid.controller.surroundings import ControllerSettings, Surroundings
from airflow_jobgrid.core import events, lifecycle
from airflow_jobgrid.core.errors import InvalidJobError
from airflow_jobgrid.core.outcome import Outcome, Progress
from airflow_jobgrid.core.output import printable
from airflow_jobgrid.core.states import LIVE, Cause, JobState
from airflow_jobgrid.ledger import logs, queue, settling, targets
from airflow_jobgrid.ledger.batch import JobBatch
from airflow_jobgrid.ledger.database import Ledger, Transaction

_LIVE_LOG_SECONDS = 1.0


@dataclass
class _Actions:
    """What the backend and the metrics are told once the ledger has committed."""

    launch: list[str] = field(default_factory=list)
    release: list[str] = field(default_factory=list)
    queue_times: list[float] = field(default_factory=list)


class Driver:
    def __init__(
        self,
        ledger: Ledger,
        lease: targets.Lease,
        backend: Backend,
        surroundings: Surroundings,
        settings: ControllerSettings,
    ) -> None:
        self._ledger = ledger
        self._lease = lease
        self._backend = backend
        self._metrics = surroundings.metrics
        self._secrets = Secrets(surroundings)
        self._dispatcher = Dispatcher(backend)
        self._logs = LogCopier(settings, surroundings, self._secrets)
        self._live: dict[str, LiveAttempt] = {}
        self._handles: dict[str, str | None] = {}
        self._unrecorded: dict[str, Report] = {}
        self._revision = -1
        self._next_look = self._next_log_copy = 0.0
        with ledger.write() as tx:
            self._catch_up(tx)
            stored = logs.stored_ends(tx, [attempt.job.id for attempt in self._live.values()])
        for attempt in self._live.values():
            attempt.log_copied = stored.get((attempt.job.id, attempt.job.attempts), 0)
        self._stop_unwanted()  # before the first look lets any of them go ahead

    @property
    def is_idle(self) -> bool:
        return self._dispatcher.is_idle and not self._unrecorded

    def tick(self, wait: float) -> None:
        """Take one step, waiting up to `wait` seconds for the backend to have news."""
        wait = 0 if self._unrecorded else max(0, min(wait, self._next_look - self._ledger.clock()))
        self._unrecorded.update(self._backend.observe(self._handles, wait))
        try:
            reports = self._collect_logs()
        except Exception:
            # No end is recorded without its log, but that must not keep unwanted jobs running.
            self._stop_unwanted()
            raise
        chunks = self._logs.take()
        if not (reports or chunks or self._ledger_has_news()):
            return
        actions = _Actions()
        with self._ledger.write() as tx:
            self._catch_up(tx)
            logs.append(tx, chunks, self._logs.allowance)
            self._record(tx, reports, actions)
            self._admit(tx, actions)
        if self._metrics:
            send_attempts(self._metrics, self._lease.target, actions.queue_times, tx.ended_attempts)
        self._act(actions)

    def _ledger_has_news(self) -> bool:
        with self._ledger.read() as tx:
            return targets.fence(tx, self._lease).revision != self._revision or tx.now >= self._next_look

    def _catch_up(self, tx: Transaction) -> targets.Target:
        """Check the lease, and read again what others may have changed."""
        target = targets.fence(tx, self._lease)
        if target.revision != self._revision:
            self._revision = target.revision
            self._dispatcher.refresh(tx, target)
            for job in queue.live_jobs(tx, target.name):
                self._track(tx, job)
        return target

    def _track(self, tx: Transaction, job: lifecycle.JobRecord) -> str:
        name = attempt_name(self._ledger.id, job)
        self._live.setdefault(name, LiveAttempt(job, tx.spec(job.description))).job = job
        self._handles[name] = job.handle
        return name

    def _collect_logs(self) -> dict[str, Report]:
        """Return the reports to record now. An end waits for a later tick if its log has no room."""
        reports, self._unrecorded = self._unrecorded, {}
        ended = [
            name for name, report in reports.items() if isinstance(report, Outcome) and name in self._live
        ]
        for name, path in (self._backend.fetch_logs(ended) if ended else {}).items():
            if self._logs.is_full:
                self._unrecorded[name] = reports.pop(name)
            else:
                attempt = self._live[name]
                self._logs.copy_to_the_end(attempt, path, self._dispatcher.submission_of(attempt.job).task)
        if (now := self._ledger.clock()) >= self._next_log_copy:
            self._next_log_copy = now + _LIVE_LOG_SECONDS
            running = [
                name
                for name, a in self._live.items()
                if a.job.state is JobState.RUNNING and name not in reports
            ]
            self._logs.copy_so_far(self._backend.fetch_logs(running) if running else {}, self._live)
        return {name: self._sanitized(name, report) for name, report in reports.items()}

    def _sanitized(self, name: str, report: Report) -> Report:
        if name not in self._live or isinstance(report, Unstarted):
            return report
        mask = self._secrets.mask(self._live[name].spec)
        if isinstance(report, Progress):
            issue = report.issue and report.issue._replace(
                message=printable(mask.apply_to_text(report.issue.message))
            )
            return report._replace(
                reason=report.reason and printable(mask.apply_to_text(report.reason)), issue=issue
            )
        message = report.message and printable(mask.apply_to_text(report.message))
        return report._replace(message=message, result=mask.apply_to_result(report.result))

    def _record(self, tx: Transaction, reports: dict[str, Report], actions: _Actions) -> None:
        batch = JobBatch(tx)
        successes = 0
        for name, report in reports.items():
            if (attempt := self._live.get(name)) is None:
                actions.release.append(name)
                continue
            job = attempt.job
            if report is Unstarted.UNKNOWN and not job.stop_cause:
                actions.launch.append(name)
                continue
            if isinstance(report, Progress):
                attempt.phase = report.phase
            times_its_start = self._metrics and job.attempts == 1 and job.started_at is None
            batch.hold(job)
            batch.apply(_as_event(job, report))
            if times_its_start and job.started_at is not None:
                actions.queue_times.append(job.started_at - self._dispatcher.submission_of(job).submitted_at)
            self._handles[name] = job.handle
            if job.state not in LIVE:
                successes += job.state is JobState.SUCCEEDED
                del self._live[name], self._handles[name]
                actions.release.append(name)
        # After the reports, so that an attempt which ended while nobody watched keeps its true end.
        for name, attempt in self._live.items():
            if attempt.job.due_at and attempt.job.due_at <= tx.now and name not in self._unrecorded:
                batch.hold(attempt.job)
                batch.apply(lifecycle.overdue(attempt.job, attempt.spec, attempt.phase))
        settling.settle(tx, batch.write())
        self._dispatcher.note_successes(successes, tx.now)

    def _admit(self, tx: Transaction, actions: _Actions) -> None:
        target = self._catch_up(tx)  # What was just recorded may have cancelled or completed work.
        if target.error:
            targets.update(tx, target.name, error=None)
        next_release = queue.release_due(tx, target.name) or math.inf
        actions.launch += [
            self._track(tx, job) for job in self._dispatcher.admit(tx, target, self._live.values())
        ]
        self._catch_up(tx)
        deadlines = (attempt.job.due_at or math.inf for attempt in self._live.values())
        self._next_look = 0 if self._dispatcher.has_more else min([next_release, *deadlines])

    def _act(self, actions: _Actions) -> None:
        launches = []
        for name in actions.launch:
            attempt = self._live[name]
            if attempt.job.stop_cause:
                self._unrecorded[name] = Unstarted.WITHDRAWN
                continue
            try:
                launches.append(self._dispatcher.describe(name, attempt, self._secrets))
            except InvalidJobError as error:
                self._unrecorded[name] = Outcome(Cause.INVALID, self._ledger.clock(), message=str(error))
        self._stop_unwanted()
        if launches:
            self._backend.launch(launches, self._dispatcher.limits)
        if actions.release:
            self._backend.release(actions.release)

    def _stop_unwanted(self) -> None:
        stopping = {
            name: attempt
            for name, attempt in self._live.items()
            if attempt.job.stop_cause and not attempt.told_to_stop and name not in self._unrecorded
        }
        if stopping:
            self._backend.stop(stopping.keys())
        for attempt in stopping.values():
            attempt.told_to_stop = True


def _as_event(job: lifecycle.JobRecord, report: Report) -> events.Event:
    if isinstance(report, Outcome):
        return events.Ended(job.id, job.launches, report)
    if isinstance(report, Progress):
        return events.Progressed(job.id, job.launches, report)
    return events.Withdrawn(job.id, job.launches)

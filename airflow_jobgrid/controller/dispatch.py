"""Choosing the jobs that start on one target, and describing their attempts to its backend."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from airflow_jobgrid.backends.base import Backend, BackendConfig, Launch
from airflow_jobgrid.backends.registry import load_config
from airflow_jobgrid.controller.live import LiveAttempt
from airflow_jobgrid.controller.secrets import Secrets
from airflow_jobgrid.core import items
from airflow_jobgrid.core.admission import admit
from airflow_jobgrid.core.capacity import Capacity, Limits, Resources, effective_limits, format_amount
from airflow_jobgrid.core.events import Ended, Launched
from airflow_jobgrid.core.lifecycle import JobRecord
from airflow_jobgrid.core.outcome import Outcome
from airflow_jobgrid.core.states import Cause, JobState
from airflow_jobgrid.core.submissions import Submission
from airflow_jobgrid.ledger import queue, settling, targets
from airflow_jobgrid.ledger.batch import JobBatch
from airflow_jobgrid.ledger.database import Transaction

# A commit per job would cost more than a trivial job does. So when jobs succeed faster than this, per
# second, a backend that holds back is sent a fraction of a second's work in advance.
_BRISK_RATE = 40
_SECONDS_AHEAD = 0.25


class _Source(NamedTuple):
    submission: Submission
    config: BackendConfig
    capacity: Limits


class Dispatcher:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._default_limits = backend.default_limits()
        self._ceiling: Limits = {}
        self._sources: dict[int, _Source] = {}
        self._turns: dict[str, None] = {}  # DAGs, the one that has waited longest first
        self._successes: deque[float] = deque()
        self.limits: Limits = {}
        self.has_more = False  # whether another round could do more without anything else changing

    @property
    def is_idle(self) -> bool:
        return not self._sources

    def refresh(self, tx: Transaction, target: targets.Target) -> None:
        """Read the target's unfinished submissions, and the capacity that they and its ceiling leave."""
        unfinished = queue.unfinished_submissions(tx, target.name)
        self._sources = {s.id: self._sources.get(s.id) or _source(s) for s in unfinished}
        self._ceiling = target.ceiling or {}
        stated = [self._ceiling, *(source.capacity for source in self._sources.values())]
        self.limits = effective_limits(stated, self._default_limits)
        if self.limits != target.limits:
            targets.update(tx, target.name, limits=self.limits)
        dags = dict.fromkeys(submission.task.dag_id for submission in unfinished)
        # Newcomers join at the back, or a stream of them would starve a large job.
        self._turns = {dag: None for dag in self._turns if dag in dags} | dags

    def note_successes(self, count: int, now: float) -> None:
        self._successes.extend([now] * count)
        while self._successes and self._successes[0] < now - 1:
            self._successes.popleft()

    def admit(
        self, tx: Transaction, target: targets.Target, live: Collection[LiveAttempt]
    ) -> list[JobRecord]:
        """Record a new attempt for each job whose turn it is, and return those jobs."""
        room = self._backend.window - sum(attempt.job.state is JobState.STARTING for attempt in live)
        ahead = max(0, self._lookahead() - len(live))
        batch = JobBatch(tx)
        queues = {dag: queue.ready_jobs(batch, target.name, dag, expected=ahead + 20) for dag in self._turns}
        admission = admit(queues, self._used_by_dag(live), self.limits, most=room, ahead=ahead)

        for dag, job in admission.admitted:
            batch.apply(Launched(job.id, job.launches + 1))
            self._turns[dag] = self._turns.pop(dag)
        refusals = [(job, why) for job in admission.too_large if (why := self._why_it_never_fits(job))]
        for job, why in refusals:
            batch.apply(Launched(job.id, job.launches + 1))
            batch.apply(Ended(job.id, job.launches, Outcome(Cause.INVALID, tx.now, message=why)))
        settling.settle(tx, batch.write())
        self.has_more = bool(refusals)

        is_full = len(admission.admitted) >= room
        waiting = admission.waiting or ("waiting for earlier jobs to start" if is_full else None)
        if waiting != target.waiting:
            targets.update(tx, target.name, waiting=waiting)
        return [job for _, job in admission.admitted]

    def describe(self, name: str, attempt: LiveAttempt, secrets: Secrets) -> Launch:
        job, spec = attempt.job, attempt.spec
        submission, config, _ = self._sources[job.submission_id]
        variables = {
            "JOBGRID_INDEX": str(job.position),
            "JOBGRID_COUNT": str(submission.counts.total),
            "JOBGRID_ATTEMPT": str(job.attempts),
        }
        if job.item is not None:
            item = json.loads(job.item)
            spec = spec.for_item(item)
            variables |= items.variables(item)
        spec = spec.for_attempt(job.attempts, raised_memory=job.raised_memory)
        task = submission.task
        owner = {"dag_id": task.dag_id, "run_id": task.run_id, "task_id": task.task_id}
        return Launch(name, spec, config, variables, secrets.resolve(spec), owner, submission.id)

    def submission_of(self, job: JobRecord) -> Submission:
        return self._sources[job.submission_id].submission

    def _lookahead(self) -> int:
        rate = len(self._successes)
        return int(rate * _SECONDS_AHEAD) if self._backend.holds_back and rate >= _BRISK_RATE else 0

    def _used_by_dag(self, live: Collection[LiveAttempt]) -> Mapping[str, Resources]:
        requests: dict[str, list[Resources]] = {dag: [] for dag in self._turns}
        for attempt in live:
            requests[self.submission_of(attempt.job).task.dag_id].append(attempt.job.request)
        return {dag: Resources.total(held) for dag, held in requests.items()}

    def _why_it_never_fits(self, job: JobRecord) -> str | None:
        """Return None for a job that is too large only while another task keeps the capacity low."""
        submission, _, capacity = self._sources[job.submission_id]
        limits = effective_limits([self._ceiling, capacity], self._default_limits)
        if (resource := job.request.lacks(limits)) is None:
            return None
        wanted, most = (
            format_amount(resource, n) for n in (getattr(job.request, resource), limits[resource])
        )
        return (
            f"it needs {resource} {wanted}, and the capacity of {submission.target} is {most}. "
            f"Ask for less, or raise it with Capacity({resource}=...) or `airflow jobgrid capacity`."
        )


def _source(submission: Submission) -> _Source:
    config = load_config(submission.backend)
    return _Source(submission, config, Capacity.coerce(config.capacity or {}).parsed())

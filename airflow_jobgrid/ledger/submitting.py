"""Recording what a task asks for, and handing over from its previous try."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from airflow_jobgrid.core.announcements import Audience
from airflow_jobgrid.core.carryover import EarlierJob, Fate, carry_over
from airflow_jobgrid.core.costs import Usage
from airflow_jobgrid.core.events import EventKind
from airflow_jobgrid.core.groups import GroupDefinition, Stint
from airflow_jobgrid.core.plan import Plan
from airflow_jobgrid.core.states import GroupState, JobState
from airflow_jobgrid.core.submissions import Policy, Standing, Stop, Submission, Succession, TaskKey, Try
from airflow_jobgrid.ledger import announcing, descriptions, groups, queue, rows, settling, targets
from airflow_jobgrid.ledger.attempts import USAGE_SUMS
from airflow_jobgrid.ledger.batch import Tally
from airflow_jobgrid.ledger.database import Transaction, pages
from airflow_jobgrid.ledger.schema import attempts, dependencies, jobs, submissions

Carried = Mapping[int, tuple[EarlierJob, Fate]]

# A job that runs again starts with fresh budgets. It keeps the memory that it was found to need.
_FRESH_START = {
    "failures": 0,
    "interruptions": 0,
    **dict.fromkeys(("cause", "exit_code", "message", "finished_at")),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    plan: Plan
    target: str
    backend: Mapping[str, Any]
    task: TaskKey
    owner: Try
    slot: str = ""
    policy: Policy = field(default_factory=Policy)
    audience: Audience = field(default_factory=Audience)
    resume: bool = False
    groups: Sequence[GroupDefinition] = ()  # outermost first
    stint: Stint = field(default_factory=lambda: Stint(0, 0))


def submit(tx: Transaction, request: Request) -> Submission:
    """Record a request. The same try may ask again, and gets the same submission."""
    is_latest = submissions.c.standing != Standing.SUPERSEDED
    latest = rows.find_submissions(tx, *rows.same_task(request.task, request.slot), is_latest)
    previous = latest[0] if latest else None
    succession = previous and previous.succession(request.owner)
    if previous and succession is Succession.SAME_TRY:
        return previous

    was_cleared = succession in {Succession.CLEAR, Succession.NEW_RUN}
    group_id = groups.enter(tx, request.groups, request.stint, member_was_cleared=was_cleared)
    refusal = groups.cancel_reason(rows.lineage(tx, group_id))
    submission_id = _insert_submission(tx, request, group_id)

    carried: Carried = {}
    if previous:
        if _carries_over(previous, request):
            carried = carry_over(request.plan, _earlier_jobs(tx, previous))
        if succession is Succession.RETRY and previous.stop is Stop.CANCELLED:
            refusal = refusal or previous.cancel_reason
        _supersede(tx, previous, submission_id, carried)
    _insert_jobs(tx, request, submission_id, carried)

    announcing.started(tx, announcing.Work(request.task, request.audience, tx.now))
    targets.touch(tx, request.target, backend=request.backend)
    if refusal:
        rows.update_submission(tx, submission_id, stop=Stop.CANCELLED, cancel_reason=refusal)
        settling.cancel_jobs(tx, rows.get_submission(tx, submission_id), refusal)
    settling.settle(tx, {submission_id: Tally()})
    return rows.get_submission(tx, submission_id)


def _carries_over(previous: Submission, request: Request) -> bool:
    succession = previous.succession(request.owner)
    is_wished = previous.keeps_successes or (request.resume and previous.task_end != "success")
    resumes = succession is Succession.CLEAR and is_wished
    same_place = _placement(previous.backend) == _placement(request.backend)
    return (succession is Succession.RETRY or resumes) and same_place and previous.shape is request.plan.shape


def _placement(backend: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in backend.items() if name not in {"capacity", "rates"}}


def _insert_submission(tx: Transaction, request: Request, group_id: int | None) -> int:
    insert = submissions.insert().values(
        **request.task._asdict(),
        **request.owner._asdict(),
        **request.policy._asdict(),
        **request.audience._asdict(),
        slot=request.slot,
        shape=request.plan.shape,
        target=request.target,
        backend=request.backend,
        group_id=group_id,
        standing=Standing.CURRENT,
        state=GroupState.RUNNING,
        # Nothing retries the jobs of a task that has succeeded without waiting for them.
        last_try=request.owner.try_number > request.owner.max_tries or not request.policy.wait,
        confirmed=True,
        announced=bool(request.slot),  # What is submitted through the hook is not a job task.
        keeps_successes=False,
        is_priced=bool(request.backend.get("rates")),
        submitted_at=tx.now,
    )
    submission_id: int = tx.execute(insert.returning(submissions.c.id)).scalar_one()
    tx.log_event(EventKind.SUBMITTED, f"{len(request.plan.jobs):,} jobs", submission_id=submission_id)
    return submission_id


def _earlier_jobs(tx: Transaction, previous: Submission) -> Iterator[EarlierJob]:
    columns = ("id", "position", "name", "description", "item", "state", "stop_cause")
    query = sa.select(*(jobs.c[name] for name in columns)).where(jobs.c.submission_id == previous.id)
    found = tx.execute(query).all()
    names = {job.position: job.name for job in found}
    parents = defaultdict(set)
    for edge in tx.execute(sa.select(dependencies).where(dependencies.c.submission_id == previous.id)):
        parents[edge.child].add(names[edge.parent])
    for job in found:
        is_stopping = job.stop_cause is not None
        after = frozenset(parents.get(job.position, ()))
        yield EarlierJob(
            job.id, job.position, job.name, job.description, job.item, JobState(job.state), is_stopping, after
        )


def _supersede(tx: Transaction, previous: Submission, successor_id: int, carried: Carried) -> None:
    """Move the carried jobs to the new submission, and stop those that stay behind."""
    for page in pages(carried.items()):
        moves = [{"row_id": job.id, "submission_id": successor_id, "position": at} for at, (job, _) in page]
        tx.update_by_id(jobs, moves)
    rows.update_submission(tx, previous.id, standing=Standing.SUPERSEDED)
    if carried:
        _recount(tx, previous.id)
    settling.stop_submission(
        tx, rows.get_submission(tx, previous.id), Stop.ABANDONED, "its task started anew"
    )


def _insert_jobs(tx: Transaction, request: Request, submission_id: int, carried: Carried) -> None:
    plan = request.plan
    descriptions.store(tx.connection, plan.descriptions, submission_id)
    edges = [(parent, child) for child, job in enumerate(plan.jobs) for parent in job.parents]
    tx.insert(dependencies, ({"submission_id": submission_id, "parent": p, "child": c} for p, c in edges))
    parents = {parent for parent, _ in edges}
    kept = {position for position, (_, fate) in carried.items() if fate is Fate.KEEP}
    must_wait = settling.has_unfinished_predecessor(tx, request.task, request.slot)

    def place(position: int) -> dict[str, Any]:
        job = plan.jobs[position]
        return {"subgroup": job.group, "always_run": job.always_run, "has_children": position in parents}

    def start(position: int) -> dict[str, Any]:
        unfinished = sum(parent not in kept for parent in plan.jobs[position].parents)
        return {
            "state": JobState.BLOCKED if unfinished else JobState.QUEUED,
            "unfinished_parents": unfinished,
            "not_before": queue.UNTIL_PREDECESSOR_ENDS if must_wait else None,
        }

    new_rows = (
        {
            "submission_id": submission_id,
            "position": position,
            "name": job.name,
            "target": request.target,
            "dag_id": request.task.dag_id,
            "priority": job.priority,
            "description": job.description,
            "item": job.item,
            "cpu": job.request.cpu,
            "memory": job.request.memory,
            "gpu": job.request.gpu,
            **place(position),
            **start(position),
        }
        for position, job in enumerate(plan.jobs)
        if position not in carried
    )
    tx.insert(jobs, new_rows)
    for page in pages(carried.items()):
        tx.update_by_id(jobs, [{"row_id": job.id, **place(at)} for at, (job, _) in page])
        reruns = [
            {"row_id": job.id, **start(at), **_FRESH_START} for at, (job, fate) in page if fate is Fate.RERUN
        ]
        tx.update_by_id(jobs, reruns)
    rows.update_submission(tx, submission_id, kept=len(kept))
    _recount(tx, submission_id)


def _recount(tx: Transaction, submission_id: int) -> None:
    is_ours = jobs.c.submission_id == submission_id
    found = tx.execute(sa.select(jobs.c.state, sa.func.count()).where(is_ours).group_by(jobs.c.state))
    counts = dict.fromkeys(rows.COUNT_COLUMNS, 0) | {f"n_{state}": number for state, number in found}
    used = sa.select(*USAGE_SUMS).join_from(jobs, attempts, attempts.c.job_id == jobs.c.id).where(is_ours)
    usage = Usage(*(amount or 0.0 for amount in tx.execute(used).one()))
    rows.update_submission(tx, submission_id, **counts, **usage._asdict())

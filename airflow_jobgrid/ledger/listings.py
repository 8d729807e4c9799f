"""Jobs, groups, events and targets as rows of plain JSON values, for people and their programs."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from airflow_jobgrid.core.capacity import Resources, format_amount, total_cost
from airflow_jobgrid.core.groups import Group
from airflow_jobgrid.core.plan import Shape
from airflow_jobgrid.core.quantities import format_moment
from airflow_jobgrid.core.selection import Selection
from airflow_jobgrid.core.states import GroupState, JobState
from airflow_jobgrid.core.submissions import Counts, Submission, TaskKey
from airflow_jobgrid.ledger import queue, rows, targets, waiting
from airflow_jobgrid.ledger.database import Transaction
from airflow_jobgrid.ledger.groups import cancel_reason
from airflow_jobgrid.ledger.schema import deliveries, events, groups, jobs, submissions
from airflow_jobgrid.ledger.selection import equal, group_conditions, matches

Row = dict[str, Any]

SELECT_EVENTS = (
    sa.select(
        events,
        *(
            sa.func.coalesce(submissions.c[name], groups.c[name]).label(name)
            for name in ("dag_id", "run_id", "map_index")
        ),
        submissions.c.task_id,
        groups.c.name.label("group"),
        jobs.c.position,
        jobs.c.name,
    )
    .outerjoin(submissions, submissions.c.id == events.c.submission_id)
    .outerjoin(groups, groups.c.id == events.c.group_id)
    .outerjoin(jobs, jobs.c.id == events.c.job_id)
)


def job_rows(
    tx: Transaction, selection: Selection, state: JobState | None = None, limit: int | None = None
) -> Iterator[Row]:
    in_state = [jobs.c.state == state] if state else []
    for match in matches(tx, selection):
        submission = match.submission
        target = targets.get(tx, submission.target)
        query = sa.select(jobs).where(*match.conditions, *in_state).order_by(jobs.c.position).limit(limit)
        found = tx.execute(query).all()
        for job in found:
            yield {
                "id": job.id,
                **submission.task._asdict(),
                "index": job.position,
                "name": job.name,
                "state": job.state,
                "cause": job.cause,
                "exit_code": job.exit_code,
                "attempts": job.attempts,
                "cost": job.cost if submission.cost is None else job.cost or 0.0,
                "message": waiting.explain(job, target, tx.now) or job.message,
                "priority": job.priority,
                "item": job.item and json.loads(job.item),
                "target": submission.target,
                "node": job.node,
                "submission": submission.id,
                "started_at": format_moment(job.started_at),
                "finished_at": format_moment(job.finished_at),
            }
        limit = None if limit is None else limit - len(found)


def group_rows(tx: Transaction, selection: Selection) -> Iterator[Row]:
    """Yield job groups and the groups inside graphs; a task has a row when the selection names it."""
    if selection.names_whole_groups:
        for group in rows.find_groups(tx, groups.c.id.in_(rows.subtree(*group_conditions(selection)))):
            yield _job_group_row(tx, group)
    for match in matches(tx, selection):
        submission = match.submission
        is_named = submission.task.task_id in {selection.task_id, selection.group} or selection.submission
        if is_named and not match.narrowed_by:
            task, state, complete = submission.task, submission.state, submission.is_complete
            yield _group_row(
                task, state, complete, submission.counts, submission.cost, submission.cancel_reason
            )
        if submission.shape is Shape.GRAPH:
            yield from _subgroup_rows(
                tx, submission, selection.subgroup_of(submission) if match.narrowed_by else None
            )


def event_rows(
    tx: Transaction, selection: Selection, after: int = 0, limit: int | None = None
) -> Iterator[Row]:
    """Yield events in order, from the one after the sequence number `after`."""
    query = SELECT_EVENTS.where(events.c.sequence > after)
    if not selection.is_everything:
        query = query.where(_events_of(tx, selection))
    return map(event_row, tx.execute(query.order_by(events.c.sequence).limit(limit)))


def event_row(event: rows.AnyRow) -> Row:
    found = event._mapping
    return {
        "sequence": event.sequence,
        "at": format_moment(event.at),
        **{
            name: found[name]
            for name in ("kind", "dag_id", "run_id", "task_id", "group", "map_index", "job_id")
        },
        "index": event.position,
        **{name: found[name] for name in ("name", "attempt", "state", "cause", "message")},
    }


def delivery_rows(tx: Transaction, dag_id: str | None, run_id: str | None) -> Iterator[Row]:
    query = sa.select(deliveries).where(*equal(deliveries, dag_id=dag_id, run_id=run_id))
    for delivery in tx.execute(query.order_by(deliveries.c.id)):
        yield {
            "id": delivery.key,
            "dag_id": delivery.dag_id,
            "run_id": delivery.run_id,
            "group": delivery.subject,
            "channel": delivery.channel,
            "destination": delivery.destination,
            "state": "delivered" if delivery.delivered_at else "pending" if delivery.due_at else "given_up",
            "attempts": delivery.attempts,
            "created_at": format_moment(delivery.created_at),
            "error": delivery.error,
        }


def target_rows(tx: Transaction) -> Iterator[Row]:
    for target in targets.every(tx):
        used = Resources.total(job.request for job in queue.live_jobs(tx, target.name))
        yield {
            "target": target.name,
            "ceiling": _amounts(target.ceiling or {}),
            "capacity": _amounts(target.limits or {}),
            "in_use": _amounts(used._asdict()),
            "queued": sum(s.counts.queued for s in queue.unfinished_submissions(tx, target.name)),
            "controller": target.holder if target.lease_expires_at > tx.now else None,
            "error": target.error,
        }


def _events_of(tx: Transaction, selection: Selection) -> sa.ColumnElement[bool]:
    found = matches(tx, selection)
    whole = [match.submission for match in found if not match.narrowed_by]
    # A job carries its history from try to try, so the events of earlier tries belong here too.
    earlier = [
        submission.id
        for latest in whole
        if latest.owner.try_number > 1 and selection.submission is None
        for submission in rows.find_submissions(tx, *rows.same_task(latest.task, latest.slot))
        if submission.owner.token == latest.owner.token
    ]
    conditions = [events.c.submission_id.in_({*earlier, *(submission.id for submission in whole)})]
    conditions += [
        events.c.job_id.in_(sa.select(jobs.c.id).where(*m.conditions).correlate(None))
        for m in found
        if m.narrowed_by
    ]
    if selection.names_whole_groups:
        conditions.append(events.c.group_id.in_(rows.subtree(*group_conditions(selection))))
    return sa.or_(*conditions)


def _job_group_row(tx: Transaction, group: Group) -> Row:
    below = rows.submissions_below(tx, group.id)
    counts = Counts.sum(submission.counts for submission in below)
    if group.verdict:
        state, reason = group.verdict.ending.state, group.verdict.reason
    else:
        reason = cancel_reason(rows.lineage(tx, group.id))
        state = group.state_so_far(below, is_cancelled=reason is not None)
    complete = group.verdict is not None and not counts.unfinished
    return _group_row(
        TaskKey(*group.definition.key), state, complete, counts, total_cost(s.cost for s in below), reason
    )


def _subgroup_rows(tx: Transaction, submission: Submission, root: str | None) -> Iterator[Row]:
    counts: dict[str, Counts] = defaultdict(Counts)
    costs: dict[str, list[float | None]] = defaultdict(list)
    for subgroup, state, number, cost in tx.execute(
        sa.select(jobs.c.subgroup, jobs.c.state, sa.func.count(), sa.func.sum(jobs.c.cost))
        .where(jobs.c.submission_id == submission.id, jobs.c.subgroup.is_not(None))
        .group_by(jobs.c.subgroup, jobs.c.state)
    ):
        while subgroup:
            counts[subgroup] = counts[subgroup].plus(Counts(**{state: number}))
            costs[subgroup].append(cost)
            subgroup = subgroup.rpartition(".")[0]
    for name, tally in sorted(counts.items()):
        if root is None or f"{name}.".startswith(f"{root}."):
            key = submission.task._replace(task_id=f"{submission.task.task_id}.{name}".removeprefix("."))
            yield _group_row(key, tally.state, not tally.unfinished, tally, total_cost(costs[name]), None)


def _group_row(
    key: TaskKey, state: GroupState, complete: bool, counts: Counts, cost: float | None, reason: str | None
) -> Row:
    return {
        "dag_id": key.dag_id,
        "run_id": key.run_id,
        "group": key.task_id,
        "map_index": key.map_index,
        "state": state.value,
        "complete": complete,
        **counts.as_row(),
        "cost": cost,
        "message": reason,
    }


def _amounts(amounts: Any) -> dict[str, str]:
    return {name: format_amount(name, amount) for name, amount in amounts.items()}

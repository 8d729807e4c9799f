"""What a retry takes over from the try before it."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from airflow_jobgrid.core.plan import Plan, PlannedJob
from airflow_jobgrid.core.states import FINISHED, WAITING, JobState


class EarlierJob(NamedTuple):
    id: int
    position: int
    name: str | None
    description: str
    item: str | None
    state: JobState
    stopping: bool
    parents: frozenset[str]


class Fate(Enum):
    KEEP = auto()  # its success stands
    ADOPT = auto()  # its attempt goes on
    RERUN = auto()  # it waits for its turn again, with its history


def carry_over(plan: Plan, earlier: Iterable[EarlierJob]) -> dict[int, tuple[EarlierJob, Fate]]:
    """Match planned jobs, by position, with earlier ones. Those left out on either side are unrelated."""
    by_key = {job.position if job.name is None else job.name: job for job in earlier}
    if plan.depends_on_count and len(by_key) != len(plan.jobs):
        return {}
    carried: dict[int, tuple[EarlierJob, Fate]] = {}
    kept: set[int] = set()
    for position in plan.parents_first():
        planned = plan.jobs[position]
        before = by_key.get(position if planned.name is None else planned.name)
        if before and _is_unchanged(plan, planned, before):
            fate = _fate(before, parents_stand=kept.issuperset(planned.parents))
            if fate:
                carried[position] = before, fate
            if fate is Fate.KEEP:
                kept.add(position)
    return carried


def _is_unchanged(plan: Plan, planned: PlannedJob, before: EarlierJob) -> bool:
    parents = frozenset(plan.jobs[parent].name for parent in planned.parents)
    return (planned.description, planned.item, parents) == (before.description, before.item, before.parents)


def _fate(before: EarlierJob, *, parents_stand: bool) -> Fate | None:
    if before.state is JobState.SUCCEEDED and parents_stand:
        return Fate.KEEP
    if before.state in FINISHED or before.state in WAITING:
        return Fate.RERUN
    # A live attempt that is of no use stays behind to be stopped, and a new job takes its place.
    return Fate.ADOPT if parents_stand and not before.stopping else None

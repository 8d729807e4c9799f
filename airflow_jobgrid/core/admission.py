"""Which queued jobs start now: by fair share between DAGs, then priority, then age."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from airflow_jobgrid.core.capacity import Limits, Resources, format_amount

# Bounds the work of one round when a DAG has a long line of jobs that do not fit.
_MOST_PASSED_OVER = 16


class Candidate(Protocol):
    @property
    def request(self) -> Resources: ...


C = TypeVar("C", bound=Candidate)


@dataclass
class Admission(Generic[C]):
    admitted: list[tuple[str, C]] = field(default_factory=list)  # in order, each with its DAG
    too_large: list[C] = field(default_factory=list)  # for the limits, even with nothing else running
    waiting: str | None = None  # why the rest must wait


def admit(
    queues: Mapping[str, Iterator[C]],
    used: Mapping[str, Resources],
    limits: Limits,
    *,
    most: int,
    ahead: int = 0,
) -> Admission[C]:
    """Pick at most `most` jobs, from which `ahead` may go beyond the limits.

    `queues` yields each DAG's jobs by priority and age. Each turn goes to the DAG that uses the smallest
    share of the limits, and between equals to the one that comes first in `queues`.

    A job that does not fit holds its place: what it needs is set aside, so that smaller jobs behind it
    can only use what it cannot. That is why large jobs do not starve.
    """
    admission: Admission[C] = Admission()
    used_by = {dag: used.get(dag, Resources()) for dag in queues}
    in_use = Resources.total(used.values())
    set_aside = Resources()
    passed_over = dict.fromkeys(queues, 0)
    turns = [(share_of(used_by[dag], limits), turn, dag) for turn, dag in enumerate(queues)]
    heapq.heapify(turns)
    next_turn = len(turns)

    while turns and len(admission.admitted) + len(admission.too_large) < most:
        _, _, dag = heapq.heappop(turns)
        if (job := next(queues[dag], None)) is None:
            continue
        request = job.request
        short_of = request.lacks(limits, in_use.plus(set_aside))
        if short_of and request.lacks(limits):
            admission.too_large.append(job)
            passed_over[dag] += 1
            admission.waiting = admission.waiting or _explain(short_of, in_use, limits)
        elif short_of and not ahead:
            set_aside = set_aside.plus(request)
            passed_over[dag] += 1
            admission.waiting = admission.waiting or _explain(short_of, in_use, limits)
        else:
            ahead -= bool(short_of)
            admission.admitted.append((dag, job))
            in_use, used_by[dag] = in_use.plus(request), used_by[dag].plus(request)
        if passed_over[dag] < _MOST_PASSED_OVER:
            next_turn += 1
            heapq.heappush(turns, (share_of(used_by[dag], limits), next_turn, dag))
    return admission


def share_of(used: Resources, limits: Limits) -> float:
    """Return the largest fraction used of any bounded resource; with no bounds, the number of jobs."""
    shares: list[float] = [getattr(used, name) / limit for name, limit in limits.items() if limit]
    return max(shares, default=used.jobs)


def _explain(resource: str, in_use: Resources, limits: Limits) -> str:
    limit = limits[resource]
    taken = format_amount(resource, min(getattr(in_use, resource), limit))
    return f"waiting for capacity: {resource} {taken} of {format_amount(resource, limit)} in use"

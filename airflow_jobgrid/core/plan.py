"""One job, an array or a graph, checked as a whole and laid out as a list of jobs."""

from __future__ import annotations

import graphlib
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from airflow_jobgrid.core import fields, items
from airflow_jobgrid.core.capacity import Resources
from airflow_jobgrid.core.errors import InvalidJobError, suggest
from airflow_jobgrid.core.job import GRAPH_FIELDS, JobFields
from airflow_jobgrid.core.quantities import format_size
from airflow_jobgrid.core.spec import JobSpec

MAX_JOBS = 1_000_000
MAX_ITEM_BYTES = 64 * 2**10

Check = Callable[[JobSpec], None]
"""A backend's check that it can honour a job."""


class Shape(StrEnum):
    SINGLE = "single"
    ARRAY = "array"
    GRAPH = "graph"


class PlannedJob(NamedTuple):
    description: str  # its digest
    request: Resources
    priority: int
    item: str | None = None  # JSON
    name: str | None = None
    parents: Sequence[int] = ()  # their positions
    always_run: bool = False
    group: str | None = None


@dataclass
class Plan:
    shape: Shape
    jobs: list[PlannedJob] = field(default_factory=list)
    descriptions: dict[str, str] = field(default_factory=dict)  # JSON by digest
    depends_on_count: bool = False  # whether each job's work changes with the number of jobs

    def parents_first(self) -> Iterable[int]:
        if self.shape is not Shape.GRAPH:
            return range(len(self.jobs))
        return graphlib.TopologicalSorter(dict(enumerate(job.parents for job in self.jobs))).static_order()

    def describe(self, description: Mapping[str, Any]) -> tuple[str, JobSpec]:
        text = json.dumps(description, sort_keys=True)
        digest = hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
        self.descriptions[digest] = text
        self.depends_on_count |= "JOBGRID_COUNT" in text
        return digest, JobSpec.from_description(description)


def plan_single(job: JobFields, check: Check) -> Plan:
    plan = Plan(Shape.SINGLE)
    refuse_graph_fields(job)
    plan.jobs.append(_without_item(plan, job.parsed(), check))
    return plan


def plan_array(job: JobFields, array: object, check: Check) -> Plan:
    listed = list_items(array)
    plan = Plan(Shape.ARRAY, depends_on_count=isinstance(listed, range))
    refuse_graph_fields(job)
    digest, template = plan.describe(job.parsed())
    for position, item in enumerate(listed):
        try:
            encoded = _encode_item(item)
            spec = template.for_item(item)
            if position == 0 or template.resources_by_item:
                check(spec)
        except InvalidJobError as error:
            raise InvalidJobError(f"Item {position}: {error}") from None
        plan.jobs.append(PlannedJob(digest, spec.request, spec.priority, encoded))
    return plan


def plan_graph(jobs: Sequence[JobFields], check: Check) -> Plan:
    plan = Plan(Shape.GRAPH)
    check_graph(jobs)
    descriptions = [job.parsed() for job in jobs]
    positions = {description["name"]: position for position, description in enumerate(descriptions)}
    for description in descriptions:
        name, after, always_run, group = (description.pop(key, None) for key in GRAPH_FIELDS)
        try:
            planned = _without_item(plan, description, check)
        except InvalidJobError as error:
            raise InvalidJobError(f"Job {name!r}: {error}") from None
        parents = [positions[parent] for parent in after or ()]
        plan.jobs.append(
            planned._replace(name=name, parents=parents, always_run=bool(always_run), group=group)
        )
    return plan


def list_items(array: Any) -> Sequence[Any]:
    """Return the items that a list or a count stands for."""
    if isinstance(array, int) and not isinstance(array, bool) and array >= 0:
        _refuse_too_many(array, "items")
        return range(array)
    if not fields.is_list(array):
        raise InvalidJobError(
            f"items is {fields.brief(array)}. Give a list, a count, or the output of a task that returns one."
        )
    _refuse_too_many(len(array), "items")
    return array if isinstance(array, range | list) else list(array)


def refuse_graph_fields(job: JobFields) -> None:
    for name in job.given().keys() & GRAPH_FIELDS:
        raise InvalidJobError(f"Job({name}=...) works only in a graph. Remove it, or use JobGraphOperator.")


def check_graph(jobs: Sequence[JobFields]) -> None:
    """Refuse missing, repeated and unknown names, and cycles."""
    _refuse_too_many(len(jobs), "jobs")
    for position, job in enumerate(jobs):
        if job.name is None:
            raise InvalidJobError(f"Job {position} of the graph has no name. Give each job name=.")
    names = [JobFields.parsers["name"](job.name) for job in jobs]
    parents = {
        name: JobFields.parsers["after"](job.after or ()) for name, job in zip(names, jobs, strict=True)
    }
    if len(parents) < len(names):
        raise InvalidJobError(f"Two jobs are named {Counter(names).most_common(1)[0][0]!r}. Rename one.")
    for name, after in parents.items():
        for parent in after:
            if parent not in parents:
                raise InvalidJobError(
                    f"Job {name!r} runs after {parent!r}, which is not in the graph. "
                    f"{suggest(parent, parents)}"
                )
    try:
        graphlib.TopologicalSorter(parents).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        shown = " -> ".join(cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]])
        raise InvalidJobError(
            f"The jobs' after= forms a cycle: {shown}. Remove one of these links."
        ) from None


def _without_item(plan: Plan, description: Mapping[str, Any], check: Check) -> PlannedJob:
    digest, spec = plan.describe(description)
    for name, template in spec.resources_by_item.items():
        raise InvalidJobError(
            f"Job({name}={template!r}) needs an item. Use JobArrayOperator, or give a value."
        )
    check(spec)
    return PlannedJob(digest, spec.request, spec.priority)


def _encode_item(item: object) -> str:
    encoded = fields.to_json(item)
    if len(encoded) * 4 > MAX_ITEM_BYTES and (size := len(encoded.encode())) > MAX_ITEM_BYTES:
        raise InvalidJobError(
            f"it is {format_size(size)} of JSON and the limit is {format_size(MAX_ITEM_BYTES)}. "
            "Pass an address, or share the data through Job(input=...)."
        )
    if not isinstance(item, int):
        items.variables(item)
    return encoded


def _refuse_too_many(count: int, what: str) -> None:
    if count > MAX_JOBS:
        raise InvalidJobError(
            f"There are {count:,} {what} and one task takes at most {MAX_JOBS:,}. "
            "Give each job several, or split them between tasks."
        )

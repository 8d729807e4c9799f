"""What the routes return. These models are the OpenAPI description, and nothing else gets out."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel

from airflow_jobgrid.core.events import EventKind
from airflow_jobgrid.core.states import Cause, GroupState, JobState

Moment = str
"""ISO 8601, in UTC."""


class Job(BaseModel):
    id: int
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    index: int
    name: str | None
    state: JobState
    cause: Cause | None
    exit_code: int | None
    attempts: int
    cost: float | None
    core_hours: float
    message: str | None
    priority: int
    item: Any
    target: str
    node: str | None
    submission: int
    started_at: Moment | None
    finished_at: Moment | None


class Attempt(BaseModel):
    number: int
    node: str | None
    queued_at: Moment | None
    launched_at: Moment
    started_at: Moment | None
    ended_at: Moment | None
    cause: Cause | None
    exit_code: int | None
    message: str | None
    cpu: str
    memory: str | None
    gpu: int
    spot: bool
    cost: float | None


class JobInFull(Job):
    description: dict[str, Any]
    labels: dict[str, str]
    waiting: str | None
    result: Any
    result_hidden: bool
    history: list[Attempt]


class Log(BaseModel):
    attempt: int
    lines: list[str]
    partial: str | None
    offset: int
    complete: bool


class Event(BaseModel):
    sequence: int
    at: Moment
    kind: EventKind
    dag_id: str
    run_id: str
    task_id: str | None
    group: str | None
    map_index: int
    job_id: int | None
    index: int | None
    name: str | None
    attempt: int | None
    state: GroupState | None
    cause: Cause | None
    message: str | None


class Counts(BaseModel):
    n_jobs: int
    n_blocked: int
    n_queued: int
    n_starting: int
    n_running: int
    n_succeeded: int
    n_failed: int
    n_cancelled: int
    cost: float | None
    core_hours: float


class CountsOfValue(Counts):
    value: str | None


class Totals(Counts):
    cost_by_resource: dict[str, float] | None
    gib_hours: float
    gpu_hours: float


class Group(Totals):
    dag_id: str
    run_id: str
    group: str
    map_index: int
    state: GroupState
    complete: bool
    message: str | None


class Node(Group):
    type: Literal["group", "task", "graph_group"]
    key: str
    parent: str | None
    submission: int | None
    started_at: Moment


class Failure(BaseModel):
    cause: Cause
    exit_code: int | None
    message: str | None
    dag_id: str
    run_id: str
    task_id: str
    n_jobs: int
    job_id: int


class Point(BaseModel):
    at: Moment
    running: int
    waiting: int


class Controller(BaseModel):
    name: str
    started_at: Moment
    seen_at: Moment
    alive: bool
    error: str | None


class Use(BaseModel):
    dag_id: str
    in_use: dict[str, str]
    share: float | None
    queued: int


class Target(BaseModel):
    target: str
    ceiling: dict[str, str]
    capacity: dict[str, str]
    in_use: dict[str, str]
    queued: int
    controller: str | None
    waiting: str | None
    error: str | None
    by_dag: list[Use]


class Health(BaseModel):
    controllers: list[Controller]
    targets: list[Target]
    deliveries: dict[str, int]


class Permissions(BaseModel):
    can_act: bool


class Changed(BaseModel):
    n_jobs: int


class Rerun(Changed):
    n_tasks: int

"""The attempts that a fake backend has seen, and the rules that decide how each ends."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from airflow_jobgrid.backends.base import BackendConfig, Launch
from airflow_jobgrid.core.errors import InvalidJobError, suggest
from airflow_jobgrid.core.spec import MountPoint, SecretRef
from airflow_jobgrid.core.states import Cause


@dataclass(frozen=True, kw_only=True)
class FakeJob:
    """One attempt, with templates and its item filled in. Its units are cores, bytes and seconds."""

    dag_id: str
    task_id: str
    name: str | None
    index: int
    attempt: int
    item: Any
    backend: BackendConfig | str | None
    image: str | None
    command: Sequence[str]
    args: Sequence[str]
    script: str | None
    workdir: str | None
    env: Mapping[str, str]
    input: Any
    cpu: float | None
    memory: int | None
    gpu: int
    spot: bool
    timeout: float | None
    replicas: int
    labels: Mapping[str, str]
    secrets: Sequence[SecretRef]
    mounts: Sequence[MountPoint]

    @classmethod
    def of(cls, launch: Launch, name: str | None, backend: BackendConfig | str | None) -> FakeJob:
        spec, variables = launch.spec, launch.variables
        item = variables.get("JOBGRID_ITEM")
        values = {field.name: getattr(spec, field.name, None) for field in fields(cls)} | {
            "dag_id": launch.owner["dag_id"],
            "task_id": launch.owner["task_id"],
            "name": name,
            "index": int(variables["JOBGRID_INDEX"]),
            "attempt": int(variables["JOBGRID_ATTEMPT"]),
            "item": json.loads(item) if item and variables["JOBGRID_ITEM_FORMAT"] == "json" else item,
            "backend": backend,
            "command": list(spec.command),
            "args": list(spec.args),
            "input": spec.input and json.loads(spec.input),
            "cpu": spec.cpu and spec.cpu / 1000,
        }
        return cls(**values)  # type: ignore[arg-type]


class Rule(NamedTuple):
    where: Mapping[str, Any]
    cause: Cause | None = None
    result: Any | Callable[[FakeJob], Any] = None
    exit_code: int | None = 0
    log: str = ""

    def checked(self) -> Rule:
        known = [field.name for field in fields(FakeJob)]
        for name in self.where.keys() - known:
            raise InvalidJobError(f"A job has no {name!r} to choose it by. {suggest(name, known)}")
        return self

    def matches(self, job: FakeJob) -> bool:
        return all(getattr(job, name) == value for name, value in self.where.items())

"""A pod and its events as the API shows them, with names for the parts that we read."""

from __future__ import annotations

import json
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from airflow_jobgrid.backends.kubernetes import names

Json = dict[str, Any]


def moment(timestamp: str | None) -> float | None:
    """Return Unix seconds. The runtime says 1970 for a container that never started."""
    return (datetime.fromisoformat(timestamp).timestamp() or None) if timestamp else None


class Terms(NamedTuple):
    """What a later controller must know of a pod's job. The pod carries it."""

    replicas: int = 1
    timeout: float | None = None
    start_timeout: float | None = None
    checks: list[Json] | None = None
    is_alone: bool = False  # in its task, whose log then shows its output live


class Event(NamedTuple):
    reason: str
    message: str
    is_warning: bool = False
    about_main: bool = False
    from_scheduler: bool = False

    @classmethod
    def of(cls, event: Json) -> Event:
        source = event.get("reportingComponent") or event.get("source", {}).get("component", "")
        return cls(
            reason=event.get("reason", ""),
            message=event.get("message", ""),
            is_warning=event.get("type") == "Warning",
            about_main=event["involvedObject"].get("fieldPath") == f"spec.containers{{{names.MAIN}}}",
            from_scheduler="scheduler" in source,
        )


class Pod:
    def __init__(self, manifest: Json) -> None:
        self.metadata: Json = manifest["metadata"]
        self.spec: Json = manifest.get("spec", {})
        self.status: Json = manifest.get("status", {})
        self.name: str = self.metadata["name"]
        self.uid: str = self.metadata["uid"]
        self.labels: dict[str, str] = self.metadata.get("labels", {})
        self.annotations: dict[str, str] = self.metadata.get("annotations", {})
        self.node: str | None = self.spec.get("nodeName")
        self.containers: list[Json] = self.status.get("containerStatuses", [])
        self.init_containers: list[Json] = self.status.get("initContainerStatuses", [])

    @property
    def attempt(self) -> str:
        return self.labels.get(names.ATTEMPT, self.name)

    @property
    def rank(self) -> int:
        return int(self.labels.get(names.RANK, 0))

    @cached_property
    def terms(self) -> Terms:
        written = json.loads(self.annotations.get(names.TERMS, "{}"))
        return Terms(**{name: value for name, value in written.items() if name in Terms._fields})

    @property
    def gates(self) -> list[str]:
        return [gate["name"] for gate in self.spec.get("schedulingGates", ())]

    @property
    def has_finished(self) -> bool:
        return self.status.get("phase") in {"Succeeded", "Failed"}

    @property
    def deleted_at(self) -> float | None:
        """When its grace ends, or ended."""
        return moment(self.metadata.get("deletionTimestamp"))

    @property
    def stopped_at(self) -> float | None:
        return moment(self.annotations.get(names.STOPPED))

    @cached_property
    def main(self) -> Json:
        """The state of the job's container, under the key `waiting`, `running` or `terminated`."""
        return next((c.get("state", {}) for c in self.containers if c["name"] == names.MAIN), {})

    @property
    def started_at(self) -> float | None:
        return moment((self.main.get("running") or self.main.get("terminated") or {}).get("startedAt"))

    @property
    def finished_at(self) -> float | None:
        return moment(self.main.get("terminated", {}).get("finishedAt"))

    @property
    def deadline(self) -> float | None:
        began, seconds = moment(self.status.get("startTime")), self.spec.get("activeDeadlineSeconds")
        return began + seconds if began and seconds else None

    @property
    def disruption(self) -> Json | None:
        condition = self.condition("DisruptionTarget")
        return condition if condition.get("status") == "True" else None

    @property
    def changed_at(self) -> float:
        """The time of its creation, or of the latest change of a condition or a container."""
        stamps = [self.metadata.get("creationTimestamp")]
        stamps += [condition.get("lastTransitionTime") for condition in self.status.get("conditions", ())]
        stamps += [state.get(key) for state in self._states() for key in ("startedAt", "finishedAt")]
        return max(moment(stamp) or 0.0 for stamp in stamps)

    def condition(self, kind: str) -> Json:
        return next((c for c in self.status.get("conditions", ()) if c["type"] == kind), {})

    def _states(self) -> Iterator[Json]:
        for container in (*self.init_containers, *self.containers):
            yield from container.get("state", {}).values()

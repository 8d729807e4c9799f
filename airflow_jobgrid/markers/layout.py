"""Cortex's layout: the names of its markers, which of them wins, and where its index is."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

Kind = Literal["task", "batch"]

SPEC = "spec.json"
LIVENESS = "enqueuing_liveness"

SUCCEEDED, STOPPED, RUNNING, ENQUEUING = "succeeded", "stopped", "running", "enqueuing"
ENQUEUE_FAILED = "enqueue_failed"
# These three are never markers.
UNKNOWN, NOT_FOUND, FAILED = "unknown", "not_found", "failed"

_OUTCOMES = (
    *("timed_out", "worker_oom", "worker_error", ENQUEUE_FAILED, "unexpected_error"),
    *("completed_with_failures", SUCCEEDED),
)
_UNDER_WAY = (RUNNING, ENQUEUING, "pending")
TERMINAL = (*_OUTCOMES, STOPPED)

# Cleaning up after a batch always writes `stopped` beside its real outcome.
PRECEDENCE: dict[Kind, tuple[str, ...]] = {
    "task": (STOPPED, *_OUTCOMES, *_UNDER_WAY),
    "batch": (*_OUTCOMES, STOPPED, *_UNDER_WAY),
}

_KINDS: dict[str, Kind] = {"TaskAPI": "task", "BatchAPI": "batch"}
_INDEX = "in_progress"


def markers_among(names: Collection[str], kind: Kind) -> list[str]:
    """Return the names that are markers, the winning one first."""
    return [marker for marker in PRECEDENCE[kind] if marker in names]


class Place(NamedTuple):
    """A path of the form `<uid>/jobs/<kind>/<version>/<api>/<job_id>`, which may end after the kind."""

    kind: Kind
    index_path: str
    api: str | None
    job_id: str | None


def place_of(path: str) -> Place | None:
    parts = path.split("/")
    for end in range(len(parts), max(len(parts) - 4, 2), -1):
        if parts[end - 2] == "jobs" and (kind := _KINDS.get(parts[end - 1])):
            version, api, job_id = (*parts[end:], None, None, None)[:3]
            return Place(kind, "/".join([*parts[:end], _INDEX]), api, None if version == _INDEX else job_id)
    return None


def kind_of(path: str) -> Kind:
    place = place_of(path)
    return place.kind if place else "task"

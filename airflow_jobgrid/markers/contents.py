"""The two files of a job whose content matters. Others write them, so neither can make a reader fail."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any, NamedTuple


class Run(NamedTuple):
    id: str
    started_at: float


def parse_json(content: bytes | None) -> Any:
    """Return None for what is not JSON."""
    try:
        return json.loads(content or b"")
    except (ValueError, RecursionError):
        return None


def run_of(spec: object) -> Run | None:
    """Return the run that a spec is of, or None if we did not write it."""
    match spec:
        case {"id": str(run_id), "started_at": float(started_at) | int(started_at)}:
            return Run(run_id, started_at)
    return None


def parse_liveness(content: bytes | None) -> float | None:
    """Return the Unix seconds of a JSON timestamp, or None if there is none with a time zone."""
    try:
        moment = datetime.fromisoformat(parse_json(content))
    except (TypeError, ValueError):
        return None
    return moment.timestamp() if moment.tzinfo else None

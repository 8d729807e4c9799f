"""The ways in which an attempt can fail, in words."""

from __future__ import annotations

import signal
from typing import NamedTuple

from airflow_jobgrid.core.quantities import format_duration, format_size
from airflow_jobgrid.core.states import Cause


class Failure(NamedTuple):
    cause: Cause
    message: str | None = None
    exit_code: int | None = None


class CannotRunError(Exception):
    """The attempt ends before its command has started."""

    def __init__(self, message: str | None, cause: Cause = Cause.INVALID) -> None:
        super().__init__(message)
        self.failure = Failure(cause, message)


CANCELLED = Failure(Cause.CANCELLED)


def exited(who: str, code: int) -> Failure:
    """`code` is negative for a process that a signal killed."""
    if code >= 0:
        says_more_than_the_code = who != "The command"
        return Failure(
            Cause.EXIT_CODE, f"{who} exited with code {code}." if says_more_than_the_code else None, code
        )
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return Failure(Cause.EXIT_CODE, f"{who} was killed by {name}.", 128 - code)


def timed_out(timeout: float) -> Failure:
    return Failure(Cause.TIMEOUT, f"It ran past its timeout of {format_duration(timeout)}.")


def out_of_memory(limit: int) -> Failure:
    return Failure(Cause.OUT_OF_MEMORY, f"It used more than its {format_size(limit)} of memory.")

"""What the wrapper writes down, and what Slurm says, about one attempt."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

WITHDRAWN = "withdrawn"  # the claim with which a controller keeps an attempt from ever running

_ENDED_STATES = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
    | {"PREEMPTED", "REVOKED", "TIMEOUT"}
)
_REQUEUED_STATES = frozenset({"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT"})


class Row(NamedTuple):
    """A job or array task, as Slurm shows it."""

    job: str  # `ID` or `ID_INDEX`
    state: str
    reason: str = "None"
    wait_status: int = 0

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES

    @property
    def is_queued(self) -> bool:
        return self.state in _REQUEUED_STATES

    @property
    def is_suspended(self) -> bool:
        return self.state in {"SUSPENDED", "STOPPED"}


class Claim(NamedTuple):
    job: str
    raw_id: str = ""  # An array task has one of its own, which Slurm uses in the log.
    started_at: float | None = None
    nodes: str | None = None

    @classmethod
    def parse(cls, line: str) -> Claim:
        match line.split():
            case [job, raw_id, microseconds, nodes] if microseconds.isdecimal():
                return cls(job, raw_id, int(microseconds) / 1e6, nodes)
        return cls(line)


class End(NamedTuple):
    stage: str  # prolog, command, epilog, invalid, stopped, timeout or signalled
    code: int
    at: float
    message: str

    @classmethod
    def parse(cls, line: str) -> End | None:
        match line.split(" ", 3):
            case [stage, code, microseconds, message] if (code.removeprefix("-") + microseconds).isdecimal():
                return cls(stage, int(code), int(microseconds) / 1e6, message)
        return None


@dataclass
class Record:
    claim: Claim | None = None
    ends: dict[int, End] = field(default_factory=dict)  # by rank


class Remains(NamedTuple):
    """What is read from the folder once an attempt is over."""

    result: bytes = b""
    remarks: str = ""  # the lines of its log in which Slurm or Apptainer may say what happened

"""Whether an attempt that did not succeed is followed by another, and which budget pays for it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from airflow_jobgrid.core.states import INTERRUPTIONS, Cause

_STUCK_STARTS = frozenset({Cause.STUCK_STARTING, Cause.UNSCHEDULABLE})
# Left out on purpose: what can never run, what someone stopped, and what may still be running.
_FAILURES = _STUCK_STARTS | {
    Cause.EXIT_CODE,
    Cause.OUT_OF_MEMORY,
    Cause.TIMEOUT,
    Cause.BAD_RESULT,
    Cause.LOST,
}


class Budget(Enum):
    FAILURES = auto()
    INTERRUPTIONS = auto()
    MEMORY = auto()


@dataclass(frozen=True)
class RetryPolicy:
    failures: int = 0
    interruptions: int = 5
    max_memory: int | None = None
    spot_attempts: int | None = None
    delay: float = 0.0

    def budget_for(
        self, cause: Cause, *, retryable: bool, failures: int, interruptions: int, memory: int | None
    ) -> Budget | None:
        """Return the budget that pays for another attempt, given what is spent, or None to give up."""
        if cause in INTERRUPTIONS or (retryable and cause in _STUCK_STARTS):
            return Budget.INTERRUPTIONS if interruptions < self.interruptions else None
        if cause is Cause.OUT_OF_MEMORY and memory and self.more_memory(memory) > memory:
            return Budget.MEMORY
        return Budget.FAILURES if cause in _FAILURES and failures < self.failures else None

    def more_memory(self, memory: int) -> int:
        return min(2 * memory, self.max_memory or memory)

    def allows_spot(self, attempt: int) -> bool:
        return self.spot_attempts is None or attempt <= self.spot_attempts

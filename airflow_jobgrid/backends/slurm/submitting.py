"""Handing staged attempts to Slurm, in arrays as large as its submit limits allow."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator

from airflow_jobgrid.backends.slurm.batches import Batch, Member
from airflow_jobgrid.backends.slurm.commands import Commands, Refusal, Trouble
from airflow_jobgrid.backends.slurm.records import Row

_MOST_CALLS = 20  # at a time, so that stops and ends need not wait for a long line of single jobs
_MOST_SECONDS = 5  # likewise, for a slurmctld that is slow or full


class Submitter:
    """Limits differ by user, account and QOS and need not be readable, so it feels its way to them."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._stride = sys.maxsize
        self.is_held = True  # until the next look at the queue, which shows what Slurm already has
        self.refusal: Refusal | None = None

    def submit(self, batches: Iterable[Batch]) -> Iterator[tuple[list[Member], Refusal | None]]:
        """Yield members that Slurm has taken, or has refused for good."""
        calls, has_progressed, deadline = 0, False, time.monotonic() + _MOST_SECONDS
        for batch in batches:
            unsent = [member for _, member in sorted(batch.members.items()) if member.is_unsent]
            while unsent and not self.is_held and calls < _MOST_CALLS and time.monotonic() < deadline:
                part, calls = unsent[: self._stride], calls + 1
                answer = self._commands.submit(batch, [member.slot for member in part])
                if not isinstance(answer, Refusal):
                    for member in part:
                        member.handle = job = answer[member.slot]
                        member.rows = {job: Row(job, "PENDING")}
                    self._stride = max(self._stride, 2 * len(part))
                    self.refusal, has_progressed, unsent = None, True, unsent[len(part) :]
                    yield part, None
                elif answer.trouble is Trouble.LIMIT:
                    self._stride = max(1, len(part) // 2)
                    self.refusal, self.is_held = answer, has_progressed or len(part) == 1
                elif answer.trouble is Trouble.DOUBT:
                    self.refusal, self.is_held = answer, True
                else:
                    yield unsent, answer
                    break

    @property
    def why_it_waits(self) -> str | None:
        if self.refusal is None:
            return None
        if self.refusal.trouble is Trouble.LIMIT:
            return f"waiting for room under Slurm's submit limits: {self.refusal.message}"
        return f"waiting for sbatch to work: {self.refusal.message}"

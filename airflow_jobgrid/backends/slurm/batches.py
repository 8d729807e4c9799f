"""Attempts that share a folder and can be one array, as a client keeps track of them."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

from airflow_jobgrid.backends.slurm.records import WITHDRAWN, Record, Row


@dataclass(frozen=True)
class Manifest:
    """All that a later controller needs to know of a batch. It is a file in the batch's folder."""

    names: list[str]  # of attempts, by slot
    options: list[str]
    replicas: int
    stop_grace: float
    engine: str | None

    def dumps(self) -> str:
        return json.dumps(asdict(self)) + "\n"

    @classmethod
    def loads(cls, text: str) -> Manifest:
        return cls(**json.loads(text))


@dataclass(eq=False)
class Batch:
    name: str  # of its folder, and of its jobs in Slurm
    manifest: Manifest
    members: dict[int, Member] = field(default_factory=dict)  # those not yet released, by slot


@dataclass(eq=False)
class Member:
    batch: Batch
    slot: int
    handle: str | None = None  # set once Slurm is known to have taken it
    rows: dict[str, Row] = field(default_factory=dict)  # several, if it was submitted again after a doubt
    record: Record = field(default_factory=Record)
    is_over: bool = False
    stopping_since: float | None = None
    in_doubt_since: float | None = None

    @property
    def name(self) -> str:
        return self.batch.manifest.names[self.slot]

    @property
    def path(self) -> str:
        return f"{self.batch.name}/{self.slot}"

    @property
    def row(self) -> Row | None:
        """The job that has claimed it or, before that, the one that is most likely to."""
        if self.record.claim:
            return self.rows.get(self.record.claim.job)
        return min(self.rows.values(), key=lambda row: (row.has_ended, row.is_queued), default=None)

    @property
    def may_be_ahead_of_its_row(self) -> bool:
        if not self.record.claim or self.record.claim.job == WITHDRAWN:
            return False
        return self.row.is_queued if self.row else len(self.record.ends) < self.batch.manifest.replicas

    @property
    def is_unsent(self) -> bool:
        return not (self.handle or self.rows or self.record.claim or self.is_over)

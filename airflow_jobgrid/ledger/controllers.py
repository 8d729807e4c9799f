"""Which controllers are up. Each says so every few seconds, also when it has nothing to drive."""

from __future__ import annotations

from typing import NamedTuple

import sqlalchemy as sa

from airflow_jobgrid.ledger.database import Transaction
from airflow_jobgrid.ledger.schema import controllers

HEARTBEAT_SECONDS = 10
_SILENT_SECONDS = 3 * HEARTBEAT_SECONDS
_FORGOTTEN_SECONDS = 600


class Heartbeat(NamedTuple):
    name: str
    started_at: float
    seen_at: float
    error: str | None  # why it cannot compare jobs with their tasks

    def is_alive(self, now: float) -> bool:
        return now < self.seen_at + _SILENT_SECONDS


def beat(tx: Transaction, name: str, started_at: float, error: str | None) -> None:
    tx.execute(
        controllers.delete().where(
            (controllers.c.name == name) | (controllers.c.seen_at < tx.now - _FORGOTTEN_SECONDS)
        )
    )
    tx.insert(controllers, [Heartbeat(name, started_at, tx.now, error)._asdict()])


def sign_off(tx: Transaction, name: str) -> None:
    tx.execute(controllers.delete().where(controllers.c.name == name))


def recent(tx: Transaction) -> list[Heartbeat]:
    return [
        Heartbeat(*row) for row in tx.execute(sa.select(controllers).order_by(controllers.c.seen_at.desc()))
    ]

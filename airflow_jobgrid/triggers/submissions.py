"""What job tasks defer on."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from importlib import import_module
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_jobgrid import settings
from airflow_jobgrid.core.errors import JobGridError, LedgerUnreachableError
from airflow_jobgrid.triggers import base

if TYPE_CHECKING:
    from airflow_jobgrid.ledger.database import Ledger

_REOPEN_SECONDS = 5


class SubmissionTrigger(BaseTrigger):
    """Fires when all jobs of a submission have finished, and meanwhile writes their progress to the log.

    It only reads. Stopping the jobs of a task that no longer waits is the controller's work.
    """

    def __init__(self, ledger_id: str, submission_id: int, place: dict[str, Any] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledger_id = ledger_id
        self.submission_id = submission_id
        self.place = place

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"ledger_id": self.ledger_id, "submission_id": self.submission_id, "place": self.place}
        return f"{__package__}.{type(self).__name__}", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        loop = asyncio.get_running_loop()
        earliest = loop.time() + base.EARLIEST_EVENT_SECONDS
        event: dict[str, Any] = {"ledger_id": self.ledger_id, "submission_id": self.submission_id}
        try:
            await self._follow(await self._open_ledger())
        except JobGridError as error:
            event["error"] = str(error)
        await asyncio.sleep(earliest - loop.time())
        yield TriggerEvent(event)

    async def _open_ledger(self) -> Ledger:
        said = None
        while True:
            try:
                ledger = await asyncio.to_thread(_load_and_open_ledger)
            except LedgerUnreachableError as error:
                if str(error) != said:
                    self.log.warning("%s", said := str(error))
                await asyncio.sleep(_REOPEN_SECONDS)
            else:
                ledger.require_identity(self.ledger_id, "the triggerer")
                return ledger

    async def _follow(self, ledger: Ledger) -> None:
        from airflow_jobgrid.execution.following import Follower
        from airflow_jobgrid.execution.waiting import SharedPoll

        async with aclosing(SharedPoll.of(ledger).follow(Follower(self.submission_id, self.place))) as lines:
            async for line in lines:
                self.log.info("%s", line)


def _load_and_open_ledger() -> Ledger:
    import_module("airflow_jobgrid.execution.waiting")  # The first import would stall the event loop.
    return settings.open_ledger()

"""What job tasks defer on."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_jobgrid import settings
from airflow_jobgrid.core.errors import JobGridError
from airflow_jobgrid.triggers import base, ledgers

# The triggerer drops the lines that it has not yet written when a trigger fires, so they must not pile up.
_SECONDS_PER_LINE = 0.002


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
        return base.class_path(self), arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        loop = asyncio.get_running_loop()
        earliest = loop.time() + settings.min_deferral()
        event: dict[str, Any] = {"ledger_id": self.ledger_id, "submission_id": self.submission_id}
        try:
            event["place"] = await self._follow()
        except JobGridError as error:
            event["error"] = str(error)
        await asyncio.sleep(earliest - loop.time())
        yield TriggerEvent(event)

    async def _follow(self) -> dict[str, Any] | None:
        """Return the place of the last lines. The task writes those, since here they could be dropped."""
        ledger = await ledgers.open_ledger(self.ledger_id, self.log)
        from airflow_jobgrid.execution import following, polling, waiting

        follower = following.Follower(self.submission_id, self.place)
        async with aclosing(polling.share(ledger, waiting.poll, follower)) as updates:
            while not (update := await anext(updates)).is_complete:
                for line in update.lines:
                    self.log.info("%s", line)
                    await asyncio.sleep(_SECONDS_PER_LINE)
        return update.since

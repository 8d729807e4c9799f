"""Waiting for submissions to complete: on a worker's own thread, or many at once in a triggerer."""

from __future__ import annotations

import asyncio
import contextvars
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import sqlalchemy as sa

from airflow_jobgrid.execution.following import Follower, read_statuses
from airflow_jobgrid.ledger.database import Ledger

if TYPE_CHECKING:
    from airflow.sdk.types import Logger

_POLL_SECONDS = 0.4
_FIRST_POLL_SECONDS = 0.05
# The triggerer drops the lines that it has not yet written when a trigger fires, so they must not pile up.
_SECONDS_PER_LINE = 0.002


class Update(NamedTuple):
    lines: list[str]
    is_complete: bool


def poll(ledger: Ledger, followers: Collection[Follower]) -> dict[Follower, Update]:
    """Look at the ledger once for all followers. An outage ends no wait."""
    updates: dict[Follower, Update] = {}
    try:
        with ledger.read() as tx:
            statuses = read_statuses(tx, {follower.submission_id for follower in followers})
            for follower in followers:
                if (status := statuses.get(follower.submission_id)) is None:
                    updates[follower] = Update([], is_complete=True)  # Whoever reads the outcome will say so.
                elif follower.may_have_news(status):
                    updates[follower] = Update(follower.news(tx, status), status.submission.is_complete)
    except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
        reason = f"waiting for the ledger, which cannot be read: {getattr(error, 'orig', error)}"
        for follower in followers:
            updates.setdefault(
                follower, Update(follower.say_once([reason], ledger.clock()), is_complete=False)
            )
    return updates


def wait_here(ledger: Ledger, follower: Follower, log: Logger, give_up: Callable[[], bool]) -> bool:
    """Block until the submission completes or `give_up` says so, and tell whether it completed."""
    pause = _FIRST_POLL_SECONDS
    while True:
        update = poll(ledger, [follower]).get(follower, Update([], is_complete=False))
        for line in update.lines:
            log.info("%s", line)
        if update.is_complete or give_up():
            return update.is_complete
        time.sleep(pause)
        pause = min(1.5 * pause, _POLL_SECONDS)


class SharedPoll:
    """One poll of the ledger, off the event loop, for all the triggers of a process."""

    _by_loop: ClassVar[weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Ledger, SharedPoll]]] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._inboxes: dict[Follower, asyncio.Queue[Update | Exception]] = {}
        self._polling: asyncio.Task[None] | None = None

    @classmethod
    def of(cls, ledger: Ledger) -> SharedPoll:
        return cls._by_loop.setdefault(asyncio.get_running_loop(), {}).setdefault(ledger, cls(ledger))

    async def follow(self, follower: Follower) -> AsyncGenerator[str, None]:
        """Yield lines for the task's log until the submission completes."""
        inbox = self._inboxes[follower] = asyncio.Queue()
        if self._polling is None or self._polling.done():
            # A fresh context, or the poll would log as the trigger that happened to start it.
            self._polling = asyncio.create_task(self._keep_polling(), context=contextvars.Context())
        try:
            while True:
                update = await inbox.get()
                if isinstance(update, Exception):
                    raise update
                for line in update.lines:
                    yield line
                    await asyncio.sleep(_SECONDS_PER_LINE)
                if update.is_complete:
                    return
        finally:
            del self._inboxes[follower]

    async def _keep_polling(self) -> None:
        while self._inboxes:
            updates: Mapping[Follower, Update | Exception]
            try:
                updates = await asyncio.to_thread(poll, self._ledger, list(self._inboxes))
            except Exception as error:
                updates = dict.fromkeys(self._inboxes, error)
            for follower in updates.keys() & self._inboxes.keys():
                self._inboxes[follower].put_nowait(updates[follower])
            await asyncio.sleep(_POLL_SECONDS)

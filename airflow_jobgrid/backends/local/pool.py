"""The attempts that a shepherd holds: waiting for their turn, running, or ended and not yet released."""

from __future__ import annotations

import heapq
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from airflow_jobgrid.backends.local import verdicts
from airflow_jobgrid.backends.local.attempt import NEVER, Attempt, Services, Steps, Work
from airflow_jobgrid.backends.local.containers import ContainerAttempt
from airflow_jobgrid.backends.local.files import ScratchFolders, SecretFiles, Trash
from airflow_jobgrid.backends.local.host import HostAttempt
from airflow_jobgrid.backends.local.journal import Journal
from airflow_jobgrid.backends.local.layout import Layout
from airflow_jobgrid.backends.local.protocol import WITHDRAWN, End, Order, Status
from airflow_jobgrid.backends.local.recovery import recover
from airflow_jobgrid.backends.local.trees import Forest
from airflow_jobgrid.backends.local.verdicts import Failure
from airflow_jobgrid.core.capacity import Limits, Resources
from airflow_jobgrid.core.states import Cause

_LONGEST_HOLD = 1.0
_RELEASED_NAMES_KEPT = 50_000


class _Held(NamedTuple):
    order: Order
    work: Work
    until: float


@dataclass(slots=True)
class _Active:
    attempt: Attempt
    steps: Steps[End]
    wakes_at: float = NEVER
    is_released: bool = False


class Pool:
    def __init__(self, layout: Layout, journal: Journal) -> None:
        self.statuses: dict[str, Status] = {}
        self.ends = recover(journal)
        self.changed: set[str] = set()  # the names whose status or end the client has yet to hear
        self._limits: Limits = {}
        self._used = Resources()
        self._held: OrderedDict[str, _Held] = OrderedDict()
        self._queue: deque[str] = deque()  # of those held, less any that could not even start alone
        self._active: dict[str, _Active] = {}
        self._released: OrderedDict[str, None] = OrderedDict()
        self._alarms: list[tuple[float, str]] = []
        self._journal = journal
        self._layout = layout
        self._trash = Trash(layout.transient)
        self._forest = Forest()
        self._services = Services(
            layout,
            journal,
            self._forest,
            ScratchFolders(layout.transient),
            SecretFiles(),
            self._trash,
            self._announce,
        )
        self._discard_leftovers()

    @property
    def is_idle(self) -> bool:
        return not self._active and not self._held

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    def launch(self, orders: Iterable[tuple[Order, Work]], limits: Limits) -> None:
        self._limits = limits
        until = time.monotonic() + _LONGEST_HOLD
        for order, work in orders:
            if self._knows(order.name):
                continue
            if order.flaw:
                self._record(order.name, End(Cause.INVALID, time.time(), message=order.flaw))
                continue
            self._journal.claim(order.name)
            self._held[order.name] = _Held(order, work, until)
            self._queue.append(order.name)

    def stop(self, names: Collection[str], reason: Failure = verdicts.CANCELLED) -> None:
        self.reap()
        for name in names:
            if name in self._active:
                self._active[name].attempt.interrupt(reason)
                self._resume(name)
            elif self._held.pop(name, None) or not self._knows(name):
                self._record(name, End(reason.cause, time.time(), message=reason.message))

    def stop_all(self, reason: Failure) -> None:
        self.withdraw_held()
        self.stop(list(self._active), reason)

    def withdraw_held(self, due_by: float = NEVER) -> None:
        while self._held and next(iter(self._held.values())).until <= due_by:
            name, _ = self._held.popitem(last=False)
            self._record(name, End(WITHDRAWN, time.time()))

    def release(self, names: Collection[str]) -> None:
        running = [name for name in names if name in self._active]
        self._forget([name for name in names if name not in self._active])
        for name in running:
            self._active[name].is_released = True
            self._active[name].attempt.grace = 0
            self.statuses.pop(name, None)
            self.changed.discard(name)
        if running:
            self.stop(running)

    def reap(self) -> None:
        for name in self._forest.reap():
            self._resume(name)

    def advance(self) -> float:
        """Do all that is due, and return when more will be."""
        self.reap()
        now = time.monotonic()
        while self._alarms and self._alarms[0][0] <= now:
            due, name = heapq.heappop(self._alarms)
            if name in self._active and self._active[name].wakes_at == due:
                self._active[name].wakes_at = NEVER
                self._resume(name)
        self._admit()
        self.withdraw_held(now)
        with suppress(OSError):  # on a full disk the notes wait, and nothing starts without them
            self._journal.flush()
        next_withdrawal = next(iter(self._held.values())).until if self._held else NEVER
        return min(next_withdrawal, self._alarms[0][0] if self._alarms else NEVER)

    def _admit(self) -> None:
        while self._queue:
            held = self._held.get(self._queue[0])
            fits = held is not None and not held.work.request.lacks(self._limits, self._used)
            if held and not fits and not held.work.request.lacks(self._limits):
                return
            name = self._queue.popleft()
            if fits:
                self._start(self._held.pop(name))

    def _start(self, held: _Held) -> None:
        order, work, _ = held
        kind = ContainerAttempt if work.plan.image else HostAttempt
        attempt = kind(order, work, self._free_gpus(work.request.gpu), self._services)
        self._used = self._used.plus(work.request)
        self._active[order.name] = _Active(attempt, attempt.live())
        self._resume(order.name)

    def _free_gpus(self, count: int) -> list[int]:
        if not count:
            return []
        taken = {gpu for active in self._active.values() for gpu in active.attempt.gpus}
        return list(itertools.islice((gpu for gpu in itertools.count() if gpu not in taken), count))

    def _resume(self, name: str) -> None:
        if (active := self._active.get(name)) is None:
            return
        try:
            wakes_at = next(active.steps)
        except StopIteration as finished:
            del self._active[name]
            self._used = self._used.minus(active.attempt.work.request)
            self._record(name, finished.value)
            if active.is_released:
                self._forget([name])
            return
        if wakes_at != active.wakes_at:
            active.wakes_at = wakes_at
            self._set_alarm(wakes_at, name)

    def _set_alarm(self, due: float, name: str) -> None:
        if len(self._alarms) > 1000 + 2 * len(self._active):  # the timeouts of attempts that ended in time
            self._alarms = sorted((active.wakes_at, known) for known, active in self._active.items())
        elif due != NEVER:
            heapq.heappush(self._alarms, (due, name))

    def _announce(self, name: str, status: Status) -> None:
        if self.statuses.get(name) != status and not self._active[name].is_released:
            self.statuses[name] = status
            self.changed.add(name)

    def _record(self, name: str, end: End) -> None:
        self._journal.note("end", name, *end)
        self.statuses.pop(name, None)
        self.ends[name] = end
        self.changed.add(name)

    def _knows(self, name: str) -> bool:
        return name in self._held or name in self._active or name in self.ends or name in self._released

    def _forget(self, names: Collection[str]) -> None:
        for name in names:
            self._held.pop(name, None)
            self.changed.discard(name)
            self._released[name] = None
            if (end := self.ends.pop(name, None)) and end.cause != WITHDRAWN:
                self._trash.discard(self._layout.scratch(name))
                self._trash.discard_file(self._layout.log(name))
                self._trash.discard_file(self._layout.result(name))
        while len(self._released) > _RELEASED_NAMES_KEPT:
            self._released.popitem(last=False)
        self._journal.release(names)

    def _discard_leftovers(self) -> None:
        unclaimed = [path for path in self._layout.attempts.iterdir() if path.stem not in self.ends]
        for path in [*self._layout.transient.iterdir(), *unclaimed]:
            self._trash.discard(path)

"""The daemon that is the parent of a pool's jobs, so that they outlive controllers and their ends are known.

The client starts it with the pool's folder as its argument. It serves one controller at a time.
"""

from __future__ import annotations

import fcntl
import os
import selectors
import signal
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow_jobgrid.backends.local.attempt import NEVER, Work
from airflow_jobgrid.backends.local.files import SharedText
from airflow_jobgrid.backends.local.journal import Journal
from airflow_jobgrid.backends.local.layout import Layout
from airflow_jobgrid.backends.local.pool import Pool
from airflow_jobgrid.backends.local.protocol import VERSION, Channel, Order, Plan, Status
from airflow_jobgrid.backends.local.verdicts import Failure
from airflow_jobgrid.core.capacity import Limits, Resources
from airflow_jobgrid.core.states import Cause

_LINGER = 5.0
_LOOK_AROUND_EVERY = 1.0
_NEWS_EVERY = 0.1  # while attempts are queued, since each piece of news costs the controller a commit
_NEWSWORTHY_AGE = 0.05  # of a job that runs for less, the client hears only the end

_SHUT_DOWN = Failure(Cause.NODE_LOST, "The pool's shepherd process was told to shut down.")


class Shepherd:
    def __init__(self, layout: Layout, lock: int, listener: socket.socket) -> None:
        self._layout = layout
        self._lock = lock
        self._listener = listener
        self._journal = Journal(layout.journal)
        self._pool = Pool(layout, self._journal)
        self._selector = selectors.DefaultSelector()
        self._controller: Channel | None = None
        self._basics: Mapping[str, str] = {}
        self._texts: dict[int, SharedText] = {}
        self._is_leaving = False
        self._needed_at = time.monotonic()
        self._news_sent_at = 0.0
        self._signals, self._signal_sender = socket.socketpair()

    def run(self) -> None:
        self._listen()
        next_look = 0.0
        while True:
            wakes_at = min(self._pool.advance(), self._send_news())
            now = time.monotonic()
            if now >= next_look:
                next_look = now + _LOOK_AROUND_EVERY
                self._look_around(now)
            if self._is_leaving and self._pool.is_idle:
                with suppress(OSError):
                    self._journal.flush()
                return
            for key, _ in self._selector.select(max(0, min(wakes_at, next_look) - now)):
                if key.fileobj is self._signals:
                    self._hear_signals()
                elif key.fileobj is self._listener:
                    self._accept()
                else:
                    self._hear(key.data)

    def _listen(self) -> None:
        for own in (self._listener, self._signals, self._signal_sender):
            own.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._signals, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._signal_sender.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def _hear_signals(self) -> None:
        numbers = self._signals.recv(4096)
        if signal.SIGTERM in numbers or signal.SIGINT in numbers:
            self._leave()

    def _look_around(self, now: float) -> None:
        if self._controller or not self._pool.is_idle:
            self._needed_at = now
        try:
            has_folder = os.path.samestat(self._layout.lock.stat(), os.fstat(self._lock))
        except (FileNotFoundError, NotADirectoryError):
            has_folder = False
        if not has_folder or now - self._needed_at > _LINGER:
            self._leave()

    def _leave(self) -> None:
        if self._is_leaving:
            return
        self._is_leaving = True
        self._selector.unregister(self._listener)
        self._listener.close()
        for key in list(self._selector.get_map().values()):
            if key.data:
                self._drop(key.data)
        self._pool.stop_all(_SHUT_DOWN)

    def _accept(self) -> None:
        with suppress(OSError):
            channel = Channel(self._listener.accept()[0])
            self._selector.register(channel.socket, selectors.EVENT_READ, channel)

    def _drop(self, channel: Channel) -> None:
        self._selector.unregister(channel.socket)
        channel.socket.close()
        if channel is self._controller:
            self._controller = None
            self._texts.clear()

    def _hear(self, channel: Channel) -> None:
        if channel.socket.fileno() < 0:  # dropped since the selector named it
            return
        try:
            messages = channel.receive()
        except (OSError, ValueError):
            self._drop(channel)
            return
        for message in messages:
            if channel is self._controller:
                self._obey(message)
            elif refusal := self._greet(channel, message):
                channel.send("refused", refusal)
                with suppress(OSError):
                    channel.flush()
                self._drop(channel)
                return

    def _greet(self, channel: Channel, message: Any) -> str | None:
        """Make the caller the one controller that is heard, or return why not."""
        match message:
            case ["hello", version, lease_token, basics] if version == VERSION:
                pass
            case _:
                return (
                    f"it speaks version {VERSION} of the protocol, unlike this release. "
                    "It leaves once its jobs have ended"
                )
        if lease_token < self._journal.lease_token:
            return "a newer controller has taken the pool over"
        try:
            self._journal.fence(lease_token)
        except OSError as error:
            return f"it cannot write its journal: {error}"
        if self._controller:
            self._drop(self._controller)
        self._controller, self._basics = channel, basics
        self._pool.withdraw_held()
        self._pool.changed.clear()
        channel.send("news", self._pool.ends, self._pool.statuses)
        return None

    def _obey(self, message: Any) -> None:
        match message:
            case ["text", number, content]:
                self._texts[number] = SharedText(content, self._layout.transient)
            case ["forget_texts"]:
                self._texts.clear()
            case ["launch", limits, plans, orders]:
                self._launch(limits, [Plan(*plan) for plan in plans], [Order(*order) for order in orders])
            case ["stop", names]:
                self._pool.stop(names)
            case ["release", names]:
                self._pool.release(names)

    def _launch(self, limits: Limits, plans: list[Plan], orders: list[Order]) -> None:
        programs: dict[tuple[str, str], str | None] = {}
        works = []
        for plan in plans:
            texts = {role: self._texts[number] for role, number in plan.texts.items()}
            works.append(Work(plan, Resources(*plan.request), texts, self._basics, programs))
        self._pool.launch([(order, works[order.plan]) for order in orders], limits)

    def _send_news(self) -> float:
        """Tell the controller what has changed, and return when to do so again."""
        pool, channel = self._pool, self._controller
        if channel is None:
            return NEVER
        now = time.monotonic()
        if pool.changed and (not pool.has_queue or now >= self._news_sent_at + _NEWS_EVERY):
            self._news_sent_at = now
            ends = {name: pool.ends[name] for name in pool.changed if name in pool.ends}
            running = pool.changed - ends.keys()
            statuses = {name: pool.statuses[name] for name in running if _is_newsworthy(pool.statuses[name])}
            pool.changed = running - statuses.keys()
            if ends or statuses:
                channel.send("news", ends, statuses)
        try:
            is_all_sent = channel.flush()
        except OSError:
            # What it sent before it went is still to be read, and then the connection is dropped.
            return NEVER
        return self._news_sent_at + _NEWS_EVERY if pool.changed else NEVER if is_all_sent else now + 0.005


def _is_newsworthy(status: Status) -> bool:
    return status.started_at is None or abs(time.time() - status.started_at) >= _NEWSWORTHY_AGE


def _reset_signals() -> None:
    """Jobs would inherit whatever our starter ignored or blocked."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def main(folder: str) -> None:
    """Return as soon as the pool's socket listens, leaving a daemon behind unless there is one."""
    layout = Layout(Path(folder))
    lock = os.open(layout.lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    _reset_signals()
    layout.socket.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with layout.socket_address() as address:
        listener.bind(address)
    listener.listen()
    if os.fork():
        os._exit(0)
    os.ftruncate(lock, 0)
    os.write(lock, f"{os.getpid()}\n".encode())
    Shepherd(layout, lock, listener).run()


if __name__ == "__main__":
    main(sys.argv[1])

"""Questions to the operating system about processes. Linux answers from /proc, the others through psutil."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MARKER = "JOBGRID_PROCESS_TREE"
"""The variable by which a process that left its parent and its session is still recognised."""

TICK = 1 / os.sysconf("SC_CLK_TCK")
"""How much earlier than the truth `Process.born` can be."""

_HAS_PROC = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    born: float  # by `clock`; with the pid, it names one process for good
    name: str
    is_zombie: bool


def clock() -> float:
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.time()


def adopt_orphans() -> bool:
    """Become the parent of every descendant that loses its own, if the system can do that and list them."""
    if not Path(f"/proc/self/task/{os.getpid()}/children").exists():
        return False
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0)


def describe(pid: int) -> Process | None:
    try:
        if _HAS_PROC:
            head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
            state, parent, group, session, *rest = tail.split()
            born, name = int(rest[15]) * TICK, head.partition("(")[2]
            return Process(pid, int(parent), int(group), int(session), born, name, state == "Z")
        found = psutil.Process(pid)
        is_zombie = found.status() == psutil.STATUS_ZOMBIE
        return Process(
            pid, found.ppid(), os.getpgid(pid), os.getsid(pid), found.create_time(), found.name(), is_zombie
        )
    except (OSError, ValueError, psutil.Error):
        return None


def marker_of(pid: int) -> str | None:
    try:
        marker: str | None = psutil.Process(pid).environ().get(MARKER)
    except (OSError, psutil.Error):
        return None
    return marker


def with_descendants(pids: Iterable[int]) -> list[Process]:
    """Walk down from children of ours. It needs what `adopt_orphans` needs."""
    found: dict[int, Process] = {}
    unvisited = [(pid, os.getpid()) for pid in pids]
    while unvisited:
        pid, parent = unvisited.pop()
        process = describe(pid)
        # Any other parent means that the pid has just been given to a stranger.
        if process and pid not in found and process.parent in (parent, os.getpid()):
            found[pid] = process
            unvisited += [(child, pid) for child in _children(pid)]
    return list(found.values())


def search(markers: Collection[str], is_ours: Callable[[Process], bool]) -> list[Process]:
    """Look through the whole machine for marked or known processes, their sessions and their descendants."""
    others = [process for process in map(describe, psutil.pids()) if process and not process.is_zombie]
    found: list[Process] = []
    fresh = {process for process in others if is_ours(process) or marker_of(process.pid) in markers}
    while fresh:
        found += fresh
        others = [process for process in others if process not in fresh]
        pids, sessions = {process.pid for process in fresh}, {process.session for process in fresh}
        fresh = {process for process in others if process.parent in pids or process.session in sessions}
    return found


def send(processes: Iterable[Process], *signals: signal.Signals) -> None:
    for process in processes:
        current = describe(process.pid)
        if current is None or current.born != process.born:
            continue
        with suppress(ProcessLookupError, PermissionError):
            for number in signals:
                if number == signal.SIGKILL and current.group != os.getpgrp():
                    os.killpg(current.group, number)  # reaches what has been forked since we looked
                os.kill(process.pid, number)


def exceed_memory(processes: Collection[Process], limit: int) -> bool:
    """Resident sizes are cheap to read but count shared pages many times, so they can only acquit."""
    return all(sum(size(process.pid) for process in processes) > limit for size in (_resident, _own_share))


def _resident(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


def _own_share(pid: int) -> int:
    """Return a process's share of the memory that the kernel cannot drop, as it can a mapped file."""
    with suppress(OSError):
        rows = [line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
        if shares := [int(row[1]) * 1024 for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:")]:
            return sum(shares)
    try:
        sizes = psutil.Process(pid).memory_full_info()
    except psutil.Error:
        return _resident(pid)
    return int(getattr(sizes, "pss", sizes.uss))


def _children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_bytes().split())
    return children

"""Starting processes, learning their ends, and knowing which attempt each descendant belongs to."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from airflow_jobgrid.backends.local import processes
from airflow_jobgrid.backends.local.processes import Process

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

# Podman leaves these behind on purpose, and other containers may depend on them.
_ENGINE_HELPERS = ("conmon", "podman", "catatonit", "slirp4netns", "pasta", "fuse-overlayfs", "aardvark-dns")


@dataclass(eq=False, slots=True)
class Child:
    pid: int
    tree: Tree
    code: int | None = None  # once it has ended; negative if a signal killed it


@dataclass(eq=False, slots=True)
class Tree:
    """Everything that descends from one replica of an attempt."""

    attempt: str
    marker: str
    born: float
    owns_orphans: bool
    is_ending: bool = False
    children: list[Child] = field(default_factory=list)


@dataclass(slots=True)
class _Orphan:
    suspects: set[Tree]  # the open trees that it may have come from
    is_certain: bool = False


class Forest:
    """All processes below the shepherd.

    Orphans become our children, so a short list tells whether a job left anything behind. One that has
    shed both its session and its marker is stopped with the last of the trees that it may have come from.
    """

    def __init__(self) -> None:
        self._trees: dict[str, Tree] = {}
        self._children: dict[int, Child] = {}
        self._orphans: dict[int, _Orphan] = {}
        self._child_list: int | None = None
        if processes.adopt_orphans():
            self._child_list = os.open(f"/proc/self/task/{os.getpid()}/children", os.O_RDONLY)

    def open(self, attempt: str, rank: int, *, owns_orphans: bool) -> Tree:
        tree = Tree(attempt, f"{attempt}/{rank}", processes.clock(), owns_orphans)
        self._trees[tree.marker] = tree
        return tree

    def close(self, tree: Tree) -> None:
        del self._trees[tree.marker]
        for orphan in self._orphans.values():
            orphan.suspects.discard(tree)

    def spawn(
        self, tree: Tree, program: str, argv: Sequence[str], env: Mapping[str, str], output: int, errors: int
    ) -> Child:
        pid = os.posix_spawn(
            program,
            list(argv),
            {**env, processes.MARKER: tree.marker},
            file_actions=[(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, errors, 2)],
            setsid=True,
            setsigdef=_IGNORED_BY_PYTHON,
        )
        child = self._children[pid] = Child(pid, tree)
        tree.children.append(child)
        return child

    def reap(self) -> list[str]:
        """Collect the children that have ended, and return the names of their attempts."""
        attempts = []
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if child := self._children.pop(pid, None):
                    child.code = os.waitstatus_to_exitcode(status)
                    attempts.append(child.tree.attempt)
                else:
                    self._orphans.pop(pid, None)
        return attempts

    def members(self, tree: Tree) -> list[Process]:
        if self._child_list is None:
            sessions = {child.pid for child in tree.children}
            return processes.search({tree.marker}, lambda process: _is_left_in(sessions, tree, process))
        self._notice_orphans(self._child_list)
        roots = [child.pid for child in tree.children if child.code is None]
        for pid, orphan in self._orphans.items():
            if tree in orphan.suspects and (orphan.is_certain or all(t.is_ending for t in orphan.suspects)):
                roots.append(pid)
        return processes.with_descendants(roots) if roots else []

    def _notice_orphans(self, child_list: int) -> None:
        listed = b""
        while more := os.pread(child_list, 4096, len(listed)):
            listed += more
        for pid in map(int, listed.split()):
            if pid not in self._children and pid not in self._orphans and (found := processes.describe(pid)):
                self._orphans[pid] = self._trace(found)

    def _trace(self, orphan: Process) -> _Orphan:
        older = [tree for tree in self._trees.values() if tree.born <= orphan.born + processes.TICK]
        by_session = (tree for tree in older if any(child.pid == orphan.session for child in tree.children))
        if origin := self._trees.get(processes.marker_of(orphan.pid) or "") or next(by_session, None):
            return _Orphan({origin} if origin.owns_orphans else set(), is_certain=True)
        if orphan.name.startswith(_ENGINE_HELPERS):
            return _Orphan(set())
        suspects = {tree for tree in older if tree.owns_orphans}
        return _Orphan(suspects, is_certain=len(suspects) == 1)


def _is_left_in(sessions: set[int], tree: Tree, process: Process) -> bool:
    """Whether a process is in the session of a child of ours, and not of a stranger who got its pid."""
    if process.session not in sessions:
        return False
    is_running = any(child.pid == process.session and child.code is None for child in tree.children)
    # A session keeps its leader's pid from being reused, but only while it lasts: trust the latest alone.
    is_latest = process.session == tree.children[-1].pid
    return is_running or (is_latest and processes.describe(process.session) is None)

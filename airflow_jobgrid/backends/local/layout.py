"""Where a pool keeps its files, for the client and the shepherd alike."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LONGEST_SOCKET_PATH = 100


class Layout:
    """Paths that every attempt needs are plain text, since building a `Path` costs as much as using it."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.lock = self.root / "lock"
        self.socket = self.root / "socket"
        self.journal = self.root / "journal"
        self.shepherd_log = self.root / "shepherd.log"
        self.attempts = self.root / "attempts"  # kept until they are released
        self.transient = self.root / "transient"  # of no use once the shepherd that wrote it is gone

    def create(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        self.root.chmod(0o700)
        self.attempts.mkdir(exist_ok=True)
        self.transient.mkdir(exist_ok=True)

    def scratch(self, name: str) -> str:
        return f"{self.attempts}/{name}"

    def log(self, name: str) -> str:
        return f"{self.attempts}/{name}.log"

    def result(self, name: str) -> str:
        return f"{self.attempts}/{name}.result"

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """Yield a path to the socket that is short enough to bind or connect to."""
        if len(os.fsencode(self.socket)) <= _LONGEST_SOCKET_PATH:
            yield str(self.socket)
            return
        with tempfile.TemporaryDirectory(prefix="jobgrid-", dir="/tmp") as folder:
            shortcut = Path(folder, "pool")
            shortcut.symlink_to(self.root)
            yield str(shortcut / self.socket.name)

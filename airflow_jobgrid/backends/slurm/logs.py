"""The logs of attempts as local files: in place, or as copies of what is on a login node."""

from __future__ import annotations

import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from airflow_jobgrid.backends.slurm.batches import Member
from airflow_jobgrid.backends.slurm.folder import Folder

_MOST_BYTES_PER_EXCHANGE = 8 * 2**20


class Logs:
    """Those of running attempts are copied once per `interval`, to spare the login node."""

    def __init__(self, folder: Folder, copies: Path | None, interval: float) -> None:
        self._folder, self._copies, self._interval = folder, copies, interval
        self._next_copy = 0.0
        if copies:
            shutil.rmtree(copies, ignore_errors=True)  # They are read again from their start.
            copies.mkdir(mode=0o700, parents=True)

    def fetch(self, members: Collection[Member]) -> dict[str, Path]:
        if self._copies:
            due = [member for member in members if member.is_over]
            if len(due) < len(members) and time.monotonic() >= self._next_copy:
                due, self._next_copy = list(members), time.monotonic() + self._interval
            if due:
                self._copy(due)
        return {member.name: self._file(member) for member in members if _size(self._file(member))}

    def forget(self, member: Member) -> None:
        if self._copies:
            self._file(member).unlink(missing_ok=True)

    def _file(self, member: Member) -> Path:
        if self._copies:
            return self._copies / f"{member.name}.log"
        return Path(self._folder.path, member.path, "log")

    def _copy(self, members: Collection[Member]) -> None:
        files = {f"{member.path}/log": self._file(member) for member in members}
        sizes = self._folder.sizes(files)
        while sizes:
            spans, room = {}, _MOST_BYTES_PER_EXCHANGE
            for path, size in list(sizes.items()):
                if (copied := _size(files[path])) >= size:
                    del sizes[path]
                elif room:
                    spans[path] = copied, min(size - copied, room)
                    room -= spans[path][1]
            for path, data in (self._folder.read(spans) if spans else {}).items():
                with files[path].open("ab") as file:
                    file.write(data)
                if not data:  # It was cut short or removed.
                    del sizes[path]


def _size(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_size
    return 0

"""Local copies of pods' logs. The API has no offsets, so each read starts over and skips what is known."""

from __future__ import annotations

import shutil
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from airflow_jobgrid.backends.kubernetes import names
from airflow_jobgrid.backends.kubernetes.api import Api, ApiError
from airflow_jobgrid.backends.kubernetes.pods import Pod

_FOLLOW_AGAIN_SECONDS = 10
# The API answers 200 with one of these once the container or its file has been removed.
_NO_LOG = (
    b"unable to retrieve container logs for ",
    b"failed to try resolving symlinks in path ",
    b"failed to open log file ",
    b"failed to create fsnotify watcher",
    b"rpc error: code = ",
)
_ROTATED = b"\n[jobgrid: the node rotated this log, so some of it may be missing or repeated here]\n"


class Copy:
    """A file that only grows. Of the reads that feed it, the latest to begin has the say."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._reader: object = None
        self._is_removed = False

    def absorb(self, log: Iterable[bytes]) -> None:
        me, offset, is_known = object(), 0, True
        for data in filter(None, log):
            if offset == 0 and data.startswith(_NO_LOG):
                return
            with self._lock:
                if offset == 0:
                    self._reader = me
                if self._reader is not me or self._is_removed:
                    return
                with self.path.open("a+b") as file:
                    file.seek(offset)
                    known = file.read(len(data)) if is_known else b""
                    is_known = data.startswith(known) and len(known) == len(data)
                    file.write(data[len(known) :] if data.startswith(known) else _ROTATED + data)
            offset += len(data)

    def remove(self) -> None:
        with self._lock:
            self._is_removed = True
            self.path.unlink(missing_ok=True)

    def note(self, text: str) -> None:
        with self._lock, self.path.open("ab") as file:
            self._reader = None
            file.write(f"\n[jobgrid: {text}]\n".encode())


class Logs:
    def __init__(self, api: Api, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._api = api
        self._folder = folder
        self._copies: dict[str, Copy] = {}
        self._followers: dict[str, tuple[threading.Thread, float]] = {}
        self._finished: set[str] = set()

    @property
    def followed(self) -> int:
        return len(self._followers)

    def follow(self, pod: Pod) -> None:
        """Keep one request open for a running pod's output."""
        thread, since = self._followers.get(pod.name, (None, 0.0))
        if thread is None or (not thread.is_alive() and time.monotonic() > since + _FOLLOW_AGAIN_SECONDS):
            thread = threading.Thread(target=self._follow, args=(pod, self._copy(pod)), daemon=True)
            self._followers[pod.name] = thread, time.monotonic()
            thread.start()

    def is_following(self, pod: Pod) -> bool:
        return pod.name in self._followers

    def finish(self, pod: Pod) -> None:
        """Read an ended pod's log to its end. Raise only if the API itself is away."""
        if pod.name in self._finished or not pod.started_at:
            return
        if pod.deleted_at and pod.name in self._followers:
            self._followers[pod.name][0].join(2)  # The container may be gone, and this our only copy.
        if pod.deleted_at and "terminated" not in pod.main:
            return  # Its node does not answer, and asking would only hold up the other jobs.
        try:
            self._copy(pod).absorb(self._api.stream(f"pods/{pod.name}/log", silence=10, container=names.MAIN))
        except ApiError as error:
            self._api.call("GET", "pods", limit=1)
            if not self.is_following(pod):
                self._copy(pod).note(f"the log cannot be read: {error}")
        self._finished.add(pod.name)

    def file(self, attempt: str, pods: Sequence[Pod], *, is_whole: bool) -> Path | None:
        """Return rank 0's log, followed in the end by the other replicas'."""
        paths = [(pod.rank, path) for pod in pods if (path := self._folder / f"{pod.name}.log").exists()]
        if not is_whole or all(rank == 0 for rank, _ in paths):
            return dict(paths).get(0)
        with (whole := self._folder / f"{attempt}.all").open("wb") as destination:
            for rank, path in paths:
                destination.write(f"\n[jobgrid: replica {rank}]\n".encode() if rank else b"")
                with path.open("rb") as source:
                    shutil.copyfileobj(source, destination)
        return whole

    def remove(self, attempt: str, pods: Iterable[Pod]) -> None:
        (self._folder / f"{attempt}.all").unlink(missing_ok=True)
        for pod in pods:
            self._finished.discard(pod.name)
            self._followers.pop(pod.name, None)
            self._copies.pop(pod.name, Copy(self._folder / f"{pod.name}.log")).remove()

    def _copy(self, pod: Pod) -> Copy:
        return self._copies.setdefault(pod.name, Copy(self._folder / f"{pod.name}.log"))

    def _follow(self, pod: Pod, copy: Copy) -> None:
        with suppress(ApiError, OSError):  # It is followed again, or read whole at the end.
            copy.absorb(
                self._api.stream(f"pods/{pod.name}/log", silence=None, container=names.MAIN, follow="true")
            )

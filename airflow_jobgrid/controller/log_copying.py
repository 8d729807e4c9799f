"""Copying the output of attempts from a backend, for the ledger and for object storage."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from airflow_jobgrid.controller import log_reading
from airflow_jobgrid.controller.live import LiveAttempt
from airflow_jobgrid.controller.secrets import Secrets
from airflow_jobgrid.controller.surroundings import ControllerSettings, Surroundings
from airflow_jobgrid.core.submissions import TaskKey
from airflow_jobgrid.ledger.logs import Allowance, Chunk

_MOST_BYTES_PER_TICK = 32 * 2**20


class LogCopier:
    def __init__(self, settings: ControllerSettings, surroundings: Surroundings, secrets: Secrets) -> None:
        self.allowance = Allowance.of(settings.max_log_size)
        self._log_url = settings.log_url
        self._surroundings = surroundings
        self._secrets = secrets
        self._chunks: list[Chunk] = []
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= _MOST_BYTES_PER_TICK

    def take(self) -> list[Chunk]:
        chunks, self._chunks, self._size = self._chunks, [], 0
        return chunks

    def copy_so_far(self, files: Mapping[str, Path], live: Mapping[str, LiveAttempt]) -> None:
        for name in sorted(files, key=lambda name: live[name].log_copied):
            if not self.is_full:
                self._read(live[name], files[name], is_whole=False)

    def copy_to_the_end(self, attempt: LiveAttempt, path: Path, task: TaskKey) -> None:
        self._read(attempt, path, is_whole=True)
        if self._log_url:
            folders = "/".join(
                quote(part or "_", safe="+:") for part in (task.dag_id, task.run_id, task.task_id)
            )
            url = f"{self._log_url.rstrip('/')}/{folders}/{attempt.job.id}-{attempt.job.attempts}.log"
            with path.open("rb") as file, self._surroundings.create_file(url) as destination:
                log_reading.copy_whole(file, destination, self._secrets.mask(attempt.spec))

    def _read(self, attempt: LiveAttempt, path: Path, *, is_whole: bool) -> None:
        mask = self._secrets.mask(attempt.spec)
        with path.open("rb") as file:
            for start, data in log_reading.kept_pieces(
                file, attempt.log_copied, self.allowance, mask, is_whole=is_whole
            ):
                self._chunks.append(Chunk(attempt.job.id, attempt.job.attempts, start, data))
                self._size += len(data)
                attempt.log_copied = start + len(data)

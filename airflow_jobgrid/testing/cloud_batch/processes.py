"""A script or container runnable as a local process."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from airflow_jobgrid.testing.cloud_batch.wire import Message

Output = Callable[[bytes], None]

TIMED_OUT = 50005
_LONGEST_LINE = 256_000  # about the most that a log entry holds


def command(runnable: Message, script: Path) -> list[str]:
    """The command line of a runnable. The text of a script is written to `script`."""
    if runnable.HasField("container"):
        container = runnable.container
        words = [container.entrypoint] if container.entrypoint else []
        if not (words or container.commands):
            raise ValueError("the stand-in reads no image, so a container needs an entrypoint or commands")
        return [*words, *container.commands]
    if runnable.script.HasField("text"):
        script.write_bytes(runnable.script.text.encode())
    else:
        script = Path(runnable.script.path).absolute()
    with script.open("rb") as file:
        first = os.fsdecode(file.readline(4096))
    # Executing the file itself fails with ETXTBSY if another thread forked while it was being written.
    interpreter = first[2:].strip().split(maxsplit=1) if first.startswith("#!") else []
    return [*(interpreter or ["/bin/sh"]), str(script)]


def start_timer(duration: Message, action: Callable[[], object]) -> threading.Timer:
    """A duration that is not set never runs out."""
    timer = threading.Timer(min(duration.ToNanoseconds() / 1e9, threading.TIMEOUT_MAX), action)
    if timer.interval:
        timer.daemon = True
        timer.start()
    return timer


class Process:
    def __init__(
        self, words: list[str], variables: dict[str, str], folder: Path, timeout: Message, output: Output
    ) -> None:
        self._process = subprocess.Popen(
            words,
            env=variables,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._killed_as: int | None = None
        self._timer = start_timer(timeout, lambda: self.kill(TIMED_OUT))
        self._reader = threading.Thread(target=_copy, args=(self._process.stdout, output), daemon=True)
        self._reader.start()

    def kill(self, exit_code: int) -> None:
        """Unless it has ended already, end it and have `wait` report this code."""
        if self._killed_as is None and self._process.returncode is None:
            self._killed_as = exit_code
            self._kill_group()

    def wait(self) -> int:
        code = self._process.wait()
        self._timer.cancel()
        self._kill_group()
        self._reader.join(5)  # A child that left the group may hold the pipe for ever.
        if self._killed_as is not None:
            return self._killed_as
        return code if code >= 0 else 128 - code

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _copy(pipe: IO[bytes], output: Output) -> None:
    with pipe:
        while line := pipe.readline(_LONGEST_LINE):
            output(line)

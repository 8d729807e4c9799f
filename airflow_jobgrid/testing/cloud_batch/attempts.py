"""One try of one task: its runnables, in order."""

from __future__ import annotations

import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from airflow_jobgrid.testing.cloud_batch.processes import TIMED_OUT, Output, Process, command, start_timer
from airflow_jobgrid.testing.cloud_batch.wire import Message

PREEMPTED = 50001
UNSPECIFIED_FAILURE = 50000


class Barriers:
    """Where the tasks of a group wait for each other. An arrival still counts when its task is retried."""

    def __init__(self, task_count: int) -> None:
        self._task_count = task_count
        self._changed = threading.Condition()
        self._arrived: defaultdict[int, set[int]] = defaultdict(set)
        self._ended: set[int] = set()

    def wait(self, position: int, task: int, is_stopped: Callable[[], bool]) -> bool:
        """False if the barrier will never open."""
        with self._changed:
            arrived = self._arrived[position]
            arrived.add(task)
            if len(arrived) == self._task_count:
                self._changed.notify_all()
            self._changed.wait_for(
                lambda: len(arrived) == self._task_count or not self._ended <= arrived or is_stopped()
            )
            return len(arrived) == self._task_count

    def end(self, task: int) -> None:
        with self._changed:
            self._ended.add(task)
            self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


@dataclass
class Setting:
    """What the tasks of a job share."""

    group: Message
    variables: dict[str, str]
    secrets: Mapping[str, str]
    barriers: Barriers


class Attempt:
    def __init__(self, setting: Setting, index: int, retry: int, output: Output) -> None:
        self._setting = setting
        self._index = index
        self._retry = retry
        self._output = output
        self._lock = threading.Lock()
        self._processes: list[Process] = []
        self._waiters: list[threading.Thread] = []
        self._failures: list[int] = []
        self._stopped_as: int | None = None
        self._is_over = False

    def stop(self, exit_code: int) -> bool:
        """End it with this code, skipping even what always runs. False if it is too late for that."""
        with self._lock:
            if self._is_over or self._stopped_as is not None:
                return False
            self._stopped_as = exit_code
            for process in self._processes:
                process.kill(exit_code)
        self._setting.barriers.wake()
        return True

    def run(self) -> int:
        spec = self._setting.group.task_spec
        with tempfile.TemporaryDirectory(prefix="batch-task-", ignore_cleanup_errors=True) as folder:
            Path(folder, "work").mkdir()
            timer = start_timer(spec.max_run_duration, lambda: self.stop(TIMED_OUT))
            for position, runnable in enumerate(spec.runnables):
                if self._stopped_as is None and (runnable.always_run or not self._failures):
                    self._run_one(position, runnable, Path(folder))
            timer.cancel()
            with self._lock:
                self._is_over = True
            for process in self._processes:
                process.kill(0)  # Being ended with the task is no failure of a background runnable.
            for waiter in self._waiters:
                waiter.join()
        return next(iter(self._failures), 0) if self._stopped_as is None else self._stopped_as

    def _run_one(self, position: int, runnable: Message, folder: Path) -> None:
        if runnable.HasField("barrier"):
            is_open = self._setting.barriers.wait(position, self._index, lambda: self._stopped_as is not None)
            self._record(runnable, 0 if is_open else UNSPECIFIED_FAILURE)
            return
        try:
            words = command(runnable, folder / f"script-{position}")
            variables = self._variables(runnable, folder / "work")
            with self._lock:
                if self._stopped_as is not None:
                    return
                process = Process(words, variables, folder / "work", runnable.timeout, self._output)
                self._processes.append(process)
        except (OSError, ValueError) as error:
            self._output(f"Runnable {position} could not start: {error}\n".encode())
            codes: dict[type, int] = {FileNotFoundError: 127, PermissionError: 126}
            self._record(runnable, codes.get(type(error), UNSPECIFIED_FAILURE))
            return
        if runnable.background:
            waiter = threading.Thread(target=lambda: self._record(runnable, process.wait()), daemon=True)
            waiter.start()
            self._waiters.append(waiter)
        else:
            self._record(runnable, process.wait())

    def _record(self, runnable: Message, exit_code: int) -> None:
        if exit_code and not runnable.ignore_exit_status:
            self._failures.append(exit_code)

    def _variables(self, runnable: Message, folder: Path) -> dict[str, str]:
        group = self._setting.group
        variables = {"HOME": str(folder), "TMPDIR": str(folder), **self._setting.variables}
        variables |= {"BATCH_TASK_INDEX": str(self._index), "BATCH_TASK_RETRY_ATTEMPT": str(self._retry)}
        variables.update(group.task_spec.environments)
        own = group.task_environments[self._index : self._index + 1]
        for environment in (group.task_spec.environment, *own, runnable.environment):
            variables.update(environment.variables)
            for name, secret in environment.secret_variables.items():
                if secret not in self._setting.secrets:
                    raise ValueError(f"the secret {secret} was not found")
                variables[name] = self._setting.secrets[secret]
        return variables

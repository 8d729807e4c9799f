"""The life of one attempt, from its turn to its end, wherever its processes run."""

from __future__ import annotations

import errno
import math
import os
import shutil
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

from airflow_jobgrid.backends.local import verdicts
from airflow_jobgrid.backends.local.files import ScratchFolders, SecretFiles, SharedText, Trash
from airflow_jobgrid.backends.local.journal import Journal
from airflow_jobgrid.backends.local.layout import Layout
from airflow_jobgrid.backends.local.protocol import End, Order, Plan, Status
from airflow_jobgrid.backends.local.trees import Child, Forest, Tree
from airflow_jobgrid.backends.local.verdicts import CannotRunError, Failure
from airflow_jobgrid.core.capacity import Resources
from airflow_jobgrid.core.quantities import format_size
from airflow_jobgrid.core.states import Cause, Phase

T = TypeVar("T")
Steps = Generator[float, None, T]
"""Work that waits by yielding a `time.monotonic()`. It resumes then, or sooner if anything happens to it."""

NEVER = math.inf

SHORTAGES = frozenset({errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT})
_RETRY_PAUSE = 0.5
_LEAST_EPILOG_TIME = 1.0


class Stage(StrEnum):
    COMMAND = "command"
    EPILOG = "epilog"


@dataclass(frozen=True)
class Services:
    """What all attempts of a pool share."""

    layout: Layout
    journal: Journal
    forest: Forest
    scratch_folders: ScratchFolders
    secret_files: SecretFiles
    trash: Trash
    announce: Callable[[str, Status], None]


@dataclass(frozen=True, eq=False)
class Work:
    """A plan, with what the connection that sent it knew."""

    plan: Plan
    request: Resources
    texts: Mapping[str, SharedText]
    basics: Mapping[str, str]  # the few variables that jobs take from the controller
    programs: dict[tuple[str, str], str | None]  # where each name was found, by PATH


class Attempt(ABC):
    owns_orphans: ClassVar[bool]

    def __init__(self, order: Order, work: Work, gpus: Sequence[int], services: Services) -> None:
        self.name = order.name
        self.work = work
        self.gpus = gpus
        self.grace = work.plan.stop_grace
        self._order = order
        self._plan = work.plan
        self._services = services
        self._trees: list[Tree] = []
        self._interruption: Failure | None = None
        self._started_at: float | None = None
        self._deadline = NEVER
        self._private: Path | None = None

    def interrupt(self, reason: Failure) -> None:
        """Ask it to stop. If its command turns out to have ended already, that outcome stands."""
        self._interruption = self._interruption or reason

    def live(self) -> Steps[End]:
        forest = self._services.forest
        ranks = range(self._plan.replicas)
        self._trees = [forest.open(self.name, rank, owns_orphans=self.owns_orphans) for rank in ranks]
        try:
            yield from self._patiently(self._begin)
            yield from self._prepare()
            failure = yield from self._run_command()
            if "epilog" in self.work.texts and self._started_at:
                epilog_failure = yield from self._run_epilog()
                failure = failure or epilog_failure
        except CannotRunError as error:
            failure = error.failure
        except OSError as error:
            failure = Failure(Cause.LOST, f"The pool could not follow it to its end: {error}.")
        yield from self._clean_up()
        for tree in self._trees:
            forest.close(tree)
        if self._private:
            self._services.trash.discard(self._private)
        return self._end(failure)

    @abstractmethod
    def _prepare(self) -> Steps[None]:
        """Do all that comes before the first process, and that `timeout` does not count."""

    @abstractmethod
    def _start(self, rank: int, stage: Stage) -> Child:
        """Start the process whose end is the end of one replica's stage."""

    @abstractmethod
    def _halt(self, running: Mapping[int, Child], *, gently: bool) -> Steps[None]:
        """Return once nothing runs. `gently` puts SIGTERM and the grace before SIGKILL."""

    @abstractmethod
    def _clean_up(self) -> Steps[None]:
        """Leave nothing but the log, the result and the scratch folder."""

    @abstractmethod
    def _judge(self, rank: int, stage: Stage, code: int) -> Steps[Failure | None]:
        """Say what the exit code of a process from `_start` means."""

    @abstractmethod
    def _prolog_proof(self, rank: int) -> Path:
        """Return the file that a replica creates between its prolog and its command."""

    def _check_memory(self, now: float) -> tuple[Failure | None, float]:
        """Return what is wrong, and when to ask again."""
        return None, NEVER

    def _begin(self) -> None:
        if self._plan.disk:
            folder = self._plan.workdir if self._plan.image is None else None
            free = shutil.disk_usage(folder or self._services.layout.root).free
            if free < (wanted := self._plan.disk * self._plan.replicas):
                message = f"It needs {format_size(wanted)} of disk and {format_size(free)} is free."
                raise CannotRunError(message, Cause.UNSCHEDULABLE)
        self._services.journal.begin(self.name)

    def _run_command(self) -> Steps[Failure | None]:
        running: dict[int, Child] = {}
        failure: Failure | None
        try:
            for rank in range(self._plan.replicas):
                running[rank] = yield from self._patiently(partial(self._start, rank, Stage.COMMAND))
                self._started_at = self._started_at or time.time()
        except CannotRunError as error:
            failure = error.failure
        else:
            self._deadline = time.monotonic() + (self._plan.timeout or NEVER)
            self._services.announce(self.name, Status(Phase.RUNNING, None, self._started_at))
            failure = yield from self._watch(running)
        if failure and running:
            self._bar_commands(running)
            yield from self._halt(running, gently=failure.cause != Cause.OUT_OF_MEMORY)
        return failure

    def _bar_commands(self, ranks: Iterable[int]) -> None:
        """Keep a prolog that still runs from going on to the command."""
        for rank in ranks if "prolog" in self.work.texts else ():
            with suppress(OSError):
                self._prolog_proof(rank).mkdir()

    def _watch(self, running: dict[int, Child]) -> Steps[Failure | None]:
        """Wait until all replicas have succeeded, one has failed, or they have to be stopped."""
        while running:
            for rank, child in running.items():
                if child.code is not None:
                    del running[rank]
                    if failure := (yield from self._judge(rank, Stage.COMMAND, child.code)):
                        return failure
                    break
            else:
                now = time.monotonic()
                too_large, next_check = self._check_memory(now)
                if failure := self._reason_to_stop(now) or too_large:
                    return failure
                yield min(self._deadline, next_check)
        return None

    def _run_epilog(self) -> Steps[Failure | None]:
        running = {}
        for rank in range(self._plan.replicas):
            try:
                running[rank] = self._start(rank, Stage.EPILOG)
            except (OSError, CannotRunError) as error:
                return Failure(Cause.INVALID, f"The epilog could not start: {error}")
        reason, since = None, NEVER
        while any(child.code is None for child in running.values()):
            now = time.monotonic()
            if reason is None and (reason := self._reason_to_stop(now)):
                since = now
            cutoff = since + max(self.grace, _LEAST_EPILOG_TIME)
            if now >= cutoff:
                yield from self._halt(running, gently=False)
                return reason
            yield cutoff if reason else self._deadline
        for rank, child in running.items():
            if failure := (yield from self._judge(rank, Stage.EPILOG, child.code or 0)):
                return failure
        return None

    def _reason_to_stop(self, now: float) -> Failure | None:
        if self._plan.timeout and now >= self._deadline:
            self.interrupt(verdicts.timed_out(self._plan.timeout))
        return self._interruption

    def _patiently(self, action: Callable[[], T]) -> Steps[T]:
        """Do something that must come before the job runs, waiting while the machine is short of means."""
        while True:
            self._give_up_if_interrupted()
            try:
                return action()
            except ValueError:  # whose text could quote a secret
                raise CannotRunError("An argument or a variable holds a NUL or is not text.") from None
            except OSError as error:
                if error.errno not in SHORTAGES:
                    raise CannotRunError(f"It cannot be started: {error}.") from None
                reason = f"the machine cannot start it for now: {error.strerror}"
                self._services.announce(self.name, Status(Phase.WAITING, reason))
            yield time.monotonic() + _RETRY_PAUSE

    def _give_up_if_interrupted(self) -> None:
        if self._interruption:
            raise CannotRunError(self._interruption.message, self._interruption.cause)

    def _variables(self, rank: int, result: str, input_file: str | None) -> dict[str, str]:
        variables = {
            **self._order.variables,
            **self._plan.env,
            **self._order.secret_variables,
            "JOBGRID_RESULT": result,
            "JOBGRID_RANK": str(rank),
            "JOBGRID_REPLICAS": str(self._plan.replicas),
            "JOBGRID_LEADER": "127.0.0.1",
        }
        if input_file:
            variables["JOBGRID_INPUT"] = input_file
        return variables

    def _gpus_of(self, rank: int) -> list[str]:
        return [str(gpu) for gpu in self.gpus[rank * self._plan.gpu : (rank + 1) * self._plan.gpu]]

    def _private_folder(self) -> Path:
        """Return a folder for what is of no use after the end. Most attempts never need one."""
        if self._private is None:
            folder = self._services.layout.transient / self.name
            folder.mkdir(exist_ok=True)
            self._private = folder
        return self._private

    def _spawn_into_log(
        self, rank: int, program: str, argv: Sequence[str], env: Mapping[str, str], folder: str
    ) -> Child:
        log = os.open(self._services.layout.log(self.name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            # posix_spawn cannot be given a working directory. All our other paths are absolute.
            os.chdir(folder)
            return self._services.forest.spawn(self._trees[rank], program, argv, env, log, log)
        finally:
            os.chdir("/")
            os.close(log)

    def _failure_of(self, rank: int, stage: Stage, code: int) -> Failure | None:
        whose = f" of replica {rank}" if self._plan.replicas > 1 else ""
        if stage is Stage.COMMAND and "prolog" in self.work.texts and not self._prolog_proof(rank).is_file():
            failure = verdicts.exited(f"The prolog{whose}", code)
            return failure._replace(message=f"{failure.message} The command did not run.")
        return verdicts.exited(f"The {stage}{whose}", code) if code else None

    def _end(self, failure: Failure | None) -> End:
        layout = self._services.layout
        log, result = _stat(layout.log(self.name)), _stat(layout.result(self.name))
        if result and not stat.S_ISREG(result.st_mode):
            self._services.trash.discard(layout.result(self.name))
            failure = failure or Failure(Cause.BAD_RESULT, "$JOBGRID_RESULT is not a regular file.", 0)
            result = None
        cause, message, exit_code = failure or (None, None, 0)
        result_size, has_output = result.st_size if result else 0, bool(log and log.st_size)
        return End(cause, time.time(), self._started_at, exit_code, message, result_size, has_output)


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116
    except OSError:
        return None

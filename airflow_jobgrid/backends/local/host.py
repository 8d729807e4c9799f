"""Attempts that run directly on the machine."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_jobgrid.backends import scripts
from airflow_jobgrid.backends.local import processes, verdicts
from airflow_jobgrid.backends.local.attempt import NEVER, SHORTAGES, Attempt, Stage, Steps
from airflow_jobgrid.backends.local.processes import Process
from airflow_jobgrid.backends.local.trees import Child
from airflow_jobgrid.backends.local.verdicts import CannotRunError, Failure

_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0

_ADVICE = {
    errno.E2BIG: "Its arguments and variables are too long. Pass large values with Job(input=...).",
    errno.ENOEXEC: "If it is a script, give it a #! line.",
    errno.ENOENT: "Either it is missing, or the interpreter that it names is.",
}


class HostAttempt(Attempt):
    owns_orphans = True

    _workdir = ""
    _scratch: str | None = None
    _watched_since = 0.0
    _next_memory_check = 0.0
    _was_too_large = False

    def _prepare(self) -> Steps[None]:
        yield from self._patiently(self._make_files)

    def _make_files(self) -> None:
        if not self._plan.workdir:
            self._workdir = self._scratch = self._scratch or self._services.scratch_folders.take()
        elif Path(self._plan.workdir).is_absolute() and Path(self._plan.workdir).is_dir():
            self._workdir = self._plan.workdir
        else:
            raise CannotRunError(f"Its workdir {self._plan.workdir} is not the full path of a folder here.")
        for source, _, _ in self._plan.mounts:
            if not Path(source).exists():
                raise CannotRunError(f"Its mount {source} does not exist on this machine.")
        for given, value in self._order.secret_files.items():
            path = Path(self._workdir, given)
            identity = self._services.secret_files.place(self.name, path, value)
            self._services.journal.note("secret_file", self.name, str(path), identity)
            self._services.journal.flush()

    def _start(self, rank: int, stage: Stage) -> Child:
        texts = self.work.texts
        result = (
            self._private_folder() / f"result-{rank}" if rank else self._services.layout.result(self.name)
        )
        env = {
            **self.work.basics,
            **self._variables(rank, str(result), texts["input"].path() if "input" in texts else None),
        }
        if self.gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus_of(rank))
        argv = self._command(rank) if stage is Stage.COMMAND else self._script("epilog")
        child = self._spawn(rank, argv, env)
        self._trees[rank].is_ending = False
        self._services.journal.note("process", self.name, rank, child.pid, processes.clock())
        return child

    def _command(self, rank: int) -> Sequence[str]:
        argv = [*(self._script("script") if "script" in self.work.texts else self._plan.command)]
        argv += self._plan.args
        if prolog := self.work.texts.get("prolog"):
            proof = str(self._prolog_proof(rank))
            return scripts.after_prolog(self._shell(), prolog.content, prolog.path(), proof, argv)
        return argv

    def _script(self, role: str) -> list[str]:
        script = self.work.texts[role]
        return scripts.run_script(self._shell(), script.content, script.path())

    def _shell(self) -> Sequence[str]:
        bash = self._find("bash", self.work.basics["PATH"])
        return (bash, *scripts.STRICT_BASH[1:]) if bash else scripts.STRICTEST_SHELL

    def _prolog_proof(self, rank: int) -> Path:
        return self._private_folder() / f"prolog-passed-{rank}"

    def _find(self, program: str, search_path: str) -> str | None:
        if "/" in program:
            return program
        if found := self.work.programs.get((program, search_path)):
            return found
        folders = search_path.split(os.pathsep)
        found = shutil.which(
            program, path=os.pathsep.join(str(Path(self._workdir, each)) for each in folders)
        )
        if all(folder.startswith("/") for folder in folders):  # else it depends on the working directory
            self.work.programs[program, search_path] = found
        return found

    def _spawn(self, rank: int, argv: Sequence[str], env: Mapping[str, str]) -> Child:
        program = self._find(argv[0], env["PATH"])
        if program is None:
            raise CannotRunError(f"There is no program {argv[0]!r} on the job's PATH.")
        try:
            return self._spawn_into_log(rank, program, argv, env, self._workdir)
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
            advice = _ADVICE.get(error.errno or 0, "")
            raise CannotRunError(f"{argv[0]!r} cannot be run: {error.strerror}. {advice}".strip()) from None

    def _judge(self, rank: int, stage: Stage, code: int) -> Steps[Failure | None]:
        yield from ()
        return self._failure_of(rank, stage, code)

    def _check_memory(self, now: float) -> tuple[Failure | None, float]:
        limit = self._plan.memory
        if limit is None:
            return None, NEVER
        if not self._watched_since:
            self._watched_since, self._next_memory_check = now, now + _SHORTEST_PAUSE
        if now >= self._next_memory_check:
            forest = self._services.forest
            is_too_large = any(processes.exceed_memory(forest.members(tree), limit) for tree in self._trees)
            # Look twice: between vfork and exec, a child seems to hold all of its parent's memory again.
            if is_too_large and self._was_too_large:
                return verdicts.out_of_memory(limit), NEVER
            self._was_too_large = is_too_large
            self._next_memory_check = _next_look(now if is_too_large else self._watched_since)
        return None, self._next_memory_check

    def _halt(self, running: Mapping[int, Child], *, gently: bool) -> Steps[None]:
        for tree in self._trees:
            tree.is_ending = True
        since = time.monotonic()
        if gently:
            processes.send(self._members(), signal.SIGTERM, signal.SIGCONT)
            while time.monotonic() < since + self.grace and self._members():
                yield min(since + self.grace, _next_look(since))
            since = time.monotonic()
        while members := self._members():
            processes.send(members, signal.SIGKILL)
            yield _next_look(since)

    def _members(self) -> list[Process]:
        return [process for tree in self._trees for process in self._services.forest.members(tree)]

    def _clean_up(self) -> Steps[None]:
        yield from self._halt({}, gently=False)
        if self._order.secret_files:
            self._services.secret_files.withdraw(self.name)
        if self._scratch:
            self._services.scratch_folders.give_back(self._scratch, self._services.layout.scratch(self.name))


def _next_look(since: float) -> float:
    """Look often at what has just begun, and seldom at what has lasted."""
    now = time.monotonic()
    return now + min(max((now - since) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)

"""Attempts that run in containers, through the command line of Podman or Docker."""

from __future__ import annotations

import json
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, ClassVar, NamedTuple

from airflow_jobgrid.backends import scripts
from airflow_jobgrid.backends.local import verdicts
from airflow_jobgrid.backends.local.attempt import NEVER, Attempt, Stage, Steps
from airflow_jobgrid.backends.local.files import write_new
from airflow_jobgrid.backends.local.protocol import Status
from airflow_jobgrid.backends.local.trees import Child
from airflow_jobgrid.backends.local.verdicts import CannotRunError, Failure
from airflow_jobgrid.core.states import Cause, Phase

ENGINES = ("podman", "docker")
_PROBE_TIMEOUT = 20.0
_PROBE_AGAIN_AFTER = 30.0
_CALL_TIMEOUT = 120.0
_LONGEST_ENV_FILE_VALUE = 10_000

_SHARED = PurePosixPath("/jobgrid/run")  # the replica's own folder, which it may write to
_TEXTS = PurePosixPath("/jobgrid")
_RESULT, _PROLOG_PROOF, _EPILOG_FLAG = "result", "prolog-passed", "epilog-is-due"

# An image that cannot be pulled for one of these reasons will not be there on another try.
_NO_SUCH_IMAGE = (
    "manifest unknown",
    "not found",
    "denied",
    "unauthorized",
    "invalid reference",
    "short-name",
)


class _Reply(NamedTuple):
    ok: bool
    output: str
    complaint: str


class _Probe(NamedTuple):
    engine: str | None
    complaints: str
    holds_until: float


class ContainerAttempt(Attempt):
    """One container a replica. Its epilog is a second start of the same container, so it sees its files."""

    owns_orphans = False

    _probes: ClassVar[dict[str, _Probe]] = {}  # by PATH
    _engine = ""
    _containers: Sequence[str] = ()

    def _prepare(self) -> Steps[None]:
        self._services.announce(self.name, Status(Phase.STARTING, "preparing its container"))
        self._engine = yield from self._find_engine()
        image = yield from self._find_image()
        for rank in range(self._plan.replicas):
            arguments, passed_on = yield from self._patiently(partial(self._describe, rank, image))
            container = f"jobgrid-{self.name}-{rank}"
            self._containers = [*self._containers, container]
            self._services.journal.note("container", self.name, self._engine, container)
            yield from self._patiently(self._services.journal.flush)
            reply = yield from self._call(
                [self._engine, "create", "--name", container, *arguments], passed_on
            )
            if not reply.ok:
                raise CannotRunError(f"Its container could not be created: {reply.complaint}")

    def _find_engine(self) -> Steps[str]:
        search_path = self.work.basics["PATH"]
        probe = self._probes.get(search_path)
        if probe is None or probe.holds_until < time.monotonic():
            probe = self._probes[search_path] = yield from self._probe(search_path)
        if probe.engine is None:
            raise CannotRunError(
                f"Job(image=...) needs Podman or Docker, and neither works here ({probe.complaints}). "
                "LocalPool(containers=False) ignores the image and runs the command on the host."
            )
        return probe.engine

    def _probe(self, search_path: str) -> Steps[_Probe]:
        complaints = []
        for name in ENGINES:
            if (engine := shutil.which(name, path=search_path)) is None:
                complaints.append(f"{name} is not installed")
                continue
            reply = yield from self._call([engine, "info"], timeout=_PROBE_TIMEOUT, interruptible=True)
            if reply.ok:
                return _Probe(engine, "", NEVER)
            complaints.append(f"{name}: {reply.complaint}")
        return _Probe(None, "; ".join(complaints), time.monotonic() + _PROBE_AGAIN_AFTER)

    def _find_image(self) -> Steps[Mapping[str, Any]]:
        """Return the image's settings, pulling it if need be."""
        image = str(self._plan.image)
        inspect = [self._engine, "image", "inspect", "--format", "{{json .Config}}", "--", image]
        reply = yield from self._call(inspect, interruptible=True)
        if not reply.ok:
            self._services.announce(self.name, Status(Phase.STARTING, f"pulling the image {image}"))
            pull = [self._engine, "pull", "--quiet", "--", image]
            reply = yield from self._call(pull, timeout=NEVER, interruptible=True)
            if reply.ok:
                reply = yield from self._call(inspect, interruptible=True)
        if not reply.ok:
            is_final = any(sign in reply.complaint.lower() for sign in _NO_SUCH_IMAGE)
            message = f"The image {image} is not on this machine and could not be pulled: {reply.complaint}"
            raise CannotRunError(message, Cause.INVALID if is_final else Cause.STUCK_STARTING)
        return _json_object(reply.output)

    def _describe(self, rank: int, image: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
        """Return the arguments of `create`, and the variables that it must find in its own environment."""
        plan = self._plan
        workdir = PurePosixPath(image.get("WorkingDir") or "/", plan.workdir or "")
        options = ["--workdir", str(workdir), *self._resources(rank)]
        for source, path, read_only in self._mounts(rank, workdir):
            options += ["--volume", f"{source}:{path}:{'ro' if read_only else 'rw'}"]
        options += [f"--label={name}={value}" for name, value in plan.labels.items()]

        input_file = str(_TEXTS / "input") if "input" in self.work.texts else None
        variables = self._variables(rank, str(_SHARED / _RESULT), input_file)
        # Values stay off the command line. Those that a file of lines cannot hold go by the environment.
        passed_on = {
            name: value
            for name, value in variables.items()
            if "\n" in value or "\r" in value or len(value) > _LONGEST_ENV_FILE_VALUE
        }
        lines = [name if name in passed_on else f"{name}={value}" for name, value in variables.items()]
        options += ["--env-file", self._write(f"variables-{rank}", "\n".join(lines) + "\n", 0o600)]

        program, *arguments = self._command(image)
        options += [*plan.container_options, "--entrypoint", program]
        return [*options, "--", str(plan.image), *arguments], passed_on

    def _resources(self, rank: int) -> list[str]:
        options = []
        if self._plan.memory:
            options += [f"--memory={self._plan.memory}", f"--memory-swap={self._plan.memory}"]
        if self._plan.cpu:
            options.append(f"--cpus={self._plan.cpu / 1000}")
        if self._plan.replicas > 1:
            options.append("--network=host")  # where JOBGRID_LEADER leads to rank 0
        if (gpus := self._gpus_of(rank)) and Path(self._engine).name == "docker":
            return [*options, f'--gpus="device={",".join(gpus)}"']
        return options + [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]

    def _mounts(self, rank: int, workdir: PurePosixPath) -> list[tuple[str, str, bool]]:
        for source, _, _ in self._plan.mounts:
            if not Path(source).exists():
                raise CannotRunError(f"Its mount {source} does not exist on this machine.")
        # The image's user may be anyone. On the host, the pool's private folder keeps others out.
        shared = self._shared(rank)
        shared.mkdir(exist_ok=True)
        shared.chmod(0o777)
        mounts = [*self._plan.mounts, (str(shared), str(_SHARED), False)]
        mounts += [(text.path(), str(_TEXTS / role), True) for role, text in self.work.texts.items()]
        for number, (path, value) in enumerate(self._order.secret_files.items()):
            mounts.append((self._write(f"secret-{rank}-{number}", value, 0o444), str(workdir / path), True))
        return mounts

    def _command(self, image: Mapping[str, Any]) -> list[str]:
        plan, texts = self._plan, self.work.texts
        if program := (self._script("script") if "script" in texts else plan.command):
            argv = [*program, *plan.args]
        else:
            argv = [*(image.get("Entrypoint") or ()), *(plan.args or image.get("Cmd") or ())]
        if not argv:
            raise CannotRunError(f"The image {plan.image} has no command. Give the job one.")
        if "prolog" in texts:
            path, proof = str(_TEXTS / "prolog"), str(_SHARED / _PROLOG_PROOF)
            argv = scripts.after_prolog(scripts.STRICTEST_SHELL, texts["prolog"].content, path, proof, argv)
        if "epilog" in texts:
            argv = scripts.either(str(_SHARED / _EPILOG_FLAG), self._script("epilog"), argv)
        return argv

    def _script(self, role: str) -> list[str]:
        return scripts.run_script(scripts.STRICTEST_SHELL, self.work.texts[role].content, str(_TEXTS / role))

    def _start(self, rank: int, stage: Stage) -> Child:
        if stage is Stage.EPILOG:
            (self._shared(rank) / _EPILOG_FLAG).mkdir()
        argv = [self._engine, "start", "--attach", self._containers[rank]]
        self._oom_flag(rank).parent.mkdir(exist_ok=True)
        folder = str(self._oom_flag(rank).parent)
        return self._spawn_into_log(rank, self._engine, argv, self._engine_environment(), folder)

    def _judge(self, rank: int, stage: Stage, code: int) -> Steps[Failure | None]:
        inspect = [self._engine, "inspect", "--format", "{{json .State}}", self._containers[rank]]
        reply = yield from self._call(inspect)
        state = _json_object(reply.output)
        if "ExitCode" not in state or state.get("Running"):
            return Failure(Cause.LOST, f"The engine lost track of its container. {reply.complaint}".strip())
        if str(state.get("StartedAt")).startswith("0001"):
            return Failure(Cause.INVALID, f"Its container could not start: {self._start_error(state)}")
        if self._plan.memory and (state.get("OOMKilled") or self._oom_flag(rank).exists()):
            return verdicts.out_of_memory(self._plan.memory)
        return self._failure_of(rank, stage, state["ExitCode"] or code)

    def _start_error(self, state: Mapping[str, Any]) -> str:
        with Path(self._services.layout.log(self.name)).open("rb") as log:
            return str(state.get("Error") or _last_line(log))

    def _halt(self, running: Mapping[int, Child], *, gently: bool) -> Steps[None]:
        since = time.monotonic()
        unwarned = set(running) if gently else set()
        # The engine refuses to signal a container that is still starting, so each signal may need repeating.
        while ranks := [rank for rank, child in running.items() if child.code is None]:
            is_overdue = not gently or time.monotonic() >= since + self.grace
            for rank in ranks if is_overdue else unwarned.intersection(ranks):
                name = "KILL" if is_overdue else "TERM"
                reply = yield from self._call(
                    [self._engine, "kill", "--signal", name, self._containers[rank]]
                )
                if reply.ok:
                    unwarned.discard(rank)
            if time.monotonic() > since + self.grace + _CALL_TIMEOUT:
                for rank in ranks:
                    _kill(running[rank])
            if any(child.code is None for child in running.values()):
                yield time.monotonic() + 0.2

    def _clean_up(self) -> Steps[None]:
        if not self._containers:
            return
        with suppress(OSError):
            yield from self._call(removal(self._engine, self._containers))
        result = self._shared(0) / _RESULT
        with suppress(OSError):
            if not result.is_symlink():  # a link would be followed on the host
                result.rename(self._services.layout.result(self.name))

    def _call(
        self,
        argv: Sequence[str],
        extra_variables: Mapping[str, str] | None = None,
        *,
        timeout: float = _CALL_TIMEOUT,
        interruptible: bool = False,
    ) -> Steps[_Reply]:
        env = {**self._engine_environment(), **(extra_variables or {})}
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            forest, tree = self._services.forest, self._trees[0]
            spawn = partial(forest.spawn, tree, argv[0], argv, env, output.fileno(), errors.fileno())
            child = spawn() if self._started_at or self._interruption else (yield from self._patiently(spawn))
            deadline = time.monotonic() + timeout
            while child.code is None:
                if time.monotonic() >= deadline or (interruptible and self._interruption):
                    _kill(child)
                    deadline = NEVER
                yield deadline
            if interruptible:
                self._give_up_if_interrupted()
            output.seek(0)
            complaint = "it did not answer" if child.code == -signal.SIGKILL else _last_line(errors)
            return _Reply(child.code == 0, output.read().decode(errors="replace"), complaint)

    def _engine_environment(self) -> dict[str, str]:
        return {**os.environ, **self.work.basics}

    def _shared(self, rank: int) -> Path:
        return self._private_folder() / f"replica-{rank}"

    def _prolog_proof(self, rank: int) -> Path:
        return self._shared(rank) / _PROLOG_PROOF

    def _oom_flag(self, rank: int) -> Path:
        """Some releases of Podman tell of an OOM kill only by a file in their working directory."""
        return self._private_folder() / f"engine-{rank}" / "oom"

    def _write(self, name: str, content: str, mode: int) -> str:
        path = self._private_folder() / name
        path.unlink(missing_ok=True)
        write_new(path, content, mode)
        return str(path)


def removal(engine: str, containers: Sequence[str]) -> list[str]:
    # Unlike Docker, Podman would first give a running container time to stop.
    at_once = ["--time=0"] if Path(engine).name == "podman" else []
    return [engine, "rm", "--force", "--volumes", *at_once, *containers]


def _kill(child: Child) -> None:
    if child.code is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


def _json_object(text: str) -> Mapping[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        return {}


def _last_line(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - 1000))
    return file.read().decode(errors="replace").strip().rpartition("\n")[2]

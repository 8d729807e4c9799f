"""Tickets: the shell text that tells the wrapper what one replica of one attempt runs. All data is quoted."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence

from airflow_jobgrid.backends import scripts
from airflow_jobgrid.backends.base import Launch
from airflow_jobgrid.backends.slurm import containers
from airflow_jobgrid.backends.slurm.config import Slurm

_USES_MODULES = re.compile(r"\b(module|ml)\s")
# `module` is a function that login shells define, and neither SSH commands nor services are login shells.
_LOAD_MODULES = "type module >/dev/null 2>&1 || source /etc/profile >/dev/null 2>&1"


def files_of(launches: Sequence[Launch], folder: str) -> dict[str, str | None]:
    """Return the files of a batch of kin that will be in `folder`, by path. None is a folder."""
    first = launches[0]
    files: dict[str, str | None] = {**first.spec.texts, "secrets/variables": _secret_exports(first)}
    slots = [(launch, rank) for launch in launches for rank in range(launch.spec.replicas)]
    for slot, (launch, rank) in enumerate(slots):
        workdir = f"{slot}/work"
        files[workdir] = None
        files[f"{slot}/ticket"] = Ticket(launch, folder, slot, rank).text()
        for number, secret in enumerate(launch.spec.secrets):
            if secret.path:
                is_own = launch.spec.is_in_own_folder(secret.path)
                path = f"{workdir}/{secret.path}" if is_own else f"secrets/{number}"
                files[posixpath.normpath(path)] = launch.secrets[secret]
    return files


class Ticket:
    def __init__(self, launch: Launch, folder: str, slot: int = 0, rank: int = 0) -> None:
        self._launch, self._spec = launch, launch.spec
        self._folder, self._slot, self._rank = folder, slot, rank
        self._engine = _engine_of(launch)
        self._seen_as = containers.FOLDER if self._engine else folder
        self._shell = scripts.STRICTEST_SHELL if self._engine else scripts.STRICT_BASH
        self._workdir = self._spec.workdir or f"{self._seen_as}/{slot}/work"

    def text(self) -> str:
        spec = self._spec
        settings = {
            "replicas": spec.replicas,
            "timeout": round((spec.timeout or 0) * 1e6),
            "grace": f"{spec.stop_grace:.3f}",
            "epilog_grace": round(max(spec.stop_grace, 1) * 1e6),
            "has_prolog": "yes" if spec.prolog else "",
            "has_epilog": "yes" if spec.epilog else "",
        }
        functions = {
            "enter": self._entry(),
            "find_obstacle": self._checks(),
            "run_command": [self._exec(self._command())],
            "run_epilog": [self._exec(self._script("epilog"))] if spec.epilog else [":"],
        }
        lines = [" ".join(f"{name}={value}" for name, value in settings.items())]
        for name, body in functions.items():
            lines += [f"{name}() {{", *(f"    {line}" for line in body), "}"]
        return "\n".join(lines) + "\n"

    def _variables(self) -> dict[str, str]:
        spec = self._spec
        own = {
            "JOBGRID_RANK": str(self._rank),
            "JOBGRID_REPLICAS": str(spec.replicas),
            "JOBGRID_RESULT": f"{self._seen_as}/{self._slot}/result",
        }
        if spec.input is not None:
            own["JOBGRID_INPUT"] = f"{self._seen_as}/input"
        return {**self._launch.variables, **spec.env, **own}

    def _entry(self) -> list[str]:
        spec = self._spec
        texts = (spec.prolog, spec.script, spec.epilog)
        uses_modules = not self._engine and any(_USES_MODULES.search(text or "") for text in texts)
        return [
            *([_LOAD_MODULES] if uses_modules else []),
            f"cd -- {shlex.quote(self._folder if self._engine else self._workdir)} || return",
            *_exports(self._variables(), self._engine),
            f"source {shlex.quote(f'{self._folder}/secrets/variables')}",
        ]

    def _checks(self) -> list[str]:
        spec = self._spec
        checks = {"enter": f"Its workdir {spec.workdir!r} does not exist on the node. Create it first."}
        if self._engine:
            program = containers.PROGRAMS[self._engine]
            advice = "Load it with Slurm(setup=...), or run on the host with Slurm(containers=False)."
            checks[f"type -P {program}"] = f"{program} is not on the node's PATH. {advice}"
        elif spec.command and not spec.prolog:
            message = f"The program {spec.command[0]!r} was not found on the node. Check its name and PATH."
            checks[f"type -P -- {shlex.quote(spec.command[0])}"] = message
        return [
            f"{check} >/dev/null || {{ echo {shlex.quote(why)}; exit; }}" for check, why in checks.items()
        ]

    def _command(self) -> list[str]:
        spec = self._spec
        argv = [*(self._script("script") if spec.script is not None else spec.command), *spec.args]
        if not spec.prolog:
            return argv
        proof = f"{self._seen_as}/{self._slot}/passed"
        return scripts.after_prolog(self._shell, spec.prolog, f"{self._seen_as}/prolog", proof, argv)

    def _script(self, role: str) -> list[str]:
        return scripts.run_script(self._shell, self._spec.texts[role], f"{self._seen_as}/{role}")

    def _exec(self, argv: Sequence[str]) -> str:
        if not self._engine:
            return f"exec -- {shlex.join(argv)}"
        names = [*self._variables(), *(secret.env for secret in self._spec.secrets if secret.env)]
        return f"exec {containers.command_line(self._engine, self._spec, argv, self._workdir, names)}"


def _engine_of(launch: Launch) -> str | None:
    return Slurm.coerce(launch.config).engine_for(launch.spec)


def _secret_exports(launch: Launch) -> str:
    values = {secret.env: value for secret, value in launch.secrets.items() if secret.env}
    return "\n".join([*_exports(values, _engine_of(launch)), ""])


def _exports(variables: Mapping[str, str], engine: str | None) -> list[str]:
    prefix = containers.VARIABLE_PREFIXES.get(engine or "", "")
    return [f"export {prefix}{name}={shlex.quote(value)}" for name, value in variables.items()]

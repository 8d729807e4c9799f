"""The shell text that each task of a Batch job runs.

Batch gives at most 200 tasks an environment of their own and returns no value from any. So the text holds a
table of what differs between tasks, as quoted data, and ends by printing a marker with the result.
"""

from __future__ import annotations

import base64
import binascii
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from airflow_jobgrid.backends import scripts
from airflow_jobgrid.backends.base import Launch
from airflow_jobgrid.core.spec import JobSpec, SecretRef

# Encoded, it stays under the 16 KiB at which container runtimes split a line.
MOST_RESULT_BYTES = 8 * 2**10

_SKELETON = """\
jobgrid_tool() ( PATH=/usr/bin:/bin:$PATH; "$@" )
jobgrid_folder=$(jobgrid_tool mktemp -d) || exit 125
export JOBGRID_RESULT="$jobgrid_folder/result"
jobgrid_end() {{
  PATH=/usr/bin:/bin:$PATH
  jobgrid_result=$(head -c {most} "$JOBGRID_RESULT" 2>/dev/null | base64 | tr -d '\\n')
  echo "{marker} $2 $jobgrid_result."
  cd /; rm -rf "$jobgrid_folder"; exit "$1"
}}
jobgrid_kills() {{ jobgrid_tool grep -s '^oom_kill ' /sys/fs/cgroup/memory.events; }}
case {selector} in
{table}
esac
{setup}
jobgrid_stage=command jobgrid_stopped= jobgrid_kills_before=$(jobgrid_kills)
trap 'jobgrid_stopped=1; kill "$jobgrid_job" 2>/dev/null' TERM
{run} 2>&1 & jobgrid_job=$!
wait "$jobgrid_job"; jobgrid_status=$?
[ -z "$jobgrid_stopped" ] || {{ wait "$jobgrid_job"; jobgrid_status=143 jobgrid_stage=stopped; }}
[ "$jobgrid_status" != 137 ] || [ "$(jobgrid_kills)" = "$jobgrid_kills_before" ] || jobgrid_stage=memory
{after}
jobgrid_end "$jobgrid_status" "$jobgrid_stage"
"""
_AFTER_PROLOG = """\
if [ ! -e "$jobgrid_folder/passed" ] && [ -z "$jobgrid_stopped" ]; then
  jobgrid_stage=prolog; [ "$jobgrid_status" != 0 ] || jobgrid_status=1
fi"""
_WRITE_SECRET = """\
jobgrid_tool mkdir -p "$(jobgrid_tool dirname -- {path})" && (umask 077; printf %s "${name}" > {path}.$$) &&
  jobgrid_tool mv -f {path}.$$ {path} || jobgrid_end 125 secret
unset {name}"""
_AFTER_EPILOG = """\
if [ "$jobgrid_status" = 0 ] && [ "$jobgrid_code" != 0 ]; then
  jobgrid_status=$jobgrid_code jobgrid_stage=epilog
fi"""
_REQUIRE_PROGRAM = """\
command -v -- "$1" >/dev/null || { printf %s "$1" > "$JOBGRID_RESULT"; jobgrid_end 127 program; }"""


class End(NamedTuple):
    stage: str  # command, prolog, epilog, stopped, memory, or what was missing: program, workdir, secret
    result: bytes


def marker(job_id: str) -> str:
    return f"jobgrid-end-of-{job_id}"


def read_end(text: str) -> End | None:
    """Read what follows the marker, unless it was cut short."""
    stage, _, encoded = text.strip().partition(" ")
    try:
        return End(stage, base64.b64decode(encoded[:-1], validate=True)) if encoded.endswith(".") else None
    except binascii.Error:
        return None


def secret_variable(spec: JobSpec, secret: SecretRef) -> str:
    return secret.env or f"JOBGRID_SECRET_{spec.secrets.index(secret)}"


def variables(launch: Launch) -> dict[str, str]:
    return {**launch.variables, **launch.spec.env}


def shared_variables(launches: Sequence[Launch]) -> dict[str, str]:
    first, *others = map(variables, launches)
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def row(launch: Launch, shared: Mapping[str, str]) -> str:
    """Return the commands that give one task its own variables and arguments."""
    own = {name: value for name, value in variables(launch).items() if shared.get(name) != value}
    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in own.items())
    words = shlex.join([*launch.spec.command, *launch.spec.args])
    # A prolog shares a shell with the command, and could change its arguments. It will not touch this.
    return exports + (
        f"export jobgrid_words={shlex.quote(words)}" if launch.spec.prolog else f"set -- {words}"
    )


def text(job_id: str, launches: Sequence[Launch], shared: Mapping[str, str]) -> str:
    spec = launches[0].spec
    interpreter = _script(spec, "script") if spec.script else ""
    run, after = f'(exec {interpreter} "$@")', []
    if spec.prolog:
        run, after = _prolog_then(spec.prolog, interpreter), [_AFTER_PROLOG]
    if spec.epilog:
        after.append(f"{_script(spec, 'epilog')} 2>&1; jobgrid_code=$?")
        after.append(_AFTER_EPILOG)
    return _SKELETON.format(
        marker=marker(job_id),
        most=MOST_RESULT_BYTES + 1,
        selector='"$BATCH_TASK_INDEX"' if len(launches) > 1 else "0",
        table="\n".join(f"{index}) {row(launch, shared)};;" for index, launch in enumerate(launches)),
        setup="\n".join(_setup(spec)),
        run=run,
        after="\n".join(after),
    )


def _prolog_then(prolog: str, interpreter: str) -> str:
    command = ["/bin/sh", "-c", f'eval "set -- $jobgrid_words"; unset jobgrid_words; exec {interpreter} "$@"']
    *shell, program, name = scripts.after_prolog(
        scripts.STRICTEST_SHELL, prolog, "@prolog", "@passed", command
    )
    for file in ("prolog", "passed"):  # Only the shell knows their folder.
        program = program.replace(f"@{file}", f'"$jobgrid_folder/{file}"')
    return f'jobgrid_folder="$jobgrid_folder" {shlex.join([*shell, program, name])}'


def _setup(spec: JobSpec) -> list[str]:
    lines = [
        f'printf %s {shlex.quote(content)} > "$jobgrid_folder/{role}"' for role, content in spec.texts.items()
    ]
    if spec.input is not None:
        lines.append('export JOBGRID_INPUT="$jobgrid_folder/input"')
    if spec.replicas > 1:
        lines.append('export JOBGRID_RANK="$BATCH_TASK_INDEX"')
        lines.append('export JOBGRID_LEADER="$(jobgrid_tool head -n 1 "$BATCH_HOSTS_FILE")"')
    if spec.workdir:
        lines.append(f"cd -- {shlex.quote(spec.workdir)} || jobgrid_end 125 workdir")
    elif not spec.image:
        lines.append('jobgrid_tool mkdir "$jobgrid_folder/work"; cd "$jobgrid_folder/work"')
    for secret in spec.secrets:
        if secret.path:
            name, path = secret_variable(spec, secret), shlex.quote(secret.path)
            lines.append(_WRITE_SECRET.format(name=name, path=path))
    if spec.command and not spec.prolog:
        lines.append(_REQUIRE_PROGRAM)
    return lines


def _script(spec: JobSpec, role: str) -> str:
    *interpreter, _ = scripts.run_script(scripts.STRICTEST_SHELL, spec.texts[role], role)
    return f'{shlex.join(interpreter)} "$jobgrid_folder/{role}"'

"""The command line of a job's container. A bare `command` runs as it is, and needs no shell."""

from __future__ import annotations

import math
import shlex

from airflow_jobgrid.backends import scripts
from airflow_jobgrid.core.spec import JobSpec

TEXTS = "/jobgrid"
RESULT = "/dev/termination-log"

# A failed job has no result, so that file is free to say which stage failed.
STAGE_MARK = "jobgrid-stage:"

# The first process of a container ignores SIGTERM unless it has a handler. This one passes it on to its
# own process group, gives all processes their grace, and then still runs the epilog.
_SUPERVISOR = """\
stop() {{
  trap : TERM; kill -TERM 0; left={grace}
  while [ "$left" -gt 0 ] && kill -0 -1 2>/dev/null; do sleep 1; left=$((left - 1)); done
  kill -KILL "$job" 2>/dev/null; stopped=1
}}
{before}
trap stop TERM
"$@" & job=$!
wait "$job" 2>/dev/null; status=$?
[ -z "$stopped" ] || status=143
{after}
exit "$status"
"""
_EPILOG = """\
{epilog}; code=$?
if [ "$status" = 0 ] && [ "$code" != 0 ]; then status=$code; printf %s {mark}epilog > {result}; fi"""


def command_line(spec: JobSpec) -> dict[str, list[str]]:
    """Return the container's `command` and `args`."""
    if not (spec.script or spec.prolog or spec.epilog):
        return {"command": list(spec.command), "args": list(spec.args)}
    argv = [*(_script(spec, "script") if spec.script else spec.command), *spec.args]
    before = after = ""
    if spec.prolog:
        before = f"printf %s {STAGE_MARK}prolog > {RESULT}"  # A prolog that passes empties the file.
        argv = scripts.after_prolog(scripts.STRICTEST_SHELL, spec.prolog, f"{TEXTS}/prolog", RESULT, argv)
    if spec.epilog:
        after = _EPILOG.format(epilog=shlex.join(_script(spec, "epilog")), mark=STAGE_MARK, result=RESULT)
    supervisor = _SUPERVISOR.format(grace=math.ceil(spec.stop_grace), before=before, after=after)
    return {"command": ["/bin/sh", "-c", supervisor, "jobgrid"], "args": argv}


def grace_period(spec: JobSpec) -> int:
    """Return the pod's time to stop, which includes the epilog's own grace."""
    grace = math.ceil(spec.stop_grace)
    return max(1, grace) + (max(2, grace) if spec.epilog else 0)


def _script(spec: JobSpec, role: str) -> list[str]:
    return scripts.run_script(scripts.STRICTEST_SHELL, spec.texts[role], f"{TEXTS}/{role}")

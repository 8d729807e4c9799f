"""The command lines that run scripts. An interpreter reads each file, so none has to be executable."""

from __future__ import annotations

import shlex
import signal
from collections.abc import Sequence

STRICT_BASH = ("bash", "-e", "-o", "pipefail")

STRICTEST_SHELL = (
    "/bin/sh",
    "-c",
    'command -v bash >/dev/null 2>&1 && exec bash -e -o pipefail "$@"\n'
    '(set -o pipefail) 2>/dev/null && exec /bin/sh -e -o pipefail "$@"\n'
    'exec /bin/sh -e "$@"',
    "sh",
)
"""For where we cannot look for bash beforehand."""

_FATAL_SIGNALS = ("HUP", "INT", "ABRT", "USR1", "USR2", "PIPE", "ALRM", "TERM", "XCPU", "XFSZ", "SEGV", "BUS")


def run_script(shell: Sequence[str], script: str, path: str) -> list[str]:
    if not script.startswith("#!"):
        return [*shell, path]
    # As the kernel reads the line: a program, and at most one argument.
    return [*(script[2:].partition("\n")[0].strip().split(maxsplit=1) or shell), path]


def after_prolog(shell: Sequence[str], prolog: str, path: str, proof: str, argv: Sequence[str]) -> list[str]:
    """Run a prolog, create the file `proof`, and become `argv`, which inherits what the prolog exported.

    A folder at `proof` forbids going on, for a prolog that answers a stop with `exit 0`.
    """
    step = run_script(shell, prolog, path) if prolog.startswith("#!") else [".", path]
    lines = [
        f"jobgrid_proof={shlex.quote(proof)}",
        'jobgrid_go_on() { trap - EXIT; [ ! -d "$jobgrid_proof" ] || exit 143; : >"$jobgrid_proof" || exit',
        f"exec {shlex.join(argv)}; }}",
        "trap 'if [ $? = 0 ]; then jobgrid_go_on; fi' EXIT",  # a prolog may end early with `exit 0`
        # A shell that a signal kills also runs its exit trap, possibly with a status of 0.
        *(f"trap 'exit {128 + signal.Signals[f'SIG{name}']}' {name}" for name in _FATAL_SIGNALS),
        shlex.join(step),
        'jobgrid_status=$?; [ "$jobgrid_status" = 0 ] || exit "$jobgrid_status"',
        "jobgrid_go_on",
    ]
    return [*shell, "-c", "\n".join(lines), "prolog"]


def either(flag: str, if_present: Sequence[str], otherwise: Sequence[str]) -> list[str]:
    """Choose between two command lines by whether the file `flag` exists."""
    choice = f'if [ -e {shlex.quote(flag)} ]; then exec {shlex.join(if_present)}; fi; exec "$@"'
    return ["/bin/sh", "-c", choice, "sh", *otherwise]

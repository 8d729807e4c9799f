"""What a shepherd does first: settle the attempts that its predecessor left."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from airflow_jobgrid.backends.local import containers, machine, processes
from airflow_jobgrid.backends.local.files import remove_secret
from airflow_jobgrid.backends.local.journal import Journal, Notes
from airflow_jobgrid.backends.local.protocol import WITHDRAWN, End
from airflow_jobgrid.core.states import Cause

_PATIENCE = 10.0


def recover(journal: Journal) -> dict[str, End]:
    """Return the end of every attempt that has not been released. None of them runs any more."""
    notes = journal.notes()
    ends = {name: End(*noted["end"][0]) for name, noted in notes.items() if "end" in noted}
    unfinished = {name: noted for name, noted in notes.items() if name not in ends}
    boot_id = machine.boot_id()
    has_rebooted = bool(boot_id and journal.written_in_boot and boot_id != journal.written_in_boot)
    if unfinished and not has_rebooted:
        _kill_processes(unfinished)
    for name, noted in unfinished.items():
        _remove_belongings(noted)
        if has_rebooted:
            cause, message = Cause.NODE_LOST.value, "The machine restarted."
        elif boot_id and "begin" not in noted:  # without a restart, no note can have been lost
            cause, message = WITHDRAWN, None
        else:
            cause, message = Cause.LOST.value, "The pool's shepherd process died, so its end is not known."
        ends[name] = End(cause, time.time(), message=message, has_output=True)
        journal.note("end", name, *ends[name])
    journal.compact()
    return ends


def _kill_processes(unfinished: Mapping[str, Notes]) -> None:
    # The first replica may have started just before it could be noted.
    markers = {f"{name}/0" for name in unfinished}
    ours_at: dict[int, float] = {}
    for name, noted in unfinished.items():
        for rank, pid, moment in noted.get("process", ()):
            markers |= {f"{name}/{rank}", f"{name}/{rank + 1}"}
            ours_at[pid] = max(moment, ours_at.get(pid, 0.0))

    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        # Whoever was given one of these pids after our process had gone was born later.
        found = processes.search(markers, lambda process: process.born <= ours_at.get(process.pid, -1))
        if not found:
            return
        processes.send(found, signal.SIGKILL)
        time.sleep(0.02)


def _remove_belongings(noted: Notes) -> None:
    for path, identity in noted.get("secret_file", ()):
        remove_secret(Path(path), identity)
    for engine, container in noted.get("container", ()):
        with suppress(OSError, subprocess.TimeoutExpired):
            removal = containers.removal(engine, [container])
            subprocess.run(removal, stdout=subprocess.DEVNULL, timeout=_PATIENCE, check=False)

"""A real disk fills up under the ledger, and under the local pool's folder too, while jobs run."""

import subprocess
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from airflow_jobgrid import LocalPool
from scripts.local_airflow import wait_until
from tests.backends.site import Site
from tests.support.servers import unavailable

SCRIPT = """
echo "$JOBGRID_INDEX $JOBGRID_ATTEMPT" >> "$OUTSIDE/starts"
until [ -e "$OUTSIDE/gate" ]; do sleep 0.1; done
echo "$JOBGRID_INDEX" > "$JOBGRID_RESULT"
"""


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    done = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", folder], capture_output=True)
    if done.returncode:
        unavailable("a small disk cannot be mounted; that needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("holds_the_pool", [False, True], ids=["ledger", "ledger and pool"])
def test_nothing_runs_twice_or_is_lost_and_all_goes_on_once_there_is_room(
    disk, tmp_path, caplog, holds_the_pool
):
    site = Site(LocalPool(capacity={"jobs": 4}), disk, {})
    site.settings = replace(site.settings, state_dir=disk if holds_the_pool else tmp_path, linger_seconds=0.5)
    site.start_controller()
    try:
        task = site.submit(items=40, script=SCRIPT, env={"OUTSIDE": tmp_path}, retry={"failures": 1})
        wait_until(lambda: [job["state"] for job in task.jobs].count("running") == 4, lambda: task.jobs)
        with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass
        (tmp_path / "gate").touch()
        wait_until(lambda: "disk is full" in caplog.text, lambda: caplog.text)
        time.sleep(2)
        (disk / "filler").unlink()
        task.wait()
    finally:
        site.stop_controller()
    starts = (tmp_path / "starts").read_text().splitlines()
    assert task.results == list(range(40)), task.jobs
    assert len(starts) == len(set(starts))
    assert holds_the_pool or len(starts) == 40

"""Trivial jobs on the lab's Slurm in one task of a real Airflow, against a bare `sbatch --array`."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from airflow_jobgrid.backends.registry import dump_config
from benchmarks.trivial_jobs import time_task
from scripts.local_airflow import LocalAirflow, wait_until
from tests.support.slurm import SlurmCluster

FACTOR, ALLOWANCE = 1.3, 10


def time_sbatch(cluster, count, folder):
    started = time.monotonic()
    for first in range(0, count, 1000):
        array = f"--array=0-{min(1000, count - first) - 1}"
        cluster.run("sbatch", array, f"--output={folder}/%j.out", "--wrap=sh -c true")
    wait_until(lambda: not cluster.queue(), "the array to end", timeout=3600)
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    count = parser.parse_args().jobs
    with tempfile.TemporaryDirectory(prefix="jobgrid-benchmark-", ignore_cleanup_errors=True) as name:
        folder, airflow = Path(name), LocalAirflow(Path(name, "airflow"))
        cluster = SlurmCluster(folder, "benchmark").start()
        try:
            backend = dump_config(cluster.backend(folder / "work", poll_interval=5))
            env = {"AIRFLOW_CONN_JOBGRID_DEFAULT": json.dumps({"conn_type": "jobgrid", "extra": backend})}
            airflow.create(Path(__file__).parent / "dags" / "local", env=env).start_all()
            time_task(airflow, 1)  # so that the measurement does not pay for Airflow's start
            plain, ours = time_sbatch(cluster, count, folder), time_task(airflow, count)
        finally:
            airflow.stop_all()
            cluster.lab("down")
    most = FACTOR * plain + ALLOWANCE
    print(f"{count:,} jobs: sbatch {plain:.1f} s, one task {ours:.1f} s, ratio {ours / plain:.2f}")
    print(f"target: {FACTOR} times sbatch's time plus {ALLOWANCE} s, which is {most:.1f} s")
    return ours > most


if __name__ == "__main__":
    sys.exit(main())

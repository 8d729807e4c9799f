"""Trivial jobs on the lab's Slurm in one task of a real Airflow, against a bare `sbatch --array`."""

import argparse
import json
import sys
import time

from airflow_jobgrid.backends.registry import dump_config
from benchmarks.harness import compare, scratch_folder, time_array, warm_airflow
from scripts.local_airflow import wait_until
from tests.support.slurm import SlurmCluster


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
    with scratch_folder() as folder:
        cluster = SlurmCluster(folder, "benchmark").start()
        backend = dump_config(cluster.backend(folder / "work", poll_interval=5))
        env = {"AIRFLOW_CONN_JOBGRID_DEFAULT": json.dumps({"conn_type": "jobgrid", "extra": backend})}
        try:
            with warm_airflow(folder, env) as airflow:
                plain, ours = time_sbatch(cluster, count, folder), time_array(airflow, count)
        finally:
            cluster.lab("down")
    print(f"{count:,} jobs: sbatch {plain:.1f} s, one task {ours:.1f} s")
    return not compare("time less 10 s, over that of sbatch", (ours - 10) / plain, at_most=1.3)


if __name__ == "__main__":
    sys.exit(main())

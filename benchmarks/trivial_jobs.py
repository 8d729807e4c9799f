"""Trivial jobs in one task of a real Airflow, against `xargs -P` with the same commands."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from airflow_jobgrid.backends.local import machine
from scripts.local_airflow import LocalAirflow

TARGET = 3.0


def time_xargs(count, parallel):
    started = time.monotonic()
    command = ["xargs", "-P", str(parallel), "-n", "1", "sh", "-c", "true"]
    subprocess.run(command, input="\n".join(map(str, range(count))), text=True, check=True)
    return time.monotonic() - started


def time_task(airflow, count):
    """Return the time from the task's start to its end: submitting, deferring and resuming included."""
    run = airflow.trigger("trivial_jobs", count=count)
    if run.wait(timeout=3600) != "success" or run.xcom("jobs", "summary")["n_succeeded"] != count:
        sys.exit(f"The task did not run every job:\n{run.log('jobs')}")
    task = run.tasks["jobs"]
    return (
        datetime.fromisoformat(task["end_date"]) - datetime.fromisoformat(task["start_date"])
    ).total_seconds()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cores = machine.limits()["cpu"] // 1000
    ratios = []
    with tempfile.TemporaryDirectory(prefix="jobgrid-benchmark-", ignore_cleanup_errors=True) as home:
        airflow = LocalAirflow(home)
        try:
            airflow.create(Path(__file__).parent / "dags" / "local").start_all()
            time_task(airflow, 1)  # so that no round pays for Airflow's start
            for _ in range(arguments.rounds):
                plain, ours = time_xargs(arguments.jobs, cores), time_task(airflow, arguments.jobs)
                ratios.append(ours / plain)
                print(f"xargs -P {cores}: {plain:.1f} s   one task: {ours:.1f} s   ratio: {ratios[-1]:.2f}")
        finally:
            airflow.stop_all()
    print(f"{arguments.jobs:,} jobs: median ratio {statistics.median(ratios):.2f}, target {TARGET}")
    return statistics.median(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())

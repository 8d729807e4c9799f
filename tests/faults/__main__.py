"""Kill controllers, triggerers, the scheduler, workers and the database while jobs run on every backend."""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from airflow_jobgrid.backends.registry import dump_config
from airflow_jobgrid.ledger.database import Ledger
from airflow_jobgrid.testing.cloud_batch import StandIn
from scripts.local_airflow import LocalAirflow, wait_until
from tests.faults import evidence
from tests.faults.dags.under_fire import SIZES
from tests.faults.killing import Killer
from tests.support.kubernetes import Namespace, start_cluster, stop_cluster
from tests.support.postgres import start_postgres, stop_postgres
from tests.support.slurm import SlurmCluster

VICTIMS = ["controller"] * 4 + ["worker"] * 2 + ["triggerer"] * 2 + ["scheduler", "database"]
JOBS_PER_RUN = sum(SIZES.values())
MOST_SECONDS = 1800


def settings(database, namespace, stand_in, slurm):
    backends = {
        "local": {"backend": "local", "capacity": {"jobs": 12}},
        "kubernetes": {"backend": "kubernetes", "conn_id": "lab", "capacity": {"jobs": 2}},
        "cloud_batch": {"backend": "cloud_batch", "endpoint": stand_in.endpoint, "capacity": {"jobs": 20}},
        "slurm": dump_config(slurm) | {"capacity": {"jobs": 12}},
    }
    connections = {name: {"conn_type": "jobgrid", "extra": extra} for name, extra in backends.items()}
    connections["lab"] = {"conn_type": "kubernetes", "extra": namespace.connections["lab"]}
    return {
        **{f"AIRFLOW_CONN_{name.upper()}": json.dumps(value) for name, value in connections.items()},
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database["LAB_PG_AIRFLOW_URL"].replace("ql:", "ql+psycopg:"),
        "AIRFLOW__JOBGRID__LEDGER_URL": database["LAB_PG_URL"],
        "AIRFLOW__CORE__PARALLELISM": "6",
        # Airflow's defaults would leave the tasks of a dead scheduler or worker alone for minutes.
        "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "10",
        "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "40",
        "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT": "45",
        "AIRFLOW__SCHEDULER__NUM_STUCK_IN_QUEUED_RETRIES": "100",
    }


def patiently(killer, ask, what):
    """Wait for a true answer from an Airflow whose parts may be down."""

    def try_once():
        killer.revive()
        with suppress(httpx.TransportError, RuntimeError):
            return ask()
        return None

    return wait_until(try_once, what, timeout=MOST_SECONDS, pause=2)


def starts(scratch):
    return Path(scratch, "record").read_text().count("start ")


def under_fire(airflow, killer, scratch, arguments):
    """Keep runs going, and kill, until there have been enough kills and starts. Return the runs and kills."""
    runs, kills, victims = [], Counter(), []
    deadline = time.monotonic() + MOST_SECONDS
    while kills.total() < arguments.kills or starts(scratch) < arguments.jobs:
        assert time.monotonic() < deadline, "it takes too long"
        patiently(killer, lambda: airflow.api("GET", "/dags/under_fire"), "Airflow's API")
        if starts(scratch) > (len(runs) - 1.5) * JOBS_PER_RUN:
            runs.append(patiently(killer, lambda: airflow.trigger("under_fire", scratch=scratch), "a run"))
        # The kills keep pace with the jobs, or they would hit parts that have only just started.
        due = max(starts(scratch) + 20, kills.total() * arguments.jobs / arguments.kills)
        with suppress(TimeoutError):
            wait_until(
                lambda due=due: killer.revive() or starts(scratch) > due, "jobs", timeout=12, pause=0.2
            )
        victims = victims or random.sample(VICTIMS, len(VICTIMS))
        if victim := next((name for name in victims if getattr(killer, f"kill_{name}")()), None):
            victims.remove(victim)
            kills[victim] += 1
            print(f"kill {kills.total()}: {victim}, after {starts(scratch):,} starts", flush=True)
        else:
            victims = []
    return runs, kills


def signs_of_life(scratch):
    for file in scratch.glob("alive-*"):
        file.unlink()
    time.sleep(3)
    return list(scratch.glob("alive-*"))


def left_running(scratch, namespace, slurm):
    return [*signs_of_life(scratch), *(pod["metadata"]["name"] for pod in namespace.list()), *slurm.queue()]


def run_everything(folder, stack, arguments):
    for stop in (stop_postgres, stop_cluster, SlurmCluster.stop_all):
        stack.callback(stop, folder)
    database, namespace = start_postgres(folder), Namespace(start_cluster(folder))
    slurm, stand_in = SlurmCluster(folder, "faults").start(), stack.enter_context(StandIn())
    (scratch := folder / "scratch").mkdir()
    airflow = LocalAirflow(folder / "airflow")
    stack.callback(airflow.stop_all)
    env = settings(database, namespace, stand_in, slurm.backend(folder / "work", poll_interval=2))
    airflow.create(Path(__file__).parent / "dags", env=env)
    killer = Killer(airflow, folder, database["PGPORT"], random)
    killer.revive()
    airflow.wait_until_healthy()

    abandoned = airflow.trigger("abandoned", scratch=str(scratch))
    wait_until(lambda: len(signs_of_life(scratch)) == 4, "a job on each backend")
    runs, kills = under_fire(airflow, killer, str(scratch), arguments)
    wait_until(lambda: len(signs_of_life(scratch)) == 4, "those jobs to have outlived the kills", timeout=20)
    endless = [line for line in (scratch / "record").read_text().splitlines() if abandoned.run_id in line]
    assert len(endless) == 4, f"a job was stopped and started again: {endless}"
    patiently(killer, lambda: airflow.api("PATCH", abandoned.path, {"state": "failed"}), "a mark")
    killer.kill_controller()
    patiently(killer, lambda: all(run.state in {"success", "failed"} for run in runs), "the runs to end")

    found = []
    try:
        wait_until(lambda: not left_running(scratch, namespace, slurm), "all jobs to stop", timeout=90)
    except TimeoutError:
        found.append(f"left running: {left_running(scratch, namespace, slurm)}")
    found += evidence.problems(Ledger(database["LAB_PG_URL"]), scratch / "record", runs)
    print(*found[:50], sep="\n")
    print(
        f"{kills.total()} kills {dict(kills)}, {len(runs) * JOBS_PER_RUN:,} jobs, {starts(scratch):,} starts"
    )
    print(f"{len(found)} problems")
    return not found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="for the order of the kills")
    arguments, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="jobgrid-faults-"))
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its servers are stopped
    random.seed(arguments.seed)
    print(f"Logs are in {folder}, which stays if something is wrong", flush=True)
    with ExitStack() as stack:
        is_right = run_everything(folder, stack, arguments)
    if is_right:
        shutil.rmtree(folder, ignore_errors=True)
    return not is_right


if __name__ == "__main__":
    sys.exit(main())

"""The promises, held against what the cluster knows really happened. "Once" is checked as each run starts."""

import json
from collections import Counter

import sqlalchemy as sa

from airflow_jobgrid.backends.base import Cause
from airflow_jobgrid.core.selection import Selection
from airflow_jobgrid.core.submissions import Counts
from airflow_jobgrid.ledger import rows, schema
from airflow_jobgrid.ledger.views import jobs as job_views
from tests.simulation.cluster import WHY_IT_WAITS


def check_no_orphans(world, tx):
    """Call this after a calm in which only a stop could end a run."""
    owners = dict(tx.execute(sa.select(schema.jobs.c["id", "submission_id"])).all())
    wanted = {task.submission_id for task in world.tasks if task.instance.state in {"running", "deferred"}}
    for run in world.cluster.active:
        assert owners[run.key[0]] in wanted, f"no orphans: nothing waits for {run.launch.name}"


def check_no_silent_waiting(world, tx):
    for job in job_views.listed(tx, Selection(history=True)):
        if job["state"] in {"blocked", "queued", "starting"}:
            assert job["message"], f"no silent waiting: job {job['id']} gives no reason"
            assert job["message"] != "waiting for its turn", f"no silent waiting: job {job['id']} could start"
            assert job["state"] != "starting" or job["message"] == WHY_IT_WAITS, f"no silent waiting: {job}"


def check_true_verdicts_and_nothing_lost(world, tx):
    """Call this once all has ended."""
    attempts = {(row.job_id, row.number): row for row in tx.execute(sa.select(schema.attempts))}
    logs = {}
    for row in tx.execute(sa.select(schema.logs).order_by(schema.logs.c.start)):
        logs[row.job_id, row.attempt] = logs.get((row.job_id, row.attempt), b"") + row.data
    for run in world.cluster.started:
        name, truth, recorded = run.launch.name, run.report, attempts.pop(run.key, None)
        assert recorded, f"nothing lost: {name} ran, and the ledger has no such attempt"
        allowed = {Cause.CANCELLED, Cause.TIMEOUT} if truth.cause is Cause.CANCELLED else {truth.cause}
        assert recorded.cause in allowed, (
            f"true verdicts: {name} ended as {truth.cause}, not {recorded.cause}"
        )
        assert truth.cause or json.loads(recorded.result) == name, (
            f"true verdicts: {name} has another's result"
        )
        assert logs.get(run.key) == f"{name} began\nand ended\n".encode(), f"nothing lost: the log of {name}"
    for key, recorded in attempts.items():
        assert recorded.cause in {Cause.CANCELLED, Cause.TIMEOUT}, f"true verdicts: {key} never ran"

    successes = {run.launch.name for run in world.cluster.started if run.report.cause is None}
    for task in world.tasks:
        for results, failed, allowed in task.successes:
            is_whole = None not in results or failed
            assert is_whole, f"true verdicts: {task.name} succeeded without a result"
            assert failed <= allowed, f"true verdicts: {task.name} succeeded with failures"
            assert set(results) - {None} <= successes, f"true verdicts: {task.name} returned {results}"


def check_counts(tx):
    jobs = tx.execute(sa.select(schema.jobs)).all()
    for submission in rows.find_submissions(tx):
        own = [job for job in jobs if job.submission_id == submission.id]
        assert submission.counts == Counts(**Counter(job.state for job in own)), f"counts: {submission}"
        assert submission.is_complete == (submission.counts.unfinished == 0), f"counts: {submission}"
        hours = sum(job.core_hours for job in own)
        assert abs(submission.usage.core_hours - hours) < 1e-9, f"counts: the usage of {submission}"
    for job in jobs:
        is_interrupted = job.state == "failed" and job.cause in {Cause.PREEMPTED, Cause.NODE_LOST}
        assert not is_interrupted or job.interruptions >= 2, (
            f"true verdicts: job {job.id} had interruptions left"
        )

"""What the jobs recorded themselves, held against the ledger and Airflow."""

import json
from collections import Counter

import sqlalchemy as sa

from airflow_jobgrid.ledger.schema import attempts, jobs, submissions
from tests.faults.dags.under_fire import SIZES


def problems(ledger, record, runs):
    """Yield all that is wrong, for runs of `under_fire` that have ended."""
    lines = Counter(tuple(line.split()) for line in record.read_text().splitlines())
    yield from (f"ran twice: {line}" for line, count in lines.items() if count > 1)
    unexplained = {line[1:] for line in lines if line[0] == "start"}
    query = sa.select(
        *submissions.c["run_id", "task_id"], jobs.c.position, *attempts.c["number", "cause", "result"]
    )
    query = query.join_from(attempts, jobs, jobs.c.id == attempts.c.job_id)
    with ledger.read() as tx:
        ended = tx.execute(query.join(submissions, submissions.c.id == jobs.c.submission_id)).all()
        unfinished = tx.execute(sa.select(jobs.c.id).where(jobs.c.finished_at.is_(None))).all()
    yield from (f"left unfinished: job {job.id}" for job in unfinished)
    for run_id, task_id, index, number, cause, result in ended:
        key = f"{run_id}:{task_id}", str(index), str(number)
        unexplained.discard(key)
        truth = (
            None if ("success", *key) in lines else "exit_code" if ("failure", *key) in lines else "cancelled"
        )
        if cause != truth or (cause is None and json.loads(result) != index):
            yield f"wrong verdict: {key} ended as {truth}, and is recorded as {cause} with {result}"
    yield from (f"lost: {key} started, and the ledger has no such attempt" for key in unexplained)
    successes = Counter(line[1:3] for line in lines if line[0] == "success")
    yield from (f"a success was not kept: {job}" for job, count in successes.items() if count > 1)
    for run in runs:
        yield from _problems_of_run(run)


def _problems_of_run(run):
    if set((states := run.states).values()) != {"success"}:
        yield f"wrong verdict: {run.run_id} has {states}"
    for name, size in SIZES.items():
        expected = [None if index % 50 == 7 else index for index in range(size)]
        if (results := run.xcom(f"all.{name}")) != expected:
            yield f"wrong verdict: {run.run_id} {name} returned {str(results)[:60]}"

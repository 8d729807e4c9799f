"""An attempt's output, a piece at a time."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_jobgrid.core.errors import NoMatchError
from airflow_jobgrid.core.output import display_lines
from airflow_jobgrid.core.states import LIVE
from airflow_jobgrid.ledger import logs, rows
from airflow_jobgrid.ledger.database import Transaction
from airflow_jobgrid.ledger.schema import jobs


def read_on(tx: Transaction, job_id: int, attempt: int | None, offset: int) -> rows.Row:
    """Return the whole lines after the byte `offset`, and apart from them a line that has not ended."""
    job = tx.execute(sa.select(*jobs.c["attempts", "state"]).where(jobs.c.id == job_id)).one()
    if attempt and attempt > job.attempts:
        raise NoMatchError(f"Job {job_id} has had {job.attempts} attempts.")
    attempt = attempt or job.attempts
    complete = attempt > 0 and (attempt < job.attempts or job.state not in LIVE)
    chunks = logs.read(tx, job_id, attempt, offset)
    output = logs.join(chunks, offset)
    cut = len(output) if complete else output.rfind(b"\n") + 1
    return {
        "attempt": attempt,
        "lines": display_lines(output[:cut]),
        "partial": next(iter(display_lines(output[cut:])), None),
        "offset": chunks[-1].end - (len(output) - cut) if chunks else offset,
        "complete": complete,
    }

"""Finding what a `Selection` names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from airflow_jobgrid.core.selection import Selection
from airflow_jobgrid.core.submissions import Standing, Submission
from airflow_jobgrid.ledger import rows
from airflow_jobgrid.ledger.database import Transaction
from airflow_jobgrid.ledger.schema import groups, jobs, submissions


class Match(NamedTuple):
    """A submission, and what narrows the selection to some of its jobs."""

    submission: Submission
    narrowed_by: Sequence[rows.Condition]

    @property
    def conditions(self) -> list[rows.Condition]:
        return [jobs.c.submission_id == self.submission.id, *self.narrowed_by]


def matches(tx: Transaction, wanted: Selection) -> list[Match]:
    conditions = equal(submissions, dag_id=wanted.dag_id, run_id=wanted.run_id, task_id=wanted.task_id)
    conditions += equal(submissions, map_index=wanted.map_index, id=wanted.submission)
    if wanted.job_id is not None:
        conditions.append(
            submissions.c.id.in_(sa.select(jobs.c.submission_id).where(jobs.c.id == wanted.job_id))
        )
    elif not wanted.history and wanted.submission is None:
        conditions.append(submissions.c.standing != Standing.SUPERSEDED)
    narrowed_by = equal(jobs, id=wanted.job_id, position=wanted.index, name=wanted.name)
    candidates = rows.find_submissions(tx, *conditions)
    if wanted.group is None:
        return [Match(submission, narrowed_by) for submission in candidates]

    group_ids = set(tx.execute(rows.subtree(*group_conditions(wanted))).scalars())
    found = []
    for submission in candidates:
        if submission.group_id in group_ids or submission.task.task_id == wanted.group:
            found.append(Match(submission, narrowed_by))
        elif subgroup := wanted.subgroup_of(submission):
            is_inside = sa.func.substr(jobs.c.subgroup + ".", 1, len(subgroup) + 1) == f"{subgroup}."
            found.append(Match(submission, [*narrowed_by, is_inside]))
    return found


def group_conditions(wanted: Selection) -> list[rows.Condition]:
    return equal(
        groups, dag_id=wanted.dag_id, run_id=wanted.run_id, name=wanted.group, map_index=wanted.map_index
    )


def equal(table: sa.Table, **wanted: object) -> list[rows.Condition]:
    return [table.c[name] == value for name, value in wanted.items() if value is not None]

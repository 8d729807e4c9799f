"""Which jobs a person means by a DAG, a run, a task, a group or an id."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_jobgrid.core.plan import Shape
from airflow_jobgrid.core.submissions import Submission


@dataclass(frozen=True, kw_only=True)
class Selection:
    """All that is given must match.

    `group` is the dotted id of a job group or of a job task, or a graph's own group behind its task's id.
    """

    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: int | None = None
    group: str | None = None
    submission: int | None = None
    job_id: int | None = None
    index: int | None = None
    name: str | None = None
    history: bool = False  # whether to include what later tries have replaced

    @property
    def is_everything(self) -> bool:
        return self == Selection(history=self.history)

    @property
    def names_single_jobs(self) -> bool:
        return (self.job_id, self.index, self.name) != (None, None, None)

    @property
    def names_whole_groups(self) -> bool:
        return self.task_id is None and self.submission is None and not self.names_single_jobs

    def subgroup_of(self, submission: Submission) -> str | None:
        """Return the group inside a graph that `group` names. With `task_id`, it needs no prefix."""
        if self.group is None or submission.shape is not Shape.GRAPH:
            return None
        inside = self.group.removeprefix(f"{submission.task.task_id}.")
        return inside if inside != self.group or self.task_id or self.submission else None

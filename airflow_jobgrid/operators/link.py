"""The button on a task's Details tab that leads to its jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import quote

from airflow.sdk import BaseOperatorLink

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator
    from airflow.sdk.types import TaskInstanceKey


class JobsLink(BaseOperatorLink):
    name = "Jobs"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        """Return an address relative to the UI's base, since a worker need not know `[api] base_url`."""
        parts = ["dags", ti_key.dag_id, "runs", ti_key.run_id, "tasks", ti_key.task_id]
        if ti_key.map_index is not None and ti_key.map_index >= 0:
            parts += ["mapped", str(ti_key.map_index)]
        return "/".join(quote(part, safe="") for part in [*parts, "plugin", "jobgrid-task"])

"""The task that ends a job group."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.sdk import get_current_context
from airflow.sdk.definitions._internal.contextmanager import DagContext

from airflow_jobgrid.operators.waiting import WaitingOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_jobgrid.execution.task import RunningTask


class JobGroupDoneOperator(WaitingOperator):
    """Succeeds, fails or is skipped as its group did. `JobGroup` adds it."""

    custom_operator_name = "JobGroup"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._on_failure_fail_dagrun = self.dag.fail_fast

    @property
    def is_teardown(self) -> bool:
        """Look like a teardown to whatever skips all other tasks: short circuits, and `fail_fast`.

        A skipped `done` would hide a failed member. It is not a teardown throughout, because `>>` passes
        over those, and because they run even when their run is marked failed.
        """
        try:
            return get_current_context()["task"].task_id != self.task_id
        except RuntimeError:
            dag = self.get_dag()
            return bool(dag and dag.fail_fast and DagContext.get_current() is not dag)

    @is_teardown.setter
    def is_teardown(self, _value: bool) -> None:
        pass

    def execute(self, context: Context) -> Any:
        from airflow_jobgrid.execution.task import RunningTask

        return self._close(RunningTask(context))

    def after_waiting(self, task: RunningTask, submission_id: int) -> Any:
        return self._close(task)

    def _close(self, task: RunningTask) -> Any:
        from airflow_jobgrid.execution.closing import Closing

        closing = Closing(task)
        if submission := closing.unfinished():
            self.log.info("Waiting for the jobs of %s", submission.task.label)
            return self.wait_for(task, submission.id)
        return closing.conclude(skip_if_cancelled=self.on_cancel == "skip")

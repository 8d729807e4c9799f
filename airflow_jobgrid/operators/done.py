"""The task that ends a job group."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.sdk import get_current_context

from airflow_jobgrid.operators.waiting import WaitingOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_jobgrid.execution.task import RunningTask


class JobGroupDoneOperator(WaitingOperator):
    """Succeeds, fails or is skipped as its group did. `JobGroup` adds it."""

    custom_operator_name = "JobGroup"

    @property
    def is_teardown(self) -> bool:
        """Look like a teardown to other running tasks, and like an ordinary task to the scheduler.

        A short circuit skips everything after it except teardowns, and a skipped `done` would hide a
        failed member. A real teardown will not do: `>>` bypasses it, and so does a run's outcome.
        """
        try:
            return get_current_context()["task"].task_id != self.task_id
        except RuntimeError:
            return False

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

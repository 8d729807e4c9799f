"""A task group that succeeds, fails or is cancelled as one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import attrs
from airflow.sdk import BaseOperator, TaskGroup, TriggerRule

from airflow_jobgrid.backends.base import BackendConfig
from airflow_jobgrid.core.errors import InvalidJobError
from airflow_jobgrid.core.groups import GroupDefinition, GroupKey
from airflow_jobgrid.core.submissions import Policy, TaskKey
from airflow_jobgrid.operators.done import JobGroupDoneOperator
from airflow_jobgrid.operators.jobs import check_backend
from airflow_jobgrid.operators.waiting import OnCancel, check_on_cancel

# What `default_args` must not decide for the tasks that we add: any of it could keep them from running.
_UNCONDITIONAL: dict[str, Any] = {
    **dict.fromkeys(("depends_on_past", "wait_for_downstream"), False),
    **dict.fromkeys(
        ("pre_execute", "post_execute", "execution_timeout", "start_date", "end_date", "outlets"), None
    ),
}


@attrs.define(repr=False)
class JobGroup(TaskGroup):
    """A `TaskGroup` whose last task, `done`, ends as the group did. Use it in a `with` block.

    :param backend: The default for the job tasks inside.
    :param cancel_after_n_failures: Cancel the group once this many jobs in or below it have failed.
    :param on_cancel: Whether `done` and the job tasks inside `"fail"` or `"skip"` when cancelled.
    """

    backend: BackendConfig | str | None = attrs.field(default=None, kw_only=True)
    cancel_after_n_failures: int | None = attrs.field(default=None, kw_only=True)
    on_cancel: OnCancel | None = attrs.field(default=None, kw_only=True)

    _done_task_id: str | None = attrs.field(default=None, init=False)
    _is_open: bool = attrs.field(default=False, init=False)

    def __attrs_post_init__(self) -> None:
        check_backend(self.backend)
        check_on_cancel(self.on_cancel or "fail")
        Policy.checked(self.cancel_after_n_failures)
        super().__attrs_post_init__()  # type: ignore[no-untyped-call]
        inherited = {"backend": self.backend, "on_cancel": self.on_cancel}
        self.default_args |= {name: value for name, value in inherited.items() if value is not None}

    def __enter__(self) -> Self:
        self._is_open = True
        super().__enter__()
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            if error_type is None:
                self._end_in_done()
        finally:
            self._is_open = False
            super().__exit__(error_type, error, traceback)  # type: ignore[no-untyped-call]

    def add(self, task: Any) -> Any:
        if not self._is_open:
            raise InvalidJobError(
                f"Add tasks to the group {self.group_id} inside `with`, so that its `done` follows them."
            )
        return super().add(task)

    def definition_for(self, task: TaskKey) -> GroupDefinition:
        """Describe the instance of this group that a task inside it belongs to.

        :meta private:
        """
        done = self.dag.get_task(str(self._done_task_id))
        key = GroupKey(
            task.dag_id, task.run_id, str(self.group_id), task.map_index if done.get_needs_expansion() else -1
        )
        members = [member.task_id for member in self if member is not done and not isinstance(member, _Relay)]
        return GroupDefinition(
            key, Policy.checked(self.cancel_after_n_failures).cancel_after_n_failures, done.task_id, members
        )

    def _end_in_done(self) -> None:
        done = self.dag.get_task(self._done_task_id) if self._done_task_id else self._create_done()
        for member in list(_direct_members(self)):
            if member is done:
                continue
            if not (member.is_setup or member.inherits_from_skipmixin):
                member.set_downstream(done)
            elif not self._has_sole_follower(member):
                task_id = f"after_{member.task_id.removeprefix(f'{self.group_id}.')}".replace(".", "_")
                relay = _Relay(task_id=task_id, trigger_rule=TriggerRule.ALL_SUCCESS, **_UNCONDITIONAL)
                member.set_downstream(relay)
                relay.set_downstream(done)
        # `group >> x` inside the block ran before there was a `done` to link.
        for task_id in self.downstream_task_ids - {task.task_id for task in self}:
            done.set_downstream(self.dag.get_task(task_id))
        for group_id in self.downstream_group_ids:
            done.set_downstream(self.dag.task_group_dict[str(group_id)].roots)

    def _create_done(self) -> Any:
        task_id = f"{self.group_id}.done"
        if task_id in self.children:
            raise InvalidJobError(f"The group {self.group_id} ends in its own task named done. Rename yours.")
        # No setup is ever directly before it, so this is `all_done` in a form that fail_fast accepts.
        rule = TriggerRule.ALL_DONE_SETUP_SUCCESS if self.dag.fail_fast else TriggerRule.ALL_DONE
        done = JobGroupDoneOperator(
            task_id="done" if self.prefix_group_id else task_id, trigger_rule=rule, **_UNCONDITIONAL
        )
        self._done_task_id = done.task_id
        return done

    def _has_sole_follower(self, member: Any) -> bool:
        """Tell whether some task in the group cannot finish before `member` has."""
        return any(
            task.upstream_task_ids == {member.task_id}
            and task.trigger_rule != TriggerRule.ALWAYS
            and self.has_task(task)
            for task in member.downstream_list
        )


class _Relay(BaseOperator):
    """Stands before `done`, since a branch would skip it and a setup would forbid its trigger rule."""

    ui_color = "#eeeeee"
    custom_operator_name = "JobGroup"
    inherits_from_empty_operator = True

    def execute(self, context: Any) -> None:
        pass


def _direct_members(group: TaskGroup) -> Iterator[Any]:
    """Yield a group's tasks, with each nested job group represented by its `done`."""
    for child in group.children.values():
        if isinstance(child, JobGroup):
            if child._done_task_id:
                yield child.dag.get_task(child._done_task_id)
        elif isinstance(child, TaskGroup):
            yield from _direct_members(child)
        else:
            yield child

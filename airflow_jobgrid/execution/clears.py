"""Which ends in the ledger Airflow has cleared since. The ledger hears of that only when the rerun starts."""

from __future__ import annotations

import time

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

from airflow_jobgrid.core.ownership import FINISHED_TASK_STATES
from airflow_jobgrid.ledger import feed
from airflow_jobgrid.ledger.database import Ledger
from airflow_jobgrid.ledger.runs import Cleared, RunRecord

# A task records its end just before it exits, so one that is running may be ending or starting anew.
_PAUSES_WHILE_RUNNING = (1, 1, 2, 2, 4)

_Instance = tuple[str, int]  # a task's id and map index


def find(ledger: Ledger, dag_id: str, run_id: str) -> Cleared:
    with ledger.read() as tx:
        sequence, record = feed.latest_sequence(tx), RunRecord.read(tx, dag_id, run_id)
    tasks = {s.id: (s.task.task_id, s.task.map_index) for s in record.submissions if s.task_end}
    dones = {g.id: (g.definition.done_task, g.definition.key.map_index) for g in record.groups if g.verdict}
    unfinished = _unfinished(dag_id, run_id, {*tasks.values(), *dones.values()})
    for pause in _PAUSES_WHILE_RUNNING:
        if "running" in unfinished.values():
            time.sleep(pause)
            unfinished = _unfinished(dag_id, run_id, set(unfinished))
    return Cleared(
        frozenset(id_ for id_, task in tasks.items() if task in unfinished),
        frozenset(id_ for id_, done in dones.items() if done in unfinished),
        sequence,
    )


def _unfinished(dag_id: str, run_id: str, instances: set[_Instance]) -> dict[_Instance, str | None]:
    if not instances:
        return {}
    task_ids = sorted({task_id for task_id, _ in instances})
    known = RuntimeTaskInstance.get_task_states(dag_id, task_ids=task_ids, run_ids=[run_id]).get(run_id, {})
    keys = {(task_id, index): task_id if index < 0 else f"{task_id}_{index}" for task_id, index in instances}
    states = {instance: known.get(key) for instance, key in keys.items()}
    return {instance: state for instance, state in states.items() if state not in FINISHED_TASK_STATES}

"""Work that others wait for, and those who wait."""

from datetime import timedelta

from airflow.sdk import Asset, AssetWatcher, task
from kit import GATED, job, run, scenario

from airflow_jobgrid import (
    JobArrayOperator,
    JobEventSensor,
    JobEventTrigger,
    JobGroup,
    JobGroupSensor,
    Webhook,
)

UNLESS_BROKEN = GATED + "test ! -e broken"
THAT_RUN = {
    "external_dag_id": "awaited",
    "external_run_id": "{{ run_id }}",
    "group": "g",
    "poke_interval": 600,
}

with scenario("awaited"), JobGroup("g"):
    run("job", UNLESS_BROKEN)

with scenario("awaiting"):
    JobGroupSensor(task_id="strict", retries=2, **THAT_RUN)
    JobGroupSensor(task_id="patient", failed_states=[], **THAT_RUN)

with scenario("awaiting_softly"):
    JobGroupSensor(task_id="strict", retries=2, **THAT_RUN)
    JobGroupSensor(task_id="skips", on_cancel="skip", **THAT_RUN)
    JobGroupSensor(task_id="soft", soft_fail=True, **THAT_RUN)
    JobGroupSensor(task_id="impatient", timeout=1, retries=2, **THAT_RUN | {"external_run_id": "never"})

with scenario("awaiting_by_date"):
    JobGroupSensor(
        task_id="yesterday",
        external_dag_id="awaited",
        group="g.job",
        execution_delta=timedelta(days=1),
        mode="reschedule",
        poke_interval=5,
    )
    JobGroupSensor(
        task_id="misspelt",
        external_dag_id="awaited",
        group="h",
        execution_delta=timedelta(days=1),
        poke_interval=5,
    )

with scenario("listening"):
    with JobGroup("g"):
        body = f"case $JOBGRID_ITEM in 0) exit 1;; 4) {GATED};; esac"
        JobArrayOperator(task_id="shards", job=job(body), items=5, wait=False, allowed_failures=1)
    JobEventSensor(task_id="first_failure", group="g", kind="job_failed")
    JobEventSensor(task_id="most", group="g", fraction_done=0.8)
    JobEventSensor(task_id="no_timeout", group="g", kind="job_failed", cause="timeout")
    JobGroupSensor(task_id="detached", group="g.shards", poke_interval=600)

with (
    scenario("announced"),
    JobGroup("g", webhook=Webhook("receiver"), markers="{{ dag_run.conf.scratch }}/group"),
):
    run("job", webhook=Webhook("receiver"), markers="{{ dag_run.conf.scratch }}/task")

watcher = AssetWatcher(name="finished", trigger=JobEventTrigger(dag_id="announced", group="g"))
with scenario("started_by_groups", schedule=[Asset("announced_groups", watchers=[watcher])]):

    @task
    def causes(triggering_asset_events=None):
        return [
            event.extra["payload"]["run_id"]
            for events in triggering_asset_events.values()
            for event in events
        ]

    causes()

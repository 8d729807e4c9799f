"""Submit jobs without holding a task, act when most are done, and let another DAG follow the rest."""

from airflow.sdk import DAG, Asset, AssetWatcher, task

from airflow_jobgrid import (
    Job,
    JobArrayOperator,
    JobEventSensor,
    JobEventTrigger,
    JobGroup,
    JobGroupSensor,
)

with DAG("render_frames", doc_md=__doc__):
    with JobGroup("film"):
        JobArrayOperator(task_id="frames", job=Job(command=["sleep", "0.2"]), items=50, wait=False)

    @task
    def preview(progress):
        print(f"{progress['n_succeeded']} frames are enough for a preview")

    @task
    def premiere(outcome):
        return outcome["n_succeeded"]

    preview(JobEventSensor(task_id="mostly_rendered", group="film", fraction_done=0.8).output)
    premiere(JobGroupSensor(task_id="rendered", group="film").output)


rendered = JobEventTrigger(dag_id="render_frames", group="film", state="succeeded")

with DAG("archive_film", schedule=[Asset("film", watchers=[AssetWatcher("rendered", rendered)])]):

    @task
    def archive(triggering_asset_events=None):
        return [
            event.extra["payload"]["run_id"]
            for events in triggering_asset_events.values()
            for event in events
        ]

    archive()

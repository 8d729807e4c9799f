"""Wait for an outside system that reports through files. Here a job plays that system."""

from airflow.sdk import dag, task

from airflow_jobgrid import Job, JobOperator, StatusMarkerSensor

# A bucket works the same way: "s3://conn_id@bucket/exports/{{ run_id }}".
FOLDER = "/tmp/jobgrid-examples/exports/{{ run_id }}"
EXPORT = 'mkdir -p "$FOLDER"; cd "$FOLDER"; seq 1000 > rows.csv; sleep 5; touch _SUCCESS'


@dag(schedule=None, tags=["jobgrid"], doc_md=__doc__)
def await_markers():
    JobOperator(task_id="outside_system", job=Job(script=EXPORT, env={"FOLDER": FOLDER}))
    delivery = StatusMarkerSensor(
        task_id="delivery", url=FOLDER, success="_SUCCESS", failure="_FAILED", timeout=600
    )

    @task
    def load(export):
        print(f"Loading {export['url']}, which was complete at {export['ended_at']}")

    load(delivery.output)


await_markers()

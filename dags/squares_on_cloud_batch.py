"""An array on spot VMs of Google Cloud Batch, where a job that is preempted twice moves to an on-demand VM.

Trigger it with the id of a `jobgrid` connection that holds the backend. For the stand-in, that is
`{"backend": "cloud_batch", "endpoint": "127.0.0.1:8470"}`.
"""

from airflow.sdk import dag, task

from airflow_jobgrid import Job, JobArrayOperator, Retry


@dag(schedule=None, tags=["jobgrid"], doc_md=__doc__, params={"backend": "cloud_batch", "count": 20})
def squares_on_cloud_batch():
    @task
    def numbers(params=None):
        return [{"n": n} for n in range(params["count"])]

    @task
    def check(squares):
        if squares != [n * n for n in range(len(squares))]:
            raise ValueError(f"Wrong squares: {squares}")
        return len(squares)

    job = Job(
        script='echo $((ITEM_n * ITEM_n)) > "$JOBGRID_RESULT"',
        memory="256Mi",
        spot=True,
        timeout="10m",
        retry=Retry(spot_attempts=2),
    )
    check(
        JobArrayOperator(task_id="squares", backend="{{ params.backend }}", job=job, items=numbers()).output
    )


squares_on_cloud_batch()

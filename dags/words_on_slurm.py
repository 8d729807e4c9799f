"""An array on Slurm that measures words, and a job that gathers the answers.

It needs a cluster. Trigger it with the id of a `jobgrid` connection that holds one, such as
`{"backend": "slurm", "partition": "compute", "workdir": "/scratch/airflow"}`.
"""

from airflow.sdk import dag, task

from airflow_jobgrid import Job, JobArrayOperator, JobGroup, JobOperator

WORDS = ["batch", "job array", "it's data"]


@dag(schedule=None, tags=["jobgrid"], doc_md=__doc__, params={"backend": "hpc"})
def words_on_slurm():
    with JobGroup("words", backend="{{ params.backend }}") as group:
        lengths = JobArrayOperator(
            task_id="lengths",
            job=Job(script='echo "${#JOBGRID_ITEM}" > "$JOBGRID_RESULT"', memory="100Mi", timeout="5m"),
            items=WORDS,
        )
        total = JobOperator(
            task_id="total",
            job=Job(
                prolog="export LC_ALL=C  # or: module load ...",
                script="""echo $(($(tr -d '[]' < "$JOBGRID_INPUT" | tr , +))) > "$JOBGRID_RESULT" """,
                input=lengths.output,
            ),
        )

    @task
    def check(found):
        if found != sum(map(len, WORDS)):
            raise ValueError(f"Wrong total: {found}")

    group >> check(total.output)


words_on_slurm()

"""One Airflow task with as many trivial jobs as its run asks for, and what that is compared with."""

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, chain

from airflow_jobgrid import Job, JobArrayOperator, JobOperator

with DAG("trivial_jobs", schedule=None, params={"count": 1}) as dag:
    JobArrayOperator(task_id="jobs", job=Job(command=["sh", "-c", "true"]), items=dag.param("count"))

with DAG("mapped_bash", schedule=None):
    BashOperator.partial(task_id="jobs").expand(bash_command=["true"] * 96)

with DAG("neighbour", schedule=None):
    chain(*(JobOperator(task_id=f"step{number}", job=Job(command=["true"])) for number in range(5)))

with DAG("long_job", schedule=None):
    JobOperator(task_id="job", job=Job(command=["sleep", "16"]))

"""One Airflow task with as many trivial jobs as its run asks for."""

from airflow.sdk import DAG

from airflow_jobgrid import Job, JobArrayOperator

with DAG("trivial_jobs", schedule=None, params={"count": 1}) as dag:
    JobArrayOperator(task_id="jobs", job=Job(command=["sh", "-c", "true"]), items=dag.param("count"))

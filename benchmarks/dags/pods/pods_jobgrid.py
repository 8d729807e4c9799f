"""One Airflow task with an array of pods."""

from airflow.sdk import DAG

from airflow_jobgrid import Job, JobArrayOperator, Kubernetes

with DAG("pods_jobgrid", schedule=None, params={"count": 1}) as dag:
    JobArrayOperator(
        task_id="pods",
        backend=Kubernetes(conn_id="lab", namespace="jobgrid"),
        job=Job(image="jobgrid.test/busybox:1", command=["sleep", "5"]),
        items=dag.param("count"),
    )

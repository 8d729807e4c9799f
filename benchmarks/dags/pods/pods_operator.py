"""The same pods as mapped, deferrable tasks of Airflow's own operator."""

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG, task

with DAG("pods_operator", schedule=None, params={"count": 1}, max_active_tasks=1024):

    @task
    def arguments(params=None):
        return [["5"]] * params["count"]

    KubernetesPodOperator.partial(
        task_id="pods",
        kubernetes_conn_id="lab",
        namespace="operator",
        image="jobgrid.test/busybox:1",
        cmds=["sleep"],
        deferrable=True,
    ).expand(arguments=arguments())

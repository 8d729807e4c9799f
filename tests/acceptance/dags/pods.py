"""An Airflow DAG with a pod that waits for a secret, and then for a file."""

from kit import scenario

from airflow_jobgrid import Job, JobOperator, Mount, Secret

with scenario("pod"):
    JobOperator(
        task_id="job",
        backend="{{ dag_run.conf.backend }}",
        job=Job(
            image="jobgrid.test/busybox:1",
            script='echo ready; until [ -e /scratch/gate ]; do sleep 0.5; done; echo 1 > "$JOBGRID_RESULT"',
            secrets=[Secret("late", key="k", env="LATE")],
            mounts=[Mount("file://{{ dag_run.conf.scratch }}", "/scratch")],
        ),
    )

"""An Airflow DAG whose jobs record their own starts and ends, on every backend."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_jobgrid import Job, JobArrayOperator, JobGroup, Mount, Retry

SIZES = {"local": 500, "kubernetes": 12, "cloud_batch": 80, "slurm": 80}
SCRATCH = "{{ dag_run.conf.scratch }}"
RECORD = 'echo "$1 $WHO $JOBGRID_INDEX $JOBGRID_ATTEMPT" >> "$SCRATCH/record"'
WORK = f"""
record() {{ {RECORD}; }}
record start
sleep 0.3
[ $((JOBGRID_INDEX % 50)) != 7 ] || {{ record failure; exit 3; }}
echo "$JOBGRID_INDEX" > "$JOBGRID_RESULT"
record success
"""
FOR_EVER = f"""
record() {{ {RECORD}; }}
record start
while sleep 1; do touch "$SCRATCH/alive-$WHO"; done
"""


def array(task_id, script, backend, items, **arguments):
    job = Job(
        image="jobgrid.test/busybox:1" if backend == "kubernetes" else None,
        script=script,
        env={"SCRATCH": SCRATCH, "WHO": "{{ run_id }}:{{ ti.task_id }}"},
        mounts=[Mount(f"file://{SCRATCH}", SCRATCH)],
        retry=Retry(interruptions=0),
        stop_grace=1,
    )
    return JobArrayOperator(task_id=task_id, job=job, items=items, backend=backend, **arguments)


with DAG("under_fire", default_args={"retries": 30, "retry_delay": timedelta(seconds=3)}), JobGroup("all"):
    for name, size in SIZES.items():
        array(name, WORK, name, size, allowed_failures=size)
    array("blocking", WORK, "local", SIZES["local"], allowed_failures=10, deferrable=False)

with DAG("abandoned", default_args={"retries": 30, "retry_delay": timedelta(seconds=3)}):
    for name in SIZES:
        array(name, FOR_EVER, name, 1)

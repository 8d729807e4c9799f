"""Jobs that leave evidence in the run's scratch folder, and that tests can hold back or make fail."""

from airflow.sdk import DAG

from airflow_jobgrid import Job, JobOperator

ENV = {"SCRATCH": "{{ dag_run.conf.scratch }}", "TASK": "{{ ti.task_id }}"}

RECORD_START = """
cd "$SCRATCH"
me=$TASK${JOBGRID_ITEM:+-$JOBGRID_ITEM}
echo $$ >> "$me.starts"
"""

GATED = """
echo $$ > "$me.pids"
sleep 900 & echo $! >> "$me.pids"
(setsid sh -c 'echo $$ >> "$0.pids"; exec sleep 900' "$me" &)
echo "waiting at the gate"
until [ -e gate ]; do sleep 0.5; done
echo "through the gate"
echo "$JOBGRID_ATTEMPT" > "$JOBGRID_RESULT"
"""

OK = 'echo "$JOBGRID_ATTEMPT" > "$JOBGRID_RESULT"'
FAIL = "echo the disk is on fire; exit 3"


def job(body, **fields):
    return Job(script=RECORD_START + body, env=ENV, **fields)


def run(task_id, body=OK, **arguments):
    return JobOperator(task_id=task_id, job=job(body), **arguments)


def scenario(dag_id, schedule=None, **arguments):
    return DAG(dag_id, schedule=schedule, **arguments)

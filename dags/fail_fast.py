"""A group that fails fast, on purpose: one corrupt shard stops a long search, and nothing is published."""

from airflow.sdk import dag, task

from airflow_jobgrid import Capacity, Job, JobArrayOperator, JobGroup, JobOperator, LocalPool

SHARDS = [
    {"name": "north", "json": '{"rows": 120}'},
    {"name": "south", "json": '{"rows": 98}'},
    {"name": "east", "json": '{"rows": 7,'},
    {"name": "west", "json": '{"rows": 45}'},
]

# Finding such a hash takes days, so this job ends only because its group does.
SEARCH = """
#!/usr/bin/env python3
import hashlib, itertools

for nonce in itertools.count():
    if hashlib.sha256(str(nonce).encode()).hexdigest().startswith("0" * 10):
        break
"""


@dag(schedule=None, tags=["jobgrid"], doc_md=__doc__)
def fail_fast():
    pool = LocalPool("examples", capacity=Capacity(jobs=4))
    with JobGroup("release", backend=pool, cancel_after_n_failures=1) as group:
        JobArrayOperator(
            task_id="validate",
            job=Job(script='sleep 2; printf %s "$ITEM_json" | python3 -m json.tool > "$JOBGRID_RESULT"'),
            items=SHARDS,
        )
        with JobGroup("sign"):
            JobOperator(task_id="search", job=Job(script=SEARCH, timeout="1m"))

    @task
    def publish():
        print("Every shard is valid")

    group >> publish()


fail_fast()

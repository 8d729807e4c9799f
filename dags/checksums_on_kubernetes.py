"""An array of pods: each hashes a range of numbers, and a task checks their answers.

It needs a cluster. Trigger it with the id of a `jobgrid` connection that holds one, such as
`{"backend": "kubernetes", "namespace": "batch"}`.
"""

import hashlib

from airflow.sdk import dag, task

from airflow_jobgrid import Job, JobArrayOperator, Retry

SIZES = [1_000, 10_000, 100_000]


@dag(schedule=None, tags=["jobgrid"], doc_md=__doc__, params={"backend": "cluster", "image": "busybox:1.37"})
def checksums_on_kubernetes():
    checksums = JobArrayOperator(
        task_id="checksums",
        backend="{{ params.backend }}",
        job=Job(
            image="{{ params.image }}",
            script="""printf '"%.64s"' "$(seq "$JOBGRID_ITEM" | sha256sum)" > "$JOBGRID_RESULT" """,
            cpu="100m",
            memory="64Mi",
            spot=True,
            start_timeout="5m",
            retry=Retry(spot_attempts=2, max_memory="256Mi"),
        ),
        items=SIZES,
    )

    @task
    def check(found):
        texts = ["".join(f"{n}\n" for n in range(1, size + 1)) for size in SIZES]
        if found != [hashlib.sha256(text.encode()).hexdigest() for text in texts]:
            raise ValueError(f"Wrong checksums: {found}")

    check(checksums.output)


checksums_on_kubernetes()

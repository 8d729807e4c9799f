"""A graph in one task: pack and check two archives side by side, and clean up whatever happens."""

from airflow.sdk import dag

from airflow_jobgrid import Job, JobGraphOperator

FOLDER = {"FOLDER": "/tmp/jobgrid-example-{{ ti.id }}"}


def archive(name, lines):
    return [
        Job(
            name=f"pack_{name}",
            after=["prepare"],
            group=f"archives.{name}",
            script=f'seq {lines} | gzip > "$FOLDER/{name}.gz"',
            env=FOLDER,
        ),
        Job(
            name=f"count_{name}",
            after=[f"pack_{name}"],
            group=f"archives.{name}",
            script=f'gunzip < "$FOLDER/{name}.gz" | wc -l > "$JOBGRID_RESULT"',
            env=FOLDER,
        ),
    ]


@dag(schedule=None, tags=["jobgrid"], doc_md=__doc__)
def build_graph():
    JobGraphOperator(
        task_id="build",
        jobs=[
            Job(name="prepare", script='mkdir "$FOLDER"', env=FOLDER),
            *archive("small", 1_000),
            *archive("large", 1_000_000),
            Job(
                name="clean_up",
                after=["count_small", "count_large"],
                always_run=True,
                script='rm -r "$FOLDER"',
                env=FOLDER,
            ),
        ],
    )


build_graph()

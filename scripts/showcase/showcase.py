"""Make-believe work for the screenshots: some of it done, some running, some failed."""

from airflow.sdk import DAG

from airflow_jobgrid import (
    Capacity,
    Job,
    JobArrayOperator,
    JobGraphOperator,
    JobGroup,
    JobOperator,
    LocalPool,
    Rates,
    Retry,
)

POOL = LocalPool(capacity=Capacity(jobs=24, cpu=96, memory="512Gi"), rates=Rates(cpu=3, memory=0.4))

ALIGN = """
echo "Loading the index"
for part in 1 2 3; do echo "Aligned part $part of $ITEM_sample"; sleep 1; done
case $JOBGRID_INDEX in
    3 | 17 | 22) echo "error: $ITEM_sample.fastq.gz ends in the middle of a read" >&2; exit 2 ;;
    9) sleep 60 ;;
esac
echo '{"mapped": 0.987}' > "$JOBGRID_RESULT"
"""
RENDER = 'for tile in $(seq $((2 + JOBGRID_INDEX % 9))); do echo "Tile $tile"; sleep 2; done'

with DAG("genomes"), JobGroup("cohort", backend=POOL):
    with JobGroup("prepare") as prepare:
        JobOperator(task_id="index", job=Job(command=["sleep", "2"], cpu=8, memory="32Gi"))
    prepare >> JobArrayOperator(
        task_id="align",
        job=Job(
            script=ALIGN,
            cpu=4,
            memory="8Gi",
            timeout="6s",
            labels={"team": "genomics"},
            retry=Retry(failures=1, delay="2s"),
        ),
        items=[{"sample": f"NA{12870 + number}"} for number in range(60)],
    )

with DAG("trailer"), JobGroup("film", backend=POOL):
    JobArrayOperator(
        task_id="frames", job=Job(script=RENDER, cpu=2, memory="4Gi", labels={"team": "studio"}), items=2400
    )
    JobGraphOperator(
        task_id="sound",
        jobs=[
            Job(name="voices", group="stems", command=["sleep", "5"]),
            Job(name="score", group="stems", command=["sleep", "900"]),
            Job(name="mix", after=["voices", "score"], command=["true"]),
        ],
    )

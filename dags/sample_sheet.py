"""Python functions as jobs: an array from a sample sheet, a single function, and a gather.

It names no backend, so it runs wherever the connection `jobgrid_default` says, or else on the local pool.
"""

from airflow.sdk import dag, task

from airflow_jobgrid import ItemsFile, Job, JobGroup, JobOperator

IMAGE = "{{ params.image }}"
TOTAL = """
import json, os
counts = json.load(open(os.environ["JOBGRID_INPUT"]))
json.dump({count["sample"]: count["found"] for count in counts}, open(os.environ["JOBGRID_RESULT"], "w"))
"""


@task.jobgrid(image=IMAGE)
def complement(bases):
    return bases.translate(str.maketrans("ACGT", "TGCA"))


@task.jobgrid(image=IMAGE, cpu="100m", memory="200Mi")
def count(row, motif):
    import re

    return {"sample": row["sample"], "found": len(re.findall(f"(?={motif})", row["bases"]))}


@dag(schedule=None, tags=["jobgrid"], doc_md=__doc__, params={"image": "python:3.13-slim"})
def sample_sheet():
    with JobGroup("motifs"):
        counts = count.array(ItemsFile("samples.csv"), motif=complement("CG"))
        JobOperator(task_id="gather", job=Job(image=IMAGE, command=["python3", "-c", TOTAL], input=counts))


sample_sheet()

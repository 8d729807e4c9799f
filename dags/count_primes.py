"""Scatter and gather: count the primes below ten million in 200 jobs, and add the counts up."""

from airflow.sdk import dag, task

from airflow_jobgrid import Job, JobArrayOperator, JobGroup, JobOperator

LIMIT = 10_000_000
KNOWN_ANSWER = 664_579

SIEVE = """
#!/usr/bin/env python3
import math, os

low, high = int(os.environ["ITEM_low"]), int(os.environ["ITEM_high"])
is_prime = bytearray([1]) * (high - low)
for factor in range(2, math.isqrt(high) + 1):
    multiples = range(max(factor * factor, -(-low // factor) * factor) - low, high - low, factor)
    is_prime[multiples.start :: factor] = bytes(len(multiples))
print(sum(is_prime), "primes from", low, "to", high)
print(sum(is_prime), file=open(os.environ["JOBGRID_RESULT"], "w"))
"""

ADD_UP = """
#!/usr/bin/env python3
import json, os

print(sum(json.load(open(os.environ["JOBGRID_INPUT"]))), file=open(os.environ["JOBGRID_RESULT"], "w"))
"""


@dag(schedule=None, tags=["jobgrid"], doc_md=__doc__)
def count_primes():
    @task
    def ranges():
        step = LIMIT // 200
        return [{"low": max(2, low), "high": low + step} for low in range(0, LIMIT, step)]

    @task
    def check(total):
        if total != KNOWN_ANSWER:
            raise ValueError(f"Counted {total} primes, but there are {KNOWN_ANSWER}")
        return total

    items = ranges()
    with JobGroup("count") as group:
        scatter = JobArrayOperator(task_id="scatter", job=Job(script=SIEVE, memory="256Mi"), items=items)
        gather = JobOperator(task_id="gather", job=Job(script=ADD_UP, input=scatter.output))
    group >> check(gather.output)


count_primes()

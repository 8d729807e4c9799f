"""Airflow DAGs for the ways in which a group can end."""

from airflow.sdk import TaskGroup, task, task_group
from kit import ENV, FAIL, GATED, job, run, scenario

from airflow_jobgrid import Job, JobArrayOperator, JobGroup, JobOperator


@task
def ordinary():
    pass


@task
def broken():
    raise ValueError("on purpose")


def verdicts(dag_id, **default_args):
    with scenario(dag_id, default_args=default_args):
        with JobGroup("good") as good:
            run("job", "sleep 4; echo 1 > $JOBGRID_RESULT") >> ordinary()
        good >> ordinary.override(task_id="after_good")()

        after_bad = ordinary.override(task_id="after_bad")()
        with JobGroup("bad") as bad:
            with TaskGroup("plain"), JobGroup("inner"):
                run("job", FAIL)
            with JobGroup("fine"):
                run("job")
            bad >> after_bad

        with JobGroup("starved") as starved:
            run("job")
        bad >> starved

        with JobGroup("bad_task"):
            broken()


verdicts("verdicts")
verdicts("verdicts_blocking", deferrable=False)

with scenario("branches", default_args={"trigger_rule": "all_success"}):

    @task.branch
    def choose(target):
        return target

    @task.short_circuit
    def cut():
        return False

    with JobGroup("taken") as taken:
        choose("taken.left") >> [run("left"), run("right")]
    with JobGroup("untaken") as untaken:
        run("job")
    choose.override(task_id="fork")("taken") >> [taken, untaken]

with scenario("short_circuit"), JobGroup("group"):
    cut() >> run("skipped")
    run("job", FAIL)

with scenario("branch_to_nothing"), JobGroup("group"):
    choose(None)
    run("job", FAIL)

with scenario("mapped"):

    @task_group
    def region(code):
        with JobGroup("group"):
            JobOperator(task_id="job", job=Job(command=["sh", "-c", 'exit "$0"', code]))

    with JobGroup("outer"):
        region.expand(code=[0, 7])
    with JobGroup("members"):
        JobOperator.partial(task_id="job").expand(job=[Job(command=["true"]), Job(command=["true"])])

with scenario("starved_groups"):

    @task
    def codes():
        return [0]

    @task_group
    def each(code):
        with JobGroup("group"):
            JobOperator(task_id="job", job=Job(command=["echo", code]))

    with JobGroup("empty") as empty:
        pass
    before, after, mapped = broken(), ordinary(), each.expand(code=codes())
    before >> mapped >> after
    before >> empty >> after

with scenario("limit"):
    with JobGroup("group", cancel_after_n_failures=1):
        JobArrayOperator(
            task_id="array",
            job=job(
                "if [ $JOBGRID_ITEM = 0 ] && [ ! -e mended ]; then\n"
                f"until [ -e fail ]; do sleep 0.5; done; {FAIL}; fi\n{GATED}"
            ),
            items=2,
        )
        run("sibling", GATED, retries=2)
        with JobGroup("nested"):
            run("job", GATED)
    with JobGroup("unrelated"):
        run("job", GATED)

with scenario("cancel", default_args={"retries": 2}):
    with JobGroup("group"):
        run("first", GATED) >> run("refused", trigger_rule="all_done")
        with JobGroup("nested"):
            run("job", GATED)
    with JobGroup("quiet", on_cancel="skip"):
        run("job", GATED)
    with JobGroup("parent"):
        run("victim", GATED)
        run("bystander", GATED)

with scenario("fail_fast_fails", fail_fast=True), JobGroup("group"):
    run("culprit", f"until [ -e fail ]; do sleep 0.5; done; {FAIL}")
    run("sibling", GATED)

with scenario("fail_fast_succeeds", fail_fast=True), JobGroup("group"):
    ordinary().as_setup() >> run("job")

with scenario("detached_member"), JobGroup("group"):
    JobOperator(
        task_id="job",
        job=Job(script='until [ -e "$SCRATCH/gate" ]; do sleep 0.5; done; exit 5', env=ENV),
        wait=False,
    )

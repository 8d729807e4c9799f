from airflow_jobgrid.core.selection import Selection
from airflow_jobgrid.ledger import steering, targets
from airflow_jobgrid.ledger.views import health
from tests.support.grid import TARGET
from tests.support.plans import array, single


def launched(grid):
    return [launch.owner["task_id"] for launch in grid.target.launched.values()]


def test_jobs_start_by_priority_then_age(grid):
    grid.target.limits = {"jobs": 1}
    for task, priority in [("old", 0), ("new", 0), ("urgent", 5), ("raised", -1)]:
        grid.submit(single(priority=priority), task)
    assert grid.write(steering.reprioritize, Selection(task_id="raised"), 3, "ann") == 1
    for _ in range(3):
        grid.end()
    assert launched(grid) == ["urgent", "raised", "old", "new"]


def test_dags_take_turns_whatever_their_priorities(grid):
    grid.target.limits = {"jobs": 1}
    grid.submit(array(3, priority=9), "a", dag="a")
    grid.submit(array(3), "b", dag="b")
    for index in (0, 0, 1):
        grid.end(index)
    assert launched(grid) == ["a", "b", "a", "b"]


def test_dags_that_keep_arriving_do_not_starve_a_large_job(grid):
    grid.target.limits = {"cpu": 2000}
    grid.submit(single(), "first", dag="first")
    grid.tick()
    grid.submit(single(cpu=2), "large", dag="large")
    grid.tick()
    grid.submit(single(), "later", dag="later")
    grid.end(task="first")
    assert launched(grid) == ["first", "large"]


def test_a_dag_can_lower_a_ceiling_but_not_raise_it(grid):
    grid.write(targets.set_ceiling, TARGET, {"jobs": 2}, replace=True)
    grid.submit(array(5), pool={"capacity": {"jobs": 9}})
    grid.tick()
    assert grid.jobs("message") == [None] * 2 + ["waiting for capacity: jobs 2 of 2 in use"] * 3
    grid.submit(single(), "modest", pool={"capacity": {"jobs": 1}})
    grid.end(0)
    (row,) = grid.read(health.target_rows)
    assert (row["capacity"], row["in_use"]["jobs"], row["queued"]) == ({"jobs": "1"}, "1", 4)


def test_jobs_that_can_never_fit_fail_and_the_rest_run(grid):
    grid.target.limits = {"cpu": 2000}
    grid.submit(array([4] * 20 + [1], cpu="{item}"))
    grid.tick()
    assert grid.jobs("cause") == ["invalid"] * 20 + [None]
    assert grid.jobs("message")[0].startswith("it needs cpu 4, and the capacity of local/default is 2.")
    assert list(grid.live()) == [20]


def test_a_job_waits_while_another_task_keeps_the_capacity_low(grid):
    grid.submit(single(cpu=4), "large")
    grid.submit(single(), "modest", pool={"capacity": {"cpu": 1}})
    grid.end(task="modest")
    assert launched(grid) == ["modest", "large"]

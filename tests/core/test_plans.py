from collections.abc import Sequence

import pytest

from airflow_jobgrid.core.capacity import Resources
from airflow_jobgrid.core.errors import InvalidJobError
from airflow_jobgrid.core.plan import plan_graph
from tests.support.plans import array, graph, job, single


class TooLongToRead(Sequence):
    def __len__(self):
        return 1_000_001

    def __getitem__(self, index):
        raise AssertionError("an item was read")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: graph(a={"after": "b"}, b={"after": ["a"]}), "cycle: a -> b -> a"),
        (lambda: graph(a={"after": "a"}), "cycle: a -> a"),
        (lambda: graph(index={}, b={"after": "indx"}), "'indx', which is not in the graph. Did you mean 'in"),
        (lambda: plan_graph([job(name="a"), job(name="a")], print), "Two jobs are named 'a'"),
        (lambda: plan_graph([job()], print), "Job 0 of the graph has no name"),
        (lambda: single(after="a"), "only in a graph"),
        (lambda: single(cpu="{item}"), "needs an item"),
        (lambda: array(10**12), "at most 1,000,000"),
        (lambda: array(TooLongToRead()), "1,000,001 items"),
        (lambda: array("abc"), "Give a list, a count"),
        (lambda: array(None), "Give a list, a count"),
        (lambda: array(-1), "Give a list, a count"),
        (lambda: array([1, float("nan")]), "Item 1: nan is not JSON"),
        (lambda: array(["x" * 70_000]), "Item 0: .* the limit is 64Ki"),
        (lambda: array([{"a-b": 1, "a_b": 2}]), "both become ITEM_a_b"),
        (lambda: array([{"name": 1}], args=["{item.nam}"]), "Did you mean 'name'"),
        (lambda: array(["a"], args=["{item.name}"]), "needs a mapping"),
        (lambda: array(["1Gi", 2], memory="{item}"), "Item 1: memory=.*has no unit"),
    ],
)
def test_a_plan_that_cannot_work_is_explained(make, message):
    with pytest.raises(InvalidJobError, match=message):
        make()


def test_items_choose_their_resources_and_share_one_description():
    plan = array([{"c": 1, "m": 2}, {"c": "500m", "m": 1}], cpu="{item.c}", memory="{item.m}Gi", replicas=2)
    assert [job.request for job in plan.jobs] == [Resources(1, 2000, 2**32), Resources(1, 1000, 2**31)]
    assert len(plan.descriptions) == 1


def test_a_count_stands_for_its_indices():
    assert [job.item for job in array(3).jobs] == ["0", "1", "2"]


def test_a_graph_may_list_children_before_parents():
    plan = graph(c={"after": ["b", "b"]}, b={"after": "a"}, a={})
    assert [job.parents for job in plan.jobs] == [[1], [2], []]
    assert list(plan.parents_first()) == [2, 1, 0]

import pytest

from airflow_jobgrid.core import items
from airflow_jobgrid.core.errors import InvalidJobError
from airflow_jobgrid.core.job import JobFields
from tests.support.plans import job


@pytest.mark.parametrize(
    ("template", "item", "expected"),
    [
        ("in/{item}.txt", "a b", "in/a b.txt"),
        ("{item}", {"a": [1, None]}, '{"a": [1, null]}'),
        ("{item.a}-{item.b.c}", {"a": "x", "b": {"c": True}}, "x-true"),
        ("{item.a.b}", {"a.b": 1, "a": {"b": 2}}, "1"),
        ("{item.a}{item.b}", {"a": "{item.b}", "b": r"\1"}, r"{item.b}\1"),
        ("${item} {{item}} {items}", "x", "${item} {{item}} {items}"),
        ('{"k": {item}}', 3, '{"k": 3}'),
    ],
)
def test_placeholders_are_filled_once(template, item, expected):
    assert items.fill(template, item) == expected


def test_each_key_of_a_mapping_becomes_a_variable():
    assert items.variables("a b") == {"JOBGRID_ITEM": "a b", "JOBGRID_ITEM_FORMAT": "text"}
    assert items.variables({"read-1": "é", "n": None}) == {
        "JOBGRID_ITEM": '{"read-1": "é", "n": null}',
        "JOBGRID_ITEM_FORMAT": "json",
        "ITEM_read_1": "é",
        "ITEM_n": "null",
    }


@pytest.mark.parametrize(
    "words",
    [
        "sh -c",
        "/bin/bash -lc",
        "env bash -e -o pipefail -c",
        "/usr/bin/env A=1 bash -euo pipefail -c",
        "bash --login --rcfile rc -O extglob -c",
        "bash -c -e --",
        "busybox ash -ec",
        "timeout 5 zsh -c",
        "fish --command",
    ],
)
def test_an_item_never_becomes_shell_text(words):
    words = words.split()
    for fields in (
        {"command": [*words, "echo {item}"]},
        {"command": words[:1], "args": [*words[1:], "echo {item.name}"]},
        {"image": "i", "args": [*words, "echo {item}"]},
    ):
        with pytest.raises(InvalidJobError, match="run an item as code"):
            JobFields(**fields)


def test_the_entry_point_of_an_image_may_be_a_shell():
    with pytest.raises(InvalidJobError, match="run an item as code"):
        JobFields(image="i", args=["-c", "echo {item}"])


@pytest.mark.parametrize(
    "command",
    [["sh", "-c", 'echo "$1"', "_", "{item}"], ["bash", "run.sh", "-c", "{item}"], ["wc", "-c", "{item}"]],
)
def test_an_item_may_be_an_argument(command):
    assert job(command=command).parsed() == {"command": command}

import io

import pytest

from airflow_jobgrid.controller import log_reading
from airflow_jobgrid.core.job import Secret
from airflow_jobgrid.core.masking import Mask
from airflow_jobgrid.core.states import Cause
from airflow_jobgrid.ledger import results
from tests.support.plans import array, single


def start_with_secret(grid, password="hunter2", **secret):
    grid.airflow.connections["db"] = {"password": password}
    submitted = grid.submit(single(secrets=[Secret("db", env="A", **secret), Secret("native", env="B")]))
    grid.tick()
    return submitted


@pytest.mark.parametrize("before_the_edge", range(9))
def test_a_secret_across_the_edge_of_a_piece_is_masked(before_the_edge):
    lead, copy = b"." * (2**16 - before_the_edge), io.BytesIO()
    log_reading.copy_whole(io.BytesIO(lead + b"hunter2!"), copy, Mask(["hunter2"]))
    assert copy.getvalue() == lead + b"*******!"


def test_a_secret_is_masked_live_though_it_is_printed_in_parts(grid):
    start_with_secret(grid)
    name = grid.live()[0]
    assert {ref.env: value for ref, value in grid.target.launched[name].secrets.items()} == {"A": "hunter2"}
    grid.target.print(name, b"is hun")
    grid.tick(1)
    assert grid.logs() == {1: b"is "}
    grid.target.print(name, b"ter2, not hunt")
    grid.end(0, Cause.EXIT_CODE, message="hunter2 was refused")
    assert grid.logs() == {1: b"is *******, not hunt"}
    assert grid.jobs("message") == ["******* was refused"]


@pytest.mark.parametrize(
    ("password", "written", "result"),
    [
        ("hunter2", '{"hunter2": "a hunter2"}'.encode("utf-16"), {"*******": "a *******"}),
        ("ab/cd/e", rb'"ab\/cd\/e"', "*******"),
        ("123456", b"[123456, 7]", ["******", 7]),
    ],
)
def test_a_secret_is_masked_in_a_result_which_stays_json(grid, password, written, result):
    submitted = start_with_secret(grid, password)
    grid.end(result=written)
    assert grid.read(results.read, grid.submission(submitted)) == result


def test_a_missing_field_of_a_connection_fails_the_job_before_it_is_launched(grid):
    start_with_secret(grid, key="pasword")
    assert (grid.jobs("cause"), grid.target.launched) == (["invalid"], {})
    assert grid.jobs("message") == ["the connection 'db' has no 'pasword'. Did you mean 'password'?"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_long_log_keeps_its_head_and_tail_and_log_url_keeps_all(grid, restarts):
    grid.configure(max_log_size=40, log_url="store://logs/")
    start_with_secret(grid)
    lines = [f"{number} hunter2\n".encode() for number in range(10)]
    for line in lines:
        grid.target.print(grid.live()[0], line)
        grid.tick(1, times=1)
        if restarts:
            grid.restart()
    grid.end()
    whole = b"".join(lines).replace(b"hunter2", b"*******")
    gap = b"\n[jobgrid: 60 bytes of output are not kept here]\n"
    assert grid.logs() == {1: whole[:10] + gap + whole[-30:]}
    assert grid.airflow.files == {"store://logs/dag/run/t/1-1.log": whole}


def test_of_a_gigabyte_of_output_only_the_ends_are_read(grid):
    grid.configure(max_log_size=8)
    grid.submit(single())
    grid.tick()
    with (grid.target.folder / grid.live()[0]).open("wb") as file:
        file.write(b"hi")
        file.seek(10**9 + 2)
        file.write(b"\xffbye!\n")
    grid.end()
    assert grid.logs() == {1: b"hi\n[jobgrid: 1,000,000,000 bytes of output are not kept here]\n\xffbye!\n"}


def test_a_log_store_that_is_down_loses_no_log_and_leaves_no_orphan(grid):
    grid.configure(log_url="store://logs")
    grid.submit(array(2))
    grid.tick()
    grid.target.print(grid.live()[0], b"output")
    grid.target.end(grid.live()[0])
    grid.airflow.can_store = False
    grid.cancel(task_id="t")
    grid.restart()
    with pytest.raises(OSError, match="no such bucket"):
        grid.tick()
    assert grid.live() == {}
    grid.airflow.can_store = True
    grid.restart()
    grid.tick()
    assert grid.jobs("state") == ["succeeded", "cancelled"]
    assert list(grid.airflow.files.values()) == [b"output"]

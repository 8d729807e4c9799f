"""`ItemsFile` in a DAG, from a folder, from real S3 and from other object storage."""

import fsspec
import pytest
from airflow.sdk import DAG, task
from airflow.sdk.io import attach

from airflow_jobgrid import InvalidJobError, ItemsFile, Job, JobArrayOperator, JobGridError
from airflow_jobgrid.execution.items_files import load_items


def test_the_file_is_read_when_the_task_runs_and_jinja_never_sees_its_cells(fake_backend, tmp_path):
    @task
    def write():
        (tmp_path / "x.csv").write_text("name\n{{ ds }}\n007\n")
        return str(tmp_path / "x.csv")

    with DAG("sheets", params={"name": "x"}) as dag:
        job, written = Job(command=["echo", "{item.name}"]), write()
        JobArrayOperator(task_id="from_task", job=job, items=ItemsFile(written))
        written >> JobArrayOperator(
            task_id="templated", job=job, items=ItemsFile(f"{tmp_path}/{{{{ params.name }}}}.csv")
        )
    assert fake_backend.run(dag).state == "success"
    assert [job.command[1] for job in fake_backend.jobs] == ["{{ ds }}", "007"] * 2


def test_a_relative_path_starts_at_the_dags_file(tmp_path):
    (tmp_path / "a b.txt").write_text("x\n")
    assert load_items(ItemsFile("../a b.txt"), str(tmp_path / "dags" / "dag.py")) == ["x"]


def test_a_file_comes_from_s3_whole(bucket):
    bucket.put("in/a.txt", content=(b"x" * 99 + b"\n") * 50_000)
    assert len(load_items(ItemsFile(f"s3://{bucket.name}/in/a.txt", bucket.conn_id), None)) == 50_000


def test_a_file_comes_from_other_object_storage():
    attach("memory", fs=fsspec.filesystem("memory"))
    fsspec.filesystem("memory").pipe_file("/sheets/a.json", b"[1]")
    assert load_items(ItemsFile("memory://sheets/a.json"), None) == [1]


def test_errors_name_the_file_and_only_a_missing_one_is_worth_a_retry(tmp_path):
    with pytest.raises(JobGridError, match=r"a\.csv does not exist") as raised:
        load_items(ItemsFile(tmp_path / "a.csv"), None)
    assert not isinstance(raised.value, InvalidJobError)
    (tmp_path / "a.csv").write_text("a,b\n1\n")
    with pytest.raises(InvalidJobError, match=r"a\.csv, line 2: "):
        load_items(ItemsFile(tmp_path / "a.csv"), None)


@pytest.mark.parametrize(
    "arguments",
    [{"url": "s3://key:secret@b/a.csv"}, {"format": "xlsx"}, {"encoding": "x"}, {"delimiter": ",,"}],
)
def test_a_mistake_shows_when_the_dag_is_parsed(arguments):
    with pytest.raises(InvalidJobError):
        ItemsFile(**{"url": "a.csv"} | arguments)

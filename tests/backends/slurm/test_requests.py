"""What is asked of Slurm, and how its answers are judged, where the lab cannot show it."""

import shlex

import pytest

from airflow_jobgrid import InvalidJobError, Slurm
from airflow_jobgrid.backends.registry import dump_config, load_config
from airflow_jobgrid.backends.slurm import containers, options, verdicts
from airflow_jobgrid.backends.slurm.batches import Manifest
from airflow_jobgrid.backends.slurm.records import Claim, End, Record, Remains, Row
from tests.backends.driver import spec_of


def test_settings_and_resources_become_options():
    config = Slurm("gpu", account="lab", qos="long", constraint="a|b", reservation="r", overrides={"nice": 1})
    spec = spec_of(
        command=["x"], gpu=2, gpu_type="a100", disk="1Gi", memory="1Gi", replicas=3,
        overrides={"slurm": {"mem": None, "--mem_per_cpu": "2G", "exclusive": True, "nice": 0}},
    )  # fmt: skip
    assert set(options.for_job(config, spec, {})) == {
        *(
            "--partition=gpu",
            "--account=lab",
            "--qos=long",
            "--constraint=a|b",
            "--reservation=r",
            "--comment={}",
        ),
        *("--nodes=3", "--ntasks-per-node=1", "--gres=gpu:a100:2", "--tmp=1024M", "--mem-per-cpu=2G"),
        *("--exclusive", "--nice=0"),
    }


def test_the_longest_comment_fits():
    spec = spec_of(command=["x"], labels={"k": "v" * 490})
    for text in ("é" * 250, '"' * 250, "x" * 250):
        owner = dict.fromkeys(("dag_id", "run_id", "task_id"), text)
        assert max(map(len, options.for_job(Slurm(), spec, owner))) <= len("--comment=") + 1024


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"overrides": {"slurm": {"requeue": True}}}, "--requeue is for jobgrid to set"),
        ({"overrides": {"slurm": {"out": "x"}}}, "--out is for jobgrid to set"),
        ({"overrides": {"slurm": {"N": 2}}}, "long options of sbatch"),
        ({"overrides": {"slurm": ["--exclusive"]}}, "long options of sbatch"),
        ({"labels": {"k": "v" * 500}}, "Keep to 500 bytes"),
        ({"env": {"UID": "1"}}, "UID is read-only"),
        ({"secrets": [{"ref": "a", "path": "/etc/key"}]}, "the job's own folder"),
        ({"secrets": [{"ref": "a", "path": "../key"}]}, "the job's own folder"),
        ({"mounts": [{"source": "file:///a", "path": "/b"}]}, "cannot be moved"),
        ({"image": "i", "mounts": [{"source": "file:///a:b", "path": "/b"}]}, "commas and colons"),
    ],
)
def test_what_it_cannot_honour_is_refused(fields, words):
    with pytest.raises(InvalidJobError, match=words):
        Slurm().check(spec_of(command=["x"], **fields))


def test_a_value_survives_the_ledger_and_a_folder_has_one_target():
    config = Slurm("p", "/a/b/", "login", containers=False, poll_interval="1m")
    loaded = load_config(dump_config(config))
    assert (loaded.containers, loaded.poll_interval, loaded.target) == (False, 60, config.target)
    assert config.target == Slurm("p", "/a/b", "login").target != Slurm("p", "/a", "login").target
    assert Slurm().target == "slurm/-/-"


@pytest.mark.parametrize(
    ("image", "for_apptainer", "for_pyxis"),
    [
        ("ubuntu:24.04", "docker://ubuntu:24.04", "ubuntu:24.04"),
        ("library/ubuntu", "docker://library/ubuntu", "library/ubuntu"),
        ("example.org/a/b:1", "docker://example.org/a/b:1", "example.org#a/b:1"),
        ("/images/a.b", "/images/a.b", "/images/a.b"),
    ],
)
def test_an_image_is_named_as_each_engine_wants(image, for_apptainer, for_pyxis):
    spec = spec_of(image=image, command=["a b"], gpu=1, mounts=[{"source": "file:///x", "path": "/y"}])
    apptainer, pyxis = (
        shlex.split(containers.command_line(engine, spec, ["a b"], "/w", ["A", "B"]))
        for engine in containers.PROGRAMS
    )
    assert apptainer[-2:] == [for_apptainer, "a b"]
    assert "--nv" in apptainer
    wanted = {f"--container-image={for_pyxis}", "--container-env=A,B", "--container-mounts=./:/jobgrid,/x:/y"}
    assert wanted < set(pyxis)


@pytest.mark.parametrize(
    ("state", "remarks", "cause"),
    [
        ("COMPLETED", "", None),
        ("NODE_FAIL", "", None),
        ("NODE_FAIL", "*** JOB 7 ON n1 CANCELLED AT 2030 DUE TO NODE FAILURE, SEE LOG ***", "node_lost"),
        ("PREEMPTED", "", "preempted"),
        ("OUT_OF_MEMORY", "", "out_of_memory"),
        (None, "error: Detected 1 oom_kill event in StepId=7.batch. Some of the tasks", "out_of_memory"),
        (None, "error: Detected 1 oom_kill event in StepId=77.batch. Some of the tasks", None),
        (None, "*** JOB 7 ON n1 CANCELLED AT 2030 DUE to SIGNAL Terminated ***", "externally_deleted"),
        (None, "*** JOB 7 ON n1 CANCELLED AT 2030 DUE TO TIME LIMIT ***", "timeout"),
    ],
)
def test_exit_0_is_a_success_only_if_slurm_did_not_disturb_the_job(state, remarks, cause):
    record = Record(Claim("5_1", "7", 1.0, "n1"), {0: End("command", 0, 2.0, "")})
    row, manifest = state and Row("5_1", state), Manifest(["a"], [], 1, 10, None)
    assert verdicts.ended(record, row, Remains(b"", remarks), manifest, 3.0).cause == cause


def test_a_record_that_a_file_system_is_slow_to_show_is_awaited_unless_the_wrapper_was_killed():
    rows = [
        Row("1", "COMPLETED"),
        Row("1", "FAILED", wait_status=768),
        Row("1", "FAILED", wait_status=9),
        None,
    ]
    assert [verdicts.expects_more(Record(Claim("1")), row, 1) for row in rows] == [True, True, False, False]

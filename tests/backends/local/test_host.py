"""Jobs that run directly on the machine."""

import os
import signal
import sys

import pytest

from airflow_jobgrid.core.outcome import MAX_RESULT_BYTES
from airflow_jobgrid.core.states import Cause
from tests.backends.driver import eventually
from tests.backends.local.support import is_gone

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a child subreaper")

DAEMON = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    if pid := os.fork():
        print(pid, flush=True)
        os._exit(0)
    os.execve("/bin/sleep", ["sleep", "600"], {} if sys.argv[1] == "nameless" else os.environ)
os.wait()
"""


def with_daemon(then, kind="nameless"):
    """A job that first prints the pid of a daemon that has left its session and ignores SIGTERM."""
    return {"script": f'"$1" -c "$2" {kind}; echo ready; {then}', "args": [sys.executable, DAEMON]}


def first_pid(host, name):
    return int(host.log(name).split()[0])


@linux_only
@pytest.mark.parametrize("kind", ["marked", "nameless"])
def test_a_stop_reaches_a_daemon(host, kind):
    name = host.start(**with_daemon("sleep 600", kind), stop_grace=0.1)
    assert host.stop(name).cause == Cause.CANCELLED
    assert is_gone(first_pid(host, name))


@linux_only
def test_what_a_successful_job_leaves_is_killed_before_its_end_is_told(host):
    outcome, log = host.run(**with_daemon("sleep 600 & echo $!"))
    assert outcome.cause is None
    assert all(is_gone(int(word)) for word in log.split() if word.isdigit())


@linux_only
def test_a_nameless_daemon_lives_as_long_as_any_job_that_may_own_it(host):
    bystander = host.start(script="echo ready; sleep 600")
    owner = host.start(**with_daemon("sleep 600"), stop_grace=0.1)
    host.stop(bystander)
    assert not is_gone(first_pid(host, owner))
    host.stop(owner)
    assert is_gone(first_pid(host, owner))


def test_releasing_a_running_job_kills_it(host):
    name = host.start(script="trap '' TERM; echo $$ ready; sleep 600", stop_grace="1h")
    pid = first_pid(host, name)
    host.release(name)
    eventually(lambda: is_gone(pid))


def test_an_outside_signal_is_named(host):
    name = host.start(script="echo $$ ready; exec sleep 600")
    os.kill(first_pid(host, name), signal.SIGKILL)
    outcome = host.wait(name)
    assert (outcome.cause, outcome.exit_code) == (Cause.EXIT_CODE, 137)
    assert "SIGKILL" in outcome.message


def test_a_timeout_holds_without_a_controller(host):
    name = host.start(script="echo $$ ready; exec sleep 600", timeout=1)
    pid = first_pid(host, name)
    host.backend.close()
    eventually(lambda: is_gone(pid))
    host.take_over()
    assert host.wait(name).cause == Cause.TIMEOUT


@linux_only
def test_memory_that_forks_share_is_counted_once(host):
    program = "import os, time; data = b'x' * 60_000_000; os.fork(); os.fork(); time.sleep(0.4)"
    outcome, _ = host.run(command=[sys.executable, "-c", program], memory="150Mi")
    assert outcome.cause is None


def test_a_job_inherits_only_the_basics(host, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "private")
    host.restart()
    _, log = host.run(command=["env"])
    assert f"PATH={os.environ['PATH']}\n" in log
    assert not [name for name in ("AIRFLOW", "PYTHONPATH=", "JOBGRID_INPUT") if name in log]


def test_a_job_has_no_stdin_and_dies_of_a_broken_pipe(host):
    outcome, _ = host.run(script="cat; yes | true")
    assert outcome.exit_code == 128 + signal.SIGPIPE


def test_each_job_starts_in_an_empty_folder_that_goes_with_its_release(host):
    names = []
    for script in ("ls -A", "ls -A; mkdir d; touch d/file; chmod 500 d", "ls -A"):
        names.append(host.launch(script=script))
        assert (host.wait(names[-1]).cause, host.log(names[-1])) == (None, "")
    assert list(host.state_dir.rglob("file"))
    host.release(*names)
    eventually(lambda: not [files for _, _, files in os.walk(host.state_dir) if "file" in files])


def test_a_given_workdir_is_used_as_it_is(host, tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\ntouch made")
    (tmp_path / "tool").chmod(0o755)
    host.run(command=["./tool"], workdir=str(tmp_path))
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"workdir": "/no/such/folder"}, "/no/such/folder"),
        ({"command": ["/etc/passwd"]}, "Permission denied"),
        ({"env": {"LONG": "x" * 3_000_000}}, "too long"),
        ({"secrets": [{"ref": "absent", "env": "X"}]}, "no Airflow connection 'absent'"),
        ({"secrets": [{"ref": "odd", "env": "X"}], "secret_values": {"odd": "a\0b"}}, "NUL"),
        ({"mounts": [{"source": "file:///no/such", "path": "/no/such"}]}, "/no/such"),
    ],
)
def test_a_job_that_can_never_run_says_why(host, fields, words):
    outcome, _ = host.run(**{"command": ["true"]} | fields)
    assert (outcome.cause, outcome.started_at) == (Cause.INVALID, None)
    assert words in outcome.message


def test_a_job_needs_its_disk_to_be_free(host):
    assert host.run(command=["true"], disk="1Ki")[0].cause is None
    assert host.run(command=["true"], disk="9Pi")[0].cause == Cause.UNSCHEDULABLE


@pytest.mark.parametrize("maker", ["mkfifo", "mkdir"])
def test_a_result_that_is_no_file_is_a_bad_result(host, maker):
    assert host.run(script=f'{maker} "$JOBGRID_RESULT"')[0].cause == Cause.BAD_RESULT


def test_a_huge_result_is_read_only_far_enough_to_refuse_it(host):
    outcome, _ = host.run(script='head -c 5000000 /dev/zero > "$JOBGRID_RESULT"')
    assert (outcome.cause, len(outcome.result)) == (None, MAX_RESULT_BYTES + 1)


def test_a_job_that_takes_the_input_away_does_not_rob_the_next(host):
    for _ in range(2):
        _, log = host.run(script='mv "$JOBGRID_INPUT" mine; wc -c < mine', input="x" * 2_000_000)
        assert int(log) == 2_000_002


@pytest.mark.parametrize("prolog", ["exit 0", "set -- other words", "#!/bin/sh\nfalse\ntrue"])
def test_the_command_follows_any_successful_prolog(host, prolog):
    outcome, log = host.run(prolog=prolog, command=["echo", "it's $ran"])
    assert (outcome.cause, log) == (None, "it's $ran\n")


@pytest.mark.parametrize("prolog", ["exec true", "false; echo on", "set +e; false", "kill -USR1 $$"])
def test_a_prolog_that_does_not_hand_over_is_no_success(host, prolog):
    outcome, log = host.run(prolog=prolog, command=["echo", "ran"])
    assert (outcome.cause, log) == (Cause.EXIT_CODE, "")


def test_a_stop_during_the_prolog_keeps_the_command_from_running(host):
    name = host.start(prolog="trap 'exit 0' TERM; echo ready; sleep 600 & wait", command=["echo", "ran"])
    assert host.stop(name).cause == Cause.CANCELLED
    assert "ran" not in host.log(name)


def test_a_stop_bounds_the_epilog(host):
    name = host.start(command=["true"], epilog="echo ready; sleep 600", stop_grace=0)
    assert host.stop(name).cause == Cause.CANCELLED


def test_a_secret_file_is_private_shared_and_gone_with_its_last_user(host, tmp_path):
    path = tmp_path / "key"
    secret = {"secrets": [{"ref": "db", "path": str(path)}], "secret_values": {"db": "hunter2"}}
    first, second = (host.start(script="echo ready; sleep 600", **secret) for _ in range(2))
    host.stop(first)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("hunter2", 0o600)
    assert "hunter2" not in (host.state_dir / "journal").read_text()
    host.stop(second)
    assert not path.exists()


def test_a_secret_never_overwrites_a_file(host, tmp_path):
    path = tmp_path / "key"
    path.write_text("mine")
    secret = {"secrets": [{"ref": "db", "path": str(path)}], "secret_values": {"db": "hunter2"}}
    assert host.run(command=["true"], **secret)[0].cause == Cause.INVALID
    assert path.read_text() == "mine"

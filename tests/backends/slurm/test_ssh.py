"""Logging in to the lab's real sshd."""

import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from airflow_jobgrid.backends.base import BackendError
from airflow_jobgrid.backends.slurm.ssh import SshShell


@pytest.fixture
def login(slurm_cluster):
    return slurm_cluster.connections["login"]


@pytest.fixture
def stranger(tmp_path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "stranger"], check=True)
    return tmp_path / "stranger"


def greeting(connection, setup=None):
    with closing(SshShell(connection)) as shell:
        shell.start(setup)
        return shell.run("cat", b"hello").output


@pytest.mark.parametrize(
    "words", [slice(0, 3), slice(1, 3), slice(2, 3)], ids=["line", "type and key", "key"]
)
def test_a_host_key_is_taken_as_people_paste_it(login, words):
    host_key = " ".join(Path(login["known_hosts"]).read_text().split()[words])
    assert greeting(login | {"known_hosts": "/dev/null", "host_key": host_key}) == "hello"


def test_known_hosts_may_be_hashed_and_hold_lines_for_others(login, tmp_path):
    (file := tmp_path / "known").write_text(Path(login["known_hosts"]).read_text())
    subprocess.run(["ssh-keygen", "-H", "-f", file], check=True, capture_output=True)
    others = "# note\n\n@cert-authority * ssh-rsa AAAA\nbroken ssh-rsa !\nshort ssh-ed25519 eA==\n"
    file.write_text(others + file.read_text(), newline="\r\n")
    assert greeting(login | {"known_hosts": str(file)}) == "hello"


def test_an_unknown_or_changed_host_key_is_refused_whatever_the_connection_says(login, stranger):
    with pytest.raises(BackendError, match=r"not known\. It offers ssh-ed25519 SHA256:"):
        greeting(login | {"known_hosts": "/dev/null", "no_host_key_check": "true"})
    with pytest.raises(BackendError, match="not the one that is known"):
        greeting(login | {"host_key": stranger.with_suffix(".pub").read_text()})


def test_a_key_may_be_in_the_connection_with_a_passphrase(login, tmp_path):
    (key := tmp_path / "key").write_text(Path(login["key_file"]).read_text())
    key.chmod(0o600)
    subprocess.run(
        ["ssh-keygen", "-p", "-a", "1", "-N", "open sesame", "-f", key], check=True, capture_output=True
    )
    locked = login | {"key_file": "", "private_key": key.read_text().replace("\n", "\r\n")}
    assert greeting(locked | {"private_key_passphrase": "open sesame"}) == "hello"
    with pytest.raises(BackendError, match="private_key_passphrase"):
        greeting(locked)


def test_a_refused_login_is_not_tried_again_at_once(own_cluster, stranger):
    cluster = own_cluster()
    wrong = cluster.connections["login"] | {"key_file": str(stranger)}
    with pytest.raises(BackendError, match="refuses the login"):
        greeting(wrong)
    cluster.lab("stop", "sshd")
    with pytest.raises(BackendError, match="refuses the login"):
        greeting(wrong)


def test_what_setup_prints_is_ignored_unless_it_ends_the_shell(login):
    assert greeting(login, "echo Welcome; cat") == "hello"
    with pytest.raises(BackendError, match="ended: no licence"):
        greeting(login, "echo no licence; exit 1")


def test_one_connection_serves_everything(own_cluster, site_on):
    cluster = own_cluster()
    assert site_on(cluster, ssh_conn_id="login").submit(items=5, command=["echo", "x"]).wait() == [None]
    assert (cluster.logs / "sshd.log").read_text().count("Accepted publickey") == 1

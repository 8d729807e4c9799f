"""A whole backend, small enough to read: each attempt is a folder in a spool, run by a detached process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import psutil

from airflow_jobgrid.backends import base
from airflow_jobgrid.backends.base import Cause, Outcome, Phase, Progress, Unstarted

SHELL = ["bash", "-e", "-o", "pipefail"]


@dataclass(frozen=True, repr=False)
class Spool(base.BackendConfig):
    name: str = "default"

    kind: ClassVar[str] = "spool"
    bound_to_host: ClassVar[bool] = True
    parsers: ClassVar = {**base.BackendConfig.parsers, "name": str}

    @property
    def target(self):
        return f"spool/{self.name}"

    def check(self, spec):
        for field in ("image", "workdir", "gpu", "gpu_type", "disk", "service_account", "mounts"):
            if getattr(spec, field):
                raise self.cannot(field, "Leave it out.")
        if spec.replicas > 1:
            raise self.cannot("replicas", "It runs one process for each job.")
        if not all(spec.is_in_own_folder(secret.path) for secret in spec.secrets if secret.path):
            raise self.cannot("secrets", "Give a relative path.")

    def connect(self, context):
        return SpoolBackend(context)


class SpoolBackend(base.Backend):
    def __init__(self, context):
        self.spool, self.told, self.runners = context.state_dir / "spool", {}, []
        self.spool.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Attempts enter through the lease holder's inbox, so removing older ones stops a late launch.
        self.inbox = context.state_dir / f"inbox-{context.lease_token}"
        for inbox in context.state_dir.glob("inbox-*"):
            if int(inbox.name.removeprefix("inbox-")) <= context.lease_token:
                shutil.rmtree(inbox.rename(inbox.with_name(f"old-{inbox.name}")))
        self.inbox.mkdir(mode=0o700)
        for folder in self.spool.iterdir():
            if not (folder / "claim").is_symlink():  # The last controller died between two steps.
                self.start_runner(folder)

    def launch(self, launches, limits):
        for launch in launches:
            if not (folder := self.spool / launch.name).exists():
                try:
                    write_attempt(launch, self.inbox / launch.name).rename(folder)
                except FileNotFoundError:
                    raise base.BackendError("Another controller has taken over.") from None
                self.start_runner(folder)

    def start_runner(self, folder):
        self.runners = [runner for runner in self.runners if runner.poll() is None]
        command = [sys.executable, __file__]
        self.runners.append(
            subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, start_new_session=True)
        )

    def observe(self, live, wait):
        names = {*live, *(folder.name for folder in self.spool.iterdir())}
        reports = {name: self.report(name, live.get(name)) for name in names}
        news = {name: report for name, report in reports.items() if report != self.told.get(name)}
        self.told = reports
        time.sleep(0 if news else wait)
        return news

    def report(self, name, handle):
        folder = self.spool / name
        if isinstance(told := self.told.get(name), Outcome):
            return told
        if not folder.exists():
            return (
                Outcome(Cause.LOST, time.time(), message="its folder is gone")
                if handle
                else Unstarted.UNKNOWN
            )
        if not (folder / "claim").is_symlink():
            return Progress(Phase.STARTING, name, "its runner is starting")
        is_running = psutil.pid_exists(int(str((folder / "claim").readlink())))  # before looking for its end
        if (folder / "end").exists():
            end = json.loads((folder / "end").read_text())
            result = (folder / "result").read_bytes()
            return Outcome(**end | {"cause": end["cause"] and Cause(end["cause"]), "result": result})
        if is_running:
            return Progress(Phase.RUNNING, name)
        return Outcome(Cause.LOST, time.time(), message="its runner died")

    def stop(self, names):
        for name in names:
            with suppress(FileNotFoundError):
                (self.spool / name / "stop").touch()

    def fetch_logs(self, names):
        logs = {name: self.spool / name / "log" for name in names}
        return {name: log for name, log in logs.items() if log.exists() and log.stat().st_size}

    def release(self, names):
        for name in names:
            shutil.rmtree(self.spool / name, ignore_errors=True)

    def close(self):
        """It holds no connection, and runners go on."""


def write_attempt(launch, folder):
    spec = launch.spec
    folder.mkdir()
    files = {**spec.texts, "result": "", "work/.keep": ""}
    files |= {f"work/{secret.path}": value for secret, value in launch.secrets.items() if secret.path}
    env = launch.variables | spec.env | {s.env: value for s, value in launch.secrets.items() if s.env}
    argv = [*(script(spec, "script") if spec.script else spec.command), *spec.args]
    if spec.prolog:  # In one shell with the command, which so gets what it exports.
        argv = [*SHELL, "-c", '. ../prolog; : >../passed; exec "$@"', "prolog", *argv]
    missing = [secret.ref for secret in spec.secrets if secret not in launch.secrets]
    plan = {"argv": argv, "epilog": spec.epilog and script(spec, "epilog"), "env": env, "missing": missing}
    files["plan"] = json.dumps(
        plan | {"timeout": spec.timeout, "memory": spec.memory, "grace": spec.stop_grace}
    )
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def script(spec, role):
    text = spec.texts[role]
    return [
        *(text[2:].partition("\n")[0].split(maxsplit=1) if text.startswith("#!") else SHELL),
        f"../{role}",
    ]


# The rest is the runner. On a real service, most of it would be the service's work.


def run_attempt():
    try:
        Path("claim").symlink_to(str(os.getpid()))  # Only one runner can create this.
    except FileExistsError:
        return
    plan, started_at = json.loads(Path("plan").read_text()), time.time()
    try:
        cause, code, message = run_steps(plan)
    except OSError as error:
        cause, code, message = Cause.INVALID, None, str(error)
    end = {"cause": cause, "exit_code": code, "message": message, "started_at": started_at}
    Path("draft").write_text(json.dumps(end | {"ended_at": time.time()}))
    Path("draft").rename("end")


def run_steps(plan):
    if plan["missing"]:
        return Cause.INVALID, None, f"there is no connection {plan['missing'][0]!r}"
    cause, code = run_step(plan["argv"], plan, obeys_stops=True)
    message = "its prolog failed" if Path("prolog").exists() and not Path("passed").exists() else None
    if plan["epilog"] and (after := run_step(plan["epilog"], plan, obeys_stops=False))[0] and not cause:
        return *after, "its epilog failed"
    return cause, code, message


def run_step(argv, plan, *, obeys_stops):
    env = {"PATH": os.environ["PATH"], "JOBGRID_RANK": "0", "JOBGRID_REPLICAS": "1", **plan["env"]}
    env |= {"JOBGRID_RESULT": str(Path("result").absolute()), "JOBGRID_INPUT": str(Path("input").absolute())}
    with Path("log").open("ab") as log:
        child = psutil.Popen(argv, cwd="work", env=env, stdout=log, stderr=log, process_group=0)
    cause, deadline = None, time.monotonic() + (plan["timeout"] or float("inf"))
    while not cause and child.poll() is None:
        if not Path("plan").exists() or (obeys_stops and Path("stop").exists()):
            cause = Cause.CANCELLED
        elif time.monotonic() > deadline:
            cause = Cause.TIMEOUT
        elif plan["memory"] and child.memory_info().rss > plan["memory"]:
            cause = Cause.OUT_OF_MEMORY
        time.sleep(0.02)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, psutil.TimeoutExpired):
            os.killpg(child.pid, signal_number)
            child.wait(plan["grace"])
    return (cause, None) if cause else (Cause.EXIT_CODE if child.returncode else None, child.returncode)


if __name__ == "__main__":
    run_attempt()

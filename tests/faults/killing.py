"""Killing the parts of a real Airflow, and bringing them back as a service manager would."""

import signal
from contextlib import suppress

import psutil

from scripts.local_airflow import COMPONENTS, is_alive, wait_until
from tests.support.servers import lab

PARTS = COMPONENTS | {"second-triggerer": COMPONENTS["triggerer"]}


class Killer:
    """Each `kill_` method tells whether it found something to kill."""

    def __init__(self, airflow, folder, port, random):
        self._airflow, self._folder, self._port, self._random = airflow, folder, port, random

    def revive(self):
        for name, arguments in PARTS.items():
            if not self._airflow.process(name):
                self._airflow.start(name, *arguments)

    def kill_controller(self):
        found = [p for name in ("triggerer", "second-triggerer") for p in self._below(name, "controller")]
        # One that is still loading holds no lease, and its death would prove nothing.
        return self._kill_one([process for process in found if process.num_threads() > 4])

    def kill_worker(self):
        workers = self._below("scheduler", "airflow worker -- ")
        return self._kill_one([process for process in workers if "<idle>" not in _title(process)])

    def kill_triggerer(self):
        return self._kill_whole(self._random.choice(["triggerer", "second-triggerer"]))

    def kill_scheduler(self):
        return self._kill_whole("scheduler")

    def kill_database(self):
        pid_file = self._folder / "postgres" / "data" / "postmaster.pid"
        server = psutil.Process(int(pid_file.read_text().split()[0]))
        family = [server, *server.children()]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not any(map(is_alive, family)), "PostgreSQL to die", pause=0.1)
        pid_file.unlink()
        lab("postgres.sh", "up", env={"LAB_DIR": str(self._folder), "LAB_PG_PORT": str(self._port)})
        return True

    def _kill_whole(self, name):
        is_up = bool(self._airflow.process(name))
        self._airflow.stop(name, how=signal.SIGKILL)
        return is_up

    def _kill_one(self, processes):
        with suppress(psutil.NoSuchProcess, IndexError):
            self._random.choice(processes).kill()
            return True
        return False

    def _below(self, name, words):
        with suppress(psutil.NoSuchProcess, AttributeError):
            return [p for p in self._airflow.process(name).children(recursive=True) if words in _title(p)]
        return []


def _title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""

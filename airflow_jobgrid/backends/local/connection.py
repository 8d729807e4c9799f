"""Reaching a pool's shepherd, and starting one if there is none."""

from __future__ import annotations

import os
import selectors
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from airflow_jobgrid.backends.base import BackendError
from airflow_jobgrid.backends.local.layout import Layout
from airflow_jobgrid.backends.local.protocol import VERSION, Channel

_PATIENCE = 30.0

_FOR_JOBS = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")
_FOR_PYTHON = ("PYTHONHOME", "LD_LIBRARY_PATH")
_FOR_ENGINES = (
    *("XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "DBUS_SESSION_BUS_ADDRESS"),
    *("CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF", "CONTAINERS_REGISTRIES_CONF", "REGISTRY_AUTH_FILE"),
    *("DOCKER_CONFIG", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)


class Connection:
    """A controller's line to the shepherd. Every failure is a `BackendError`."""

    def __init__(self, layout: Layout, lease_token: int) -> None:
        self._layout = layout
        self._inbox: list[Any] = []
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                self._greet(lease_token)
                return
            except (ConnectionError, FileNotFoundError) as error:  # none listens, or it is just leaving
                if time.monotonic() > deadline:
                    raise self._error(f"does not answer: {error}") from error
                self._start_shepherd()
            except OSError as error:
                raise self._error(f"cannot be reached: {error}") from error

    def send(self, *message: object) -> None:
        self._channel.send(*message)
        try:
            self._flush()
        except OSError as error:
            raise self._error(f"has gone, or serves another controller: {error}") from error

    def receive(self, wait: float) -> list[Any]:
        """Return the messages that have arrived, waiting up to `wait` seconds for the first."""
        try:
            self._fill_inbox(wait)
        except OSError as error:
            raise self._error(f"has gone, or serves another controller: {error}") from error
        messages, self._inbox = self._inbox, []
        return messages

    def close(self) -> None:
        self._selector.close()
        self._channel.socket.close()

    def _greet(self, lease_token: int) -> None:
        self._channel = Channel(socket.socket(socket.AF_UNIX))
        self._selector = selectors.DefaultSelector()
        try:
            self._selector.register(self._channel.socket, selectors.EVENT_READ)
            with self._layout.socket_address() as address:
                self._channel.socket.connect(address)
            self._channel.send("hello", VERSION, lease_token, _basics())
            self._flush()
            while not self._inbox:
                if not self._selector.select(_PATIENCE):
                    raise TimeoutError("it does not answer")
                self._inbox += self._channel.receive()
            if self._inbox[0][0] == "refused":
                raise self._error(f"refused this controller: {self._inbox[0][1]}")
        except BaseException:
            self.close()
            raise

    def _flush(self) -> None:
        while not self._channel.flush():
            with selectors.DefaultSelector() as selector:
                selector.register(self._channel.socket, selectors.EVENT_WRITE)
                if not selector.select(_PATIENCE):
                    raise TimeoutError("it does not listen")

    def _fill_inbox(self, wait: float) -> None:
        deadline = time.monotonic() + wait
        while self._selector.select(0 if self._inbox else max(0, deadline - time.monotonic())):
            self._inbox += self._channel.receive()

    def _start_shepherd(self) -> None:
        try:
            self._layout.create()
            with self._layout.shepherd_log.open("ab") as log:
                subprocess.run(
                    [sys.executable, "-P", "-Xutf8", "-m", f"{__package__}.shepherd", self._layout.root],
                    env=shepherd_environment(),
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    timeout=_PATIENCE,
                    check=True,
                )
        except (OSError, subprocess.SubprocessError) as error:
            raise self._error(f"could not start: {error}") from error

    def _error(self, what: str) -> BackendError:
        log = self._layout.shepherd_log
        return BackendError(f"The local pool's shepherd process {what.rstrip('.')}. Its log is {log}.")


def _own(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _basics() -> dict[str, str]:
    return {"PATH": os.defpath, **_own(*_FOR_JOBS)}


def shepherd_environment() -> dict[str, str]:
    env = {**_basics(), **_own(*_FOR_PYTHON, *_FOR_ENGINES)}
    env["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    # An engine on another host could not see the files that containers are given.
    if os.environ.get("DOCKER_HOST", "").startswith("unix://"):
        env |= _own("DOCKER_HOST")
    return env

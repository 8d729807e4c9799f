"""What the client and the shepherd say to each other: one JSON list a line, led by its kind.

| To the shepherd                       | To the client                                     |
|---------------------------------------|---------------------------------------------------|
| `hello`, version, lease token, basics | `news`, an `End` by name, a `Status` by name      |
| `text`, id, content                   | `refused`, why                                    |
| `forget_texts`                        |                                                   |
| `launch`, limits, `Plan`s, `Order`s   | The answer to `hello` is news of every attempt    |
| `stop`, names                         | that has not been released.                       |
| `release`, names                      |                                                   |
"""

from __future__ import annotations

import json
import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

VERSION = 1
WITHDRAWN = "withdrawn"

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Plan(NamedTuple):
    """What the attempts of one description have in common. Units are those of `JobSpec`."""

    request: Sequence[int]
    command: Sequence[str]
    args: Sequence[str]
    texts: Mapping[str, int]  # the ids of its script, prolog, epilog and input, which are sent only once
    env: Mapping[str, str]
    workdir: str | None
    replicas: int
    cpu: int | None
    memory: int | None
    gpu: int
    disk: int | None
    timeout: float | None
    stop_grace: float
    image: str | None  # None runs on the host, which has no use for the fields below
    mounts: Sequence[tuple[str, str, bool]]  # host folder, path, read-only
    labels: Mapping[str, str]
    container_options: Sequence[str]


class Order(NamedTuple):
    """One attempt to run."""

    name: str
    plan: int  # a position among the plans of the same message
    variables: Mapping[str, str]
    secret_variables: Mapping[str, str]
    secret_files: Mapping[str, str]
    flaw: str | None  # why it can never run


class Status(NamedTuple):
    """An attempt that has had its turn and has not ended."""

    phase: str
    reason: str | None = None
    started_at: float | None = None


class End(NamedTuple):
    """How an attempt ended. Its result and output stay in their files."""

    cause: str | None  # a `Cause`, `WITHDRAWN`, or None for success
    ended_at: float
    started_at: float | None = None
    exit_code: int | None = None
    message: str | None = None
    result_size: int = 0
    has_output: bool = False


def encode(*message: object) -> bytes:
    return f"{_to_json(message)}\n".encode()


class Channel:
    """Messages over a socket that never blocks."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._received = bytearray()
        self._unsent = bytearray()

    def send(self, *message: object) -> None:
        self._unsent += encode(*message)

    def flush(self) -> bool:
        """Write as much as the socket takes, and return whether that was everything."""
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            return False
        return True

    def receive(self) -> list[Any]:
        """Return the messages that have arrived whole. Raise `ConnectionError` once no more can."""
        try:
            data = self.socket.recv(2**18)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError("the connection was closed")
        self._received += data
        if b"\n" not in data:
            return []
        *lines, self._received = self._received.split(b"\n")
        return [json.loads(line) for line in lines]

"""Airflow's connections, as the flat mappings that the lower layers take."""

from __future__ import annotations

import json
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException, ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import ErrorResponse, GetConnection

Lookup = Callable[[str], Mapping[str, str] | None]

_CACHE_SECONDS = 60


def flatten(connection: Any) -> dict[str, str]:
    own = {
        name: getattr(connection, name) for name in ("host", "port", "login", "password", "schema", "extra")
    }
    found = {**connection.extra_dejson, **{name: value for name, value in own.items() if value}}
    found |= {"conn_type": connection.conn_type, "uri": connection.get_uri()}
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in found.items()
        if value is not None
    }


def sdk_connection(conn_id: str) -> Mapping[str, str] | None:
    connection = connection_if_any(conn_id)
    return None if connection is None else flatten(connection)


def connection_if_any(conn_id: str) -> Any:
    """Look a connection up, and raise if the API server is down, since absence picks a default."""
    try:
        return Connection.get(conn_id)
    except AirflowNotFoundException:
        # The SDK says the same when the API server is down. Asking directly raises in that case.
        if (supervisor := getattr(task_runner, "SUPERVISOR_COMMS", None)) is None:
            return None
        reply = supervisor.send(GetConnection(conn_id=conn_id))
        if isinstance(reply, ErrorResponse) and reply.error is ErrorType.CONNECTION_NOT_FOUND:
            return None
    return Connection.get(conn_id)


def let_hooks_read_the_database() -> None:
    """In a command, hooks miss the connections in Airflow's database. Its own commands do this too."""
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"


class CachedLookup:
    """Remembers connections for a minute, since each lookup in a triggerer crosses its event loop."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._known: dict[str, tuple[float, Mapping[str, str] | None]] = {}
        self._locks: dict[str, threading.Lock] = {}

    def get(self, conn_id: str) -> Mapping[str, str] | None:
        with self._locks.setdefault(conn_id, threading.Lock()):
            found_at, known = self._known.get(conn_id, (-math.inf, None))
            if time.monotonic() - found_at < _CACHE_SECONDS:
                return known
            # An outage raises, or looks like absence. Neither may stop a wait that was working.
            try:
                found = self._lookup(conn_id)
            except Exception as error:
                if known is None or isinstance(error, PermissionError):
                    raise
                found = None
            return self._remember(conn_id, found or known)

    def refresh(self, conn_id: str) -> Mapping[str, str] | None:
        return self._remember(conn_id, self._lookup(conn_id))

    def _remember(self, conn_id: str, found: Mapping[str, str] | None) -> Mapping[str, str] | None:
        self._known[conn_id] = (time.monotonic(), found)
        return found

"""Airflow's connections, as the flat mappings that the lower layers take."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

Lookup = Callable[[str], Mapping[str, str] | None]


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
    """Look a connection up as any hook does."""
    try:
        return flatten(BaseHook.get_connection(conn_id))
    except AirflowNotFoundException:
        return None


def let_hooks_read_the_database() -> None:
    """In a command, hooks miss the connections in Airflow's database. Its own commands do this too."""
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"

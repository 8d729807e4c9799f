"""The values of secrets that live in Airflow's connections. They stay in memory."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping

from airflow_jobgrid.controller.surroundings import Surroundings
from airflow_jobgrid.core.errors import InvalidJobError, suggest
from airflow_jobgrid.core.masking import Mask
from airflow_jobgrid.core.spec import JobSpec, SecretRef

# Long enough that an array's jobs share a lookup, short enough that a changed password is seen.
_FRESH_SECONDS = 5
_DEFAULT_FIELD = "password"
_NO_MASK = Mask()


class Secrets:
    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._connections: dict[str, tuple[float, Mapping[str, str] | None]] = {}
        self._seen: dict[SecretRef, set[str]] = defaultdict(set)

    def resolve(self, spec: JobSpec) -> dict[SecretRef, str]:
        """Return the values of those secrets that name a connection. The rest are the backend's own."""
        values = {}
        for secret in spec.secrets:
            if (value := self._look_up(secret)) is not None:
                values[secret] = value
            elif (fields := self._connection(secret.ref)) is not None:
                key = secret.key or _DEFAULT_FIELD
                raise InvalidJobError(f"the connection {secret.ref!r} has no {key!r}. {suggest(key, fields)}")
        return values

    def mask(self, spec: JobSpec) -> Mask:
        """Return a mask for every value that a job's secrets have had, since it may hold an older one."""
        for secret in spec.secrets:
            self._look_up(secret)
        return Mask(v for secret in spec.secrets for v in self._seen[secret]) if spec.secrets else _NO_MASK

    def _look_up(self, secret: SecretRef) -> str | None:
        value = (self._connection(secret.ref) or {}).get(secret.key or _DEFAULT_FIELD)
        if value is not None:
            self._seen[secret].add(value)
        return value

    def _connection(self, conn_id: str) -> Mapping[str, str] | None:
        cached = self._connections.get(conn_id)
        if cached is None or time.monotonic() > cached[0] + _FRESH_SECONDS:
            fields = self._surroundings.connection(conn_id)
            cached = self._connections[conn_id] = time.monotonic(), fields
        return cached[1]

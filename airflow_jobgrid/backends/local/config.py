"""The value that DAGs use to choose the local pool."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from airflow_jobgrid.backends.base import Backend, BackendConfig, BackendContext
from airflow_jobgrid.core import fields
from airflow_jobgrid.core.spec import JobSpec


@dataclass(frozen=True, repr=False)
class LocalPool(BackendConfig):
    """Run jobs as processes on the machine of the controller.

    :param name: Pools of one name share their capacity.
    :param containers: With False, a job's `image` is ignored and its command runs on the host.
    """

    name: str = "default"
    containers: bool = True

    kind: ClassVar[str] = "local"
    bound_to_host: ClassVar[bool] = True
    parsers: ClassVar[Mapping[str, fields.Parser]] = {
        **BackendConfig.parsers,
        "name": fields.matching(r"[A-Za-z0-9][\w.-]{0,62}", "Use up to 63 letters, digits, dots and dashes."),
        "containers": fields.flag,
    }

    @property
    def target(self) -> str:
        return f"local/{self.name}"

    def check(self, spec: JobSpec) -> None:
        pass

    def connect(self, context: BackendContext) -> Backend:
        raise NotImplementedError

"""The options of `sbatch` that a job's description asks for."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_jobgrid.core.spec import JobSpec

if TYPE_CHECKING:
    from airflow_jobgrid.backends.slurm.config import Slurm

_MOST_LABEL_BYTES = 500  # A comment holds 1,024, and also names the task.
_MOST_NAME_BYTES = 155
_LONG_OPTION = re.compile(r"[a-z][a-z0-9-]+")
# With any of these changed, we could not find a job, read its log, or be sure that it runs once.
_RESERVED = frozenset(
    {"array", "chdir", "clusters", "error", "export", "export-file", "input", "job-name", "no-requeue"}
    | {"open-mode", "output", "parsable", "quiet", "requeue", "test-only", "wait", "wrap"}
)


def for_job(config: Slurm, spec: JobSpec, owner: Mapping[str, str]) -> list[str]:
    if len(json.dumps(spec.labels)) > _MOST_LABEL_BYTES:
        raise config.cannot("labels", f"They go into the job's comment. Keep to {_MOST_LABEL_BYTES} bytes.")
    names = {key: _shortened(value) for key, value in owner.items()}
    settings: dict[str, Any] = {
        "partition": config.partition,
        "account": config.account,
        "qos": config.qos,
        "constraint": config.constraint,
        "reservation": config.reservation,
        "nodes": spec.replicas,
        "ntasks-per-node": 1,
        "cpus-per-task": spec.cpu and math.ceil(spec.cpu / 1000),
        "mem": _mebibytes(spec.memory),
        "tmp": _mebibytes(spec.disk),
        "gres": ":".join(filter(None, ("gpu", spec.gpu_type, str(spec.gpu)))) if spec.gpu else None,
        # Not padded for the epilog: a timeout that equals the partition's limit must still fit.
        "time": spec.timeout and math.ceil(spec.timeout / 60),
        "comment": json.dumps({**spec.labels, **names}),
    }
    overrides = {**_overrides(config, config.overrides), **_overrides(config, spec.overrides.get("slurm"))}
    if "ntasks" in overrides:
        del settings["ntasks-per-node"]
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in (settings | overrides).items()
        if value is not None and value is not False
    ]


def _shortened(name: str) -> str:
    while len(json.dumps(name)) > _MOST_NAME_BYTES:
        name = name[:-1]
    return name


def _mebibytes(size: int | None) -> str | None:
    return f"{math.ceil(size / 2**20)}M" if size else None


def _overrides(config: Slurm, given: object) -> dict[str, Any]:
    advice = 'Give long options of sbatch, such as {"mail-type": "FAIL", "exclusive": True}.'
    if not isinstance(given := given or {}, Mapping):
        raise config.cannot("overrides", advice)
    found = {str(name).removeprefix("--").replace("_", "-"): value for name, value in given.items()}
    for name, value in found.items():
        if not _LONG_OPTION.fullmatch(name) or isinstance(value, Mapping | list):
            raise config.cannot("overrides", f"{name}={value!r} will not do. {advice}")
        if any(reserved.startswith(name) for reserved in _RESERVED):  # sbatch takes abbreviations
            raise config.cannot("overrides", f"--{name} is for jobgrid to set. Leave it out.")
    return found

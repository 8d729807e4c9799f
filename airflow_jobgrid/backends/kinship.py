"""Which launches can be tasks of one native array."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from airflow_jobgrid.backends.base import Launch


def kin_of(launch: Launch) -> Hashable:
    """Return a value that is equal for launches which differ only in their variables and arguments."""
    spec = launch.spec
    if spec.replicas > 1:
        return launch.name
    # The texts are the same objects for a whole array, so hashing them costs nothing after the first.
    rest = dataclasses.replace(
        spec, command=bool(spec.command) * ["-"], args=(), env={}, input=None, script=None
    )
    return launch.submission_id, spec.input, spec.script, repr(rest), tuple(launch.secrets.values())

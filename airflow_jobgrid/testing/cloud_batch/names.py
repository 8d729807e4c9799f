"""Resource names. A project is addressed by id or by number, and Batch answers with the number."""

from __future__ import annotations

import re
import zlib

from airflow_jobgrid.testing.cloud_batch.wire import invalid

PROJECT = "projects/*"
LOCATION = f"{PROJECT}/locations/*"
OPERATION = f"{LOCATION}/operations/*"
JOB = f"{LOCATION}/jobs/*"
GROUP = f"{JOB}/taskGroups/*"
TASK = f"{GROUP}/tasks/*"


def numbered(name: str, form: str) -> str:
    """The name, which must have this form, with its project's number."""
    if not re.fullmatch(form.replace("*", "[^/]+"), name):
        raise invalid(f"'{name}' is not of the form {form}")
    parts = name.split("/")
    if not parts[1].isdecimal():
        parts[1] = str(10**11 + zlib.crc32(parts[1].encode()))
    return "/".join(parts)

"""The filters of the list calls. Whatever is not known to work at Google is refused."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from google.cloud import batch_v1
from google.protobuf.timestamp_pb2 import Timestamp

from airflow_jobgrid.testing.cloud_batch.wire import invalid, require

_JOB_TERM = r'(labels\.[\w-]+|status\.state)\s*=\s*("[^"]*"|[\w-]+)'
_JOB_CHOICE = rf"{_JOB_TERM}(?:\s+OR\s+{_JOB_TERM})*"
_JOB_CLAUSE = re.compile(rf"{_JOB_CHOICE}|\(\s*{_JOB_CHOICE}\s*\)")
_LOG_CLAUSE = re.compile(
    r'logName\s*=\s*"(?P<log>[^"]*)"'
    r'|labels\.(?P<label>\w+)\s*=\s*(?P<values>"[^"]*"|\(\s*"[^"]*"(?:\s+OR\s+"[^"]*")*\s*\))'
    r'|(?P<clock>timestamp|receiveTimestamp)\s*>=\s*"(?P<time>[^"]*)"'
)
_AND = re.compile(r"\s+AND\s+(?=\S)|\Z")


def _clauses(text: str, clause: re.Pattern[str]) -> Iterator[re.Match[str]]:
    text, position = text.strip(), 0
    while position < len(text):
        found = clause.match(text, position)
        joint = _AND.match(text, found.end()) if found else None
        if not (found and joint):
            raise invalid(f"Unsupported filter, at: {text[position : position + 100]}")
        yield found
        position = joint.end()


class JobFilter:
    """As in all of Google's list filters, OR binds more tightly than AND."""

    def __init__(self, text: str) -> None:
        self._clauses = [
            {(key, value.strip('"')) for key, value in re.findall(_JOB_TERM, clause[0])}
            for clause in _clauses(text, _JOB_CLAUSE)
        ]
        for key, value in set().union(*self._clauses):
            is_state = value in batch_v1.JobStatus.State.__members__
            require(key != "status.state" or is_state, f"'{value}' is not a job state")

    def accepts(self, state: str, labels: dict[str, str]) -> bool:
        facts = {("status.state", state), *((f"labels.{key}", value) for key, value in labels.items())}
        return all(clause & facts for clause in self._clauses)


def task_state(text: str) -> str | None:
    if not text.strip():
        return None
    found = re.fullmatch(r'\s*State\s*=\s*("?)(\w+)\1\s*', text)
    if not found or found[2] not in batch_v1.TaskStatus.State.__members__:
        raise invalid(f"Unsupported filter: {text}")
    return found[2]


@dataclass
class LogFilter:
    log_names: set[str] = field(default_factory=set)
    labels: list[tuple[str, set[str]]] = field(default_factory=list)
    written_from: int = 0  # nanoseconds
    received_from: int = 0


def log_filter(text: str) -> LogFilter:
    require(len(text) <= 20_000, "The filter is longer than 20,000 characters")
    wanted = LogFilter()
    for clause in _clauses(text, _LOG_CLAUSE):
        if clause["label"]:
            wanted.labels.append((clause["label"], set(re.findall(r'"([^"]*)"', clause["values"]))))
        elif clause["clock"] == "timestamp":
            wanted.written_from = max(wanted.written_from, _nanoseconds(clause["time"]))
        elif clause["clock"]:
            wanted.received_from = max(wanted.received_from, _nanoseconds(clause["time"]))
        else:
            wanted.log_names.add(clause["log"])
    return wanted


def _nanoseconds(text: str) -> int:
    moment = Timestamp()
    try:
        moment.FromJsonString(text)
    except ValueError:
        raise invalid(f"'{text}' is not an RFC 3339 time") from None
    return moment.ToNanoseconds()

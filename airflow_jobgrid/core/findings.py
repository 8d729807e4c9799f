"""What `airflow jobgrid doctor` reports."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from airflow_jobgrid.core.errors import JobGridError


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"  # jobs can run, but someone should look
    FAILED = "failed"


class Finding(NamedTuple):
    status: Status
    message: str
    fix: str | None = None

    @classmethod
    def ok(cls, message: str) -> Finding:
        return cls(Status.OK, message)

    @classmethod
    def warning(cls, message: str, fix: str) -> Finding:
        return cls(Status.WARNING, message, fix)

    @classmethod
    def failed(cls, message: str, fix: str) -> Finding:
        return cls(Status.FAILED, message, fix)

    @classmethod
    def of_error(cls, error: Exception, usual_fix: str) -> Finding:
        """Our own errors end in their fix. Of others only the kind shows, since they can quote a secret."""
        if not isinstance(error, JobGridError):
            kind = type(getattr(error, "orig", None) or error).__name__
            return cls.failed(f"The check ended in {kind}.", usual_fix)
        cause, _, fix = str(error).rpartition(". ")
        return cls.failed(f"{cause}.", fix) if cause else cls.failed(fix, usual_fix)

    def as_warning(self) -> Finding:
        return self._replace(status=Status.WARNING) if self.status is Status.FAILED else self

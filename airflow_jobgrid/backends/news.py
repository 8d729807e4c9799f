"""The reports that `observe` has yet to return, for backends that work out a report at every look."""

from __future__ import annotations

from airflow_jobgrid.backends.base import Report


class News:
    def __init__(self) -> None:
        self._latest: dict[str, Report] = {}
        self._untold: dict[str, Report] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._latest

    def latest(self, name: str) -> Report | None:
        return self._latest.get(name)

    def tell(self, name: str, report: Report) -> None:
        if report != self._latest.get(name):
            self._untold[name] = self._latest[name] = report

    def take(self) -> dict[str, Report]:
        untold, self._untold = self._untold, {}
        return untold

    def forget(self, name: str) -> None:
        self._latest.pop(name, None)
        self._untold.pop(name, None)

"""What those who wait ask of a folder. Equal questions are answered once."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_jobgrid.markers.reading import Folder, Reading, read, status_of
from airflow_jobgrid.markers.rules import Rules
from airflow_jobgrid.markers.watermark import Ending


@dataclass(frozen=True)
class Outcome:
    """How a job ended, or else only its status, which takes fewer requests."""

    rules: Rules

    def __call__(self, folder: Folder) -> Reading | str:
        status, ended_at = status_of(folder, self.rules)
        return status if ended_at is None else read(folder, self.rules)


@dataclass(frozen=True)
class Endings:
    """The jobs that have ended, oldest first: the folder's own, or those of its subfolders."""

    rules: Rules
    of_children: bool
    statuses: frozenset[str]

    def __call__(self, folder: Folder) -> list[Ending]:
        outcomes = map(Outcome(self.rules), folder.children if self.of_children else [folder])
        ended = (each for each in outcomes if isinstance(each, Reading) and each.status in self.statuses)
        return sorted(map(Ending.of, ended), key=lambda ending: ending.mark)

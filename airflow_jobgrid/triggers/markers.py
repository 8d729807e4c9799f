"""Waiting for status markers, for a sensor or as an asset's watcher."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import Any, TypeVar

from airflow_jobgrid.core import fields
from airflow_jobgrid.core.errors import InvalidJobError, suggest
from airflow_jobgrid.core.quantities import parse_duration
from airflow_jobgrid.execution.marker_polling import PrefixPoll
from airflow_jobgrid.hosting.connections import sdk_connection
from airflow_jobgrid.hosting.marker_stores import open_store
from airflow_jobgrid.markers import layout
from airflow_jobgrid.markers.questions import Endings, Outcome
from airflow_jobgrid.markers.reading import Folder, Reading, shown_time
from airflow_jobgrid.markers.rules import Rules
from airflow_jobgrid.markers.stores import StoreUnreachableError
from airflow_jobgrid.markers.urls import locate
from airflow_jobgrid.markers.watermark import Ending, Watermark
from airflow_jobgrid.triggers.base import ConditionTrigger, Found, Step

T = TypeVar("T")

POKE_SECONDS = 5.0


class StatusMarkerTrigger(ConditionTrigger):
    """Fires when the job at `url` has ended, and as an asset's watcher each time that it ends anew.

    The other arguments are those of `StatusMarkerSensor`, without templates.

    :param children: Watch each folder directly below `url` as a job of its own.
    :param statuses: Fire only for these terminal statuses, such as `["succeeded"]`.
    """

    def __init__(
        self,
        url: str,
        *,
        conn_id: str | None = None,
        kind: layout.Kind | None = None,
        success: str | None = None,
        failure: str | None = None,
        newer_than: datetime | str | float | None = None,
        liveness_timeout: timedelta | str | float | None = None,
        children: bool = False,
        statuses: Collection[str] | None = None,
        poke_interval: timedelta | str | float = POKE_SECONDS,
        deadline: float | None = None,
    ) -> None:
        super().__init__(deadline)
        if any(map(fields.is_pending, (url, conn_id, success, failure))):
            raise InvalidJobError(
                "A watcher renders no templates. To follow folders such as dates, "
                "give their parent as url, with children=True."
            )
        location = locate(url, conn_id)
        self.url = location.url
        self.rules = Rules.checked(
            location.path,
            kind=kind,
            success=success,
            failure=failure,
            newer_than=newer_than,
            liveness_timeout=liveness_timeout,
        )
        self.children = fields.flag(children)
        self.statuses = None if statuses is None else _check_statuses(statuses, self.rules)
        self.poke_interval = parse_duration(poke_interval)
        self._last_said: str | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def arguments(self) -> dict[str, Any]:
        return {
            "url": self.url,
            **self.rules._asdict(),
            "children": self.children or None,
            "statuses": self.statuses,
            "poke_interval": self.poke_interval,
        }

    def look(self) -> Found | None:
        try:
            return self._found(self._first_end(Folder(open_store(self.url, sdk_connection))))
        except StoreUnreachableError as outage:
            self._report(outage)
            return None

    async def wait(self) -> Found:
        async with aclosing(self._answers(self._first_end)) as answers:
            while (found := self._found(await anext(answers))) is None:
                pass
            return found

    async def watch(self, watermark: Any) -> AsyncGenerator[Step, None]:
        if watermark is None:
            # A parent's history would start a run for every job there ever was. S3 rounds times down.
            skips_history = self.children and self.rules.newer_than is None
            watermark = Watermark.starting_at(math.floor(time.time()) if skips_history else 0).to_json()
            yield Step([], watermark)
        reported = Watermark.from_json(watermark)
        async with aclosing(self._answers(self._endings)) as answers:
            async for endings in answers:
                self._say(f"Watching {self.url}")
                while ending := reported.first_new(endings):
                    reported = reported.after(ending)
                    yield Step([ending.reading.as_row()], reported.to_json())

    @property
    def _endings(self) -> Endings:
        return Endings(self.rules, self.children, frozenset(self.statuses or self.rules.terminal_statuses))

    @property
    def _first_end(self) -> Callable[[Folder], Reading | str | list[Ending]]:
        return self._endings if self.children or self.statuses else Outcome(self.rules)

    async def _answers(self, question: Callable[[Folder], T]) -> AsyncGenerator[T, None]:
        async with aclosing(
            PrefixPoll.answers(self.url, question, self.poke_interval, self.deadline)
        ) as polls:
            async for answer in polls:
                if isinstance(answer, StoreUnreachableError):
                    self._report(answer)
                else:
                    yield answer

    def _found(self, answer: Reading | str | list[Ending]) -> Found | None:
        if isinstance(answer, list):
            answer = answer[0].reading if answer else layout.UNKNOWN
        if isinstance(answer, Reading):
            return answer.as_row()
        wanted = " or ".join(self.rules.statuses_by_marker) if self.rules.success else "a terminal marker"
        age = "" if self.rules.newer_than is None else f" newer than {shown_time(self.rules.newer_than)}"
        status = "" if answer == layout.UNKNOWN else f"; the job is {answer}"
        self._say(f"Waiting for {wanted}{age} at {self.url}{status}")
        return None

    def _say(self, line: str) -> None:
        if line != self._last_said:
            self._last_said = line
            self.log.info("%s", line)

    def _report(self, outage: StoreUnreachableError) -> None:
        if self._last_said != "outage":  # Not its text, which varies within one outage.
            self._last_said = "outage"
            self.log.warning("Waiting for the store to answer. %s", outage)


def _check_statuses(statuses: Collection[str], rules: Rules) -> list[str]:
    wanted = sorted({statuses} if isinstance(statuses, str) else set(map(str, statuses)))
    for status in wanted or [""]:
        if status not in rules.terminal_statuses:
            raise InvalidJobError(
                f"statuses: {status!r} is not a terminal status. {suggest(status, rules.terminal_statuses)}"
            )
    return wanted

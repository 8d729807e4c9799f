"""Following one kind of object: a list, then a watch that is resumed for as long as it can be."""

from __future__ import annotations

import json
import random
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import NamedTuple

from airflow_jobgrid.backends.kubernetes.api import Api, ApiError
from airflow_jobgrid.backends.kubernetes.pods import Json

_WATCH_SECONDS = 300
_EXPIRED = 410


class Change(NamedTuple):
    resource: str
    kind: str  # ADDED, MODIFIED or DELETED with one object; LISTED with all that there are
    objects: list[Json]


class Watch:
    def __init__(self, api: Api, resource: str, inbox: SimpleQueue[Change], **selector: str) -> None:
        self._api = api
        self._resource = resource
        self._inbox = inbox
        self._selector: Json = selector
        self.failure: Exception | None = None  # once set, what the inbox has told is out of date
        self._version = self._list()
        threading.Thread(target=self._run, name=f"jobgrid watch of {resource}", daemon=True).start()

    def _run(self) -> None:
        try:
            while not self._api.closed.is_set():
                self._watch_until_dropped()
                self._api.closed.wait(random.uniform(0.1, 0.3))
        except Exception as error:
            self.failure = error

    def _watch_until_dropped(self) -> None:
        is_connected = False
        try:
            for line in self._lines():
                is_connected = True
                if line:
                    self._take(json.loads(line))
        except ApiError as error:
            if error.status == _EXPIRED:
                self._version = self._list()
            elif not (is_connected and error.is_transient):
                raise

    def _lines(self) -> Iterator[bytes]:
        query = {"resourceVersion": self._version, "timeoutSeconds": _WATCH_SECONDS, **self._selector}
        rest = b""
        for data in self._api.stream(
            self._resource, silence=_WATCH_SECONDS + 30, watch="true", allowWatchBookmarks="true", **query
        ):
            *lines, rest = (rest + data).split(b"\n")
            yield from lines or [b""]

    def _take(self, event: Json) -> None:
        changed = event["object"]
        if event["type"] == "ERROR":
            raise ApiError(changed.get("code", 500), changed.get("message", "the watch failed"))
        self._version = changed["metadata"]["resourceVersion"]
        if event["type"] != "BOOKMARK":
            self._inbox.put(Change(self._resource, event["type"], [_lean(changed)]))

    def _list(self) -> str:
        objects: list[Json] = []
        for page in self._api.pages("GET", self._resource, **self._selector):
            objects += map(_lean, page["items"])
        self._inbox.put(Change(self._resource, "LISTED", objects))
        return str(page["metadata"]["resourceVersion"])


def _lean(manifest: Json) -> Json:
    manifest["metadata"].pop("managedFields", None)
    return manifest

"""Pages of a list. A token names the last item sent, so that changes between calls shift nothing."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from airflow_jobgrid.testing.cloud_batch.wire import Message, invalid, require

T = TypeVar("T")


class Page:
    def __init__(self, request: Message, scope: str, default: int = 100, most: int = 500) -> None:
        require(request.page_size >= 0, "page_size must not be negative")
        self._size = min(request.page_size or default, most)
        self._query = str(zlib.crc32(f"{scope} {request.filter}".encode()))
        self.after = self._read(request.page_token) if request.page_token else None

    def _read(self, token: str) -> str:
        try:
            query, key = base64.urlsafe_b64decode(token).decode().split(" ")
        except ValueError:
            raise invalid("page_token is malformed") from None
        require(query == self._query, "page_token belongs to a request with other parameters")
        return key

    def take(self, rest: Iterable[tuple[object, T]]) -> tuple[list[T], str]:
        """This page and the token of the next, from the keys and items that follow `after`."""
        found = list(islice(rest, self._size + 1))
        items = [item for _, item in found[: self._size]]
        if len(found) <= self._size:
            return items, ""
        return items, base64.urlsafe_b64encode(f"{self._query} {found[-2][0]}".encode()).decode()

"""JSON, JSON Lines and plain lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from airflow_jobgrid.core import fields
from airflow_jobgrid.core.sheets.decoding import at_line

_NOT_SPACE = re.compile(r"\S")


class _UnreadableError(Exception):
    def __init__(self, problem: str, pattern: str) -> None:
        self.problem, self.pattern = problem, pattern


def read_lines(text: str, *, is_stated: bool) -> list[str]:
    numbered = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if numbered and not is_stated:
        for number, line in numbered:
            if "\t" in line:
                raise at_line(number, 'it has a tab. Say format="tsv" for a table, or format="lines".')
            if line.startswith("#"):
                raise at_line(number, 'it may be a comment. Remove it, or say format="lines" to keep it.')
    return [line for _, line in numbered]


def read_json(text: str, *, by_line: bool) -> list[Any]:
    values = list(_values(text))
    if len(values) != 1:
        if not (values or by_line):
            raise at_line(1, "it is empty. Write [] for no items.")
        return [value for _, value in values]
    start, only = values[0]
    line = text.count("\n", 0, start) + 1
    if not by_line and isinstance(only, list):
        return only
    if by_line and not isinstance(only, list):
        return [only]
    if by_line:
        raise at_line(line, 'its one value is a list. Say format="json" if those are the items, or add [ ].')
    raise at_line(line, f"it holds {fields.brief(only)}, not a list. Put the items in [ ] at the top.")


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield one value after another, each with its place."""
    decoder = json.JSONDecoder(object_pairs_hook=_mapping, parse_constant=_refuse_constant)
    end = 0
    while first := _NOT_SPACE.search(text, end):
        start = first.start()
        if end and "\n" not in text[end:start]:
            raise at_line(
                text.count("\n", 0, start) + 1, "more follows a whole value. Write one on each line."
            )
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise at_line(error.lineno, f"it is not JSON: {error.msg} at column {error.colno}.") from None
        except _UnreadableError as error:
            place = re.compile(error.pattern).search(text, start)
            raise at_line(text.count("\n", 0, place.end() if place else start) + 1, error.problem) from None
        except (RecursionError, ValueError):
            raise at_line(text.count("\n", 0, start) + 1, "a value is too deep or too long.") from None
        yield start, value


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            name = re.escape(json.dumps(key, ensure_ascii=False))
            pattern = rf"{name}\s*:[^{{}}]*?{name}\s*:"
            raise _UnreadableError(f"a mapping has the key {key!r} twice. Remove one.", pattern)
        found[key] = value
    return found


def _refuse_constant(name: str) -> None:
    raise _UnreadableError(f"{name} is not JSON. Write null, or put it in quotes.", rf'(?<!["\w]){name}\b')

"""Finding a table's header among its first rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from airflow_jobgrid.core.sheets.decoding import at_line
from airflow_jobgrid.core.sheets.rows import Row

_LIKE_A_VALUE = re.compile(r"[-+]?\d[\d.,:/T -]*")
_LIKE_DATA = re.compile(rf"{_LIKE_A_VALUE.pattern}|(?=.*(\d|/|\w\.\w))\S+")  # or an id, or a path
_SAY_WHICH = "Give the header's line as header_line=, or columns=[...] if there is none."


def find_header(rows: Sequence[Row]) -> int:
    """Return the position of the first row that names every column in use from there on."""
    used: set[int] = set()
    complete = []
    for position in reversed(range(len(rows))):
        used.update(filled := rows[position].filled)
        if len(filled) == len(used):
            complete.append(position)
    position = complete.pop()
    # A comment may happen to have as many cells as the table.
    below = next(
        (p for p in [position, *reversed(complete)] if not rows[p].cells[0].startswith("# ")), position
    )
    if below != position and _has_names_over_values(rows[below:]):
        position = below
    _check_titles(rows, position)
    _check_names(rows[position:])
    return position


def check_distinct(header: Row) -> None:
    names = Counter(filter(None, header.names))
    for name, count in names.items():
        if count > 1:
            raise at_line(header.line, f"{count} columns are named {name!r}. Give each its own name.")


def _check_titles(rows: Sequence[Row], position: int) -> None:
    """What is directly above the header must be plainly a title, or it may be the real header."""
    header = rows[position]
    for above in reversed(range(position)):
        title = rows[above]
        # One row of several cells could be a header that is too short, blank row or not.
        may_be_header = position == 1 and len(title.filled) > 1 and not _has_names_over_values(rows[1:])
        if rows[above + 1].follows_blank and not may_be_header:
            return
        if title.cells[0].startswith("#") or title.cells[0].endswith(":") or title.cells[0] == "[Data]":
            return
        if len(title.filled) > 1 or title.filled[0] > header.filled[0]:
            raise at_line(
                header.line,
                f"it has cells for which line {title.line:,} has no name. Name every column, and quote "
                f"cells that hold the delimiter. If line {title.line:,} is a title, give header_line=.",
            )
        is_one_word = len(title.cells[title.filled[0]].split()) == 1
        may_be_one_column = (is_one_word and len(header.filled) == 2) or (
            header.is_like_prose and len(title.cells) == 1
        )
        if may_be_one_column and not _has_names_over_values(rows[position:]):
            raise at_line(title.line, f"it may be a title or the name of a column. {_SAY_WHICH}")


def _check_names(rows: Sequence[Row]) -> None:
    header, *body = rows
    for cell in header.cells:
        if _LIKE_A_VALUE.fullmatch(cell) or cell.endswith(":") or re.match(r"#[# ]", cell):
            raise at_line(header.line, f"{cell!r} does not look like the name of a column. {_SAY_WHICH}")
    is_set_apart = body and body[0].follows_blank
    is_lone_title = len(header.filled) == 1 and not any(row.follows_blank for row in body[1:])
    if is_set_apart and (is_lone_title or _has_names_over_values(body)):
        raise at_line(header.line, f"it may be a title or the header. {_SAY_WHICH}")


def _has_names_over_values(rows: Sequence[Row]) -> bool:
    """Tell whether the first row has no number, and a plain name over only numbers, ids or paths."""
    first, *body = rows
    return not any(map(_LIKE_A_VALUE.fullmatch, first.cells)) and any(
        _heads(first.cells[column], ["".join(row.cells[column : column + 1]) for row in body])
        for column in first.filled
    )


def _heads(name: str, cells: Sequence[str]) -> bool:
    pattern = _LIKE_A_VALUE if _LIKE_DATA.fullmatch(name) else _LIKE_DATA
    return bool(cells) and all(map(pattern.fullmatch, cells))

"""CSV and TSV: one item for each row, with text for each named column."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from airflow_jobgrid.core.errors import InvalidJobError
from airflow_jobgrid.core.sheets import headers
from airflow_jobgrid.core.sheets.decoding import at_line
from airflow_jobgrid.core.sheets.options import ItemsFileFields
from airflow_jobgrid.core.sheets.rows import Row, read_rows

_DELIMITERS = ",;\t|"
_ROWS_EXAMINED = 200
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum):?")
_UNIT = re.compile(r"[-=:]*|\([^\d()]+\)|\[[^\d\[\]\"]+\]")


def read_table(text: str, options: ItemsFileFields, usual_delimiter: str) -> Iterator[dict[str, str]]:
    lines, first_line = [f"{line}\n" for line in text.split("\n")], options.header_line or 1
    delimiter = options.delimiter
    if declared := re.fullmatch(r'"?sep=(.)"?\1*\n', lines[0]):  # Excel reads and some exports write this.
        delimiter, first_line = delimiter or declared[1], max(first_line, 2)
    delimiter = delimiter or _find_delimiter(lines, first_line, options, usual_delimiter)
    rows = read_rows(lines, delimiter, first_line)
    header, first_rows = _split_off_header(list(islice(rows, _ROWS_EXAMINED)), options)
    return _items(header, chain(first_rows, rows), is_stated=bool(options.header_line))


def _find_delimiter(lines: Sequence[str], first_line: int, options: ItemsFileFields, usual: str) -> str:
    """Prefer one that yields a whole table, with the earliest header. Else the likeliest, for its error."""
    header_lines, rows_split = {}, {}
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        rows: list[Row] = []
        with suppress(InvalidJobError):
            rows.extend(islice(read_rows(lines, delimiter, first_line), _ROWS_EXAMINED))
            header, body = _split_off_header(rows, options)
            if len(header.cells) > 1:
                list(_items(header, body, is_stated=True))
                header_lines[delimiter] = header.line
                if not body and header.line > rows[0].line:  # or the last cell of a single column
                    header_lines.setdefault(usual, header.line)
        if 2 * (split := sum(len(row.cells) > 1 for row in rows)) > len(rows):
            rows_split[delimiter] = split
    likeliest = max(rows_split, key=rows_split.__getitem__, default=usual)
    # A table of the last few rows, under a long "title", is a mistake further up.
    fitting = [d for d in header_lines if rows_split.get(d, 0) * 2 > rows_split.get(likeliest, -1)]
    earliest = [d for d in fitting if header_lines[d] == min(map(header_lines.__getitem__, fitting))]
    if len(earliest) > 1 and "\t" not in earliest:
        both = " and ".join(map(repr, earliest))
        raise at_line(
            max(1, header_lines[earliest[0]]), f"both {both} could be the delimiter. Give delimiter=."
        )
    return "\t" if "\t" in earliest else next(iter(earliest), likeliest)


def _split_off_header(rows: Sequence[Row], options: ItemsFileFields) -> tuple[Row, Sequence[Row]]:
    if options.columns:
        return Row(0, options.columns, follows_blank=False), rows[1:] if options.header_line else rows
    if not rows:
        raise at_line(options.header_line or 1, "there is no header. Write the names of the columns.")
    position = 0 if options.header_line else headers.find_header(rows)
    headers.check_distinct(rows[position])
    return rows[position], rows[position + 1 :]


def _items(header: Row, rows: Iterable[Row], *, is_stated: bool) -> Iterator[dict[str, str]]:
    names = header.names
    columns, width = header.filled, header.filled[-1] + 1
    has_gaps = len(columns) < width
    for row in rows:
        cells = row.cells
        if len(cells) < width:
            advice = "Give it a cell for each column, or remove it if it is a note."
            raise at_line(row.line, f"it has {len(cells)} of {width} cells. {advice}")
        if (has_gaps or len(cells) > width) and (extra := set(row.filled).difference(columns)):
            advice = "Name that column, or quote cells that hold the delimiter."
            raise at_line(
                row.line, f"column {min(extra) + 1} has {cells[min(extra)]!r} and no name. {advice}"
            )
        item = {names[column]: cells[column] for column in columns}
        if not is_stated and (what := _what_else_it_may_be(list(item.values()), list(item))):
            raise at_line(row.line, f"it may be {what}. Remove it or, to keep it, give header_line=.")
        yield item


def _what_else_it_may_be(cells: Sequence[str], names: Sequence[str]) -> str | None:
    if cells == names and len(names) > 1:
        return "the header again"
    if cells[0].startswith("# "):
        return "a comment"
    if "" in cells and _TOTAL.fullmatch(next(filter(None, cells))):
        return "a row of totals"
    return "a row of units or a rule" if all(map(_UNIT.fullmatch, cells)) and len(cells) > 1 else None

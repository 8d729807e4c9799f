"""Delimited text as rows of cells."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from airflow_jobgrid.core.sheets.decoding import at_line


class Row(NamedTuple):
    line: int
    cells: list[str]
    follows_blank: bool

    @property
    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell]

    @property
    def names(self) -> list[str]:
        return [" ".join(cell.split()) for cell in self.cells]


def read_rows(lines: Sequence[str], delimiter: str, first_line: int) -> Iterator[Row]:
    """Yield the rows that are not blank. Spaces around a cell count only inside its quotes."""
    reader = csv.reader(lines[first_line - 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line, follows_blank = first_line, False
    try:
        for cells in reader:
            end = first_line + reader.line_num
            if (bare := [cell.strip() for cell in cells]) != cells:
                written = "".join(lines[line - 1 : end - 1])
                bare = [c if _quoted(c) in written else b for c, b in zip(cells, bare, strict=True)]
            if is_filled := any(map(str.strip, bare)):
                yield Row(line, bare, follows_blank)
            line, follows_blank = end, not is_filled
    except csv.Error as error:
        advice = 'Put such a cell in double quotes, and write "" for each quote inside it.'
        raise at_line(line, f"a cell's quotes do not match, or it is too long ({error}). {advice}") from None


def _quoted(cell: str) -> str:
    return '"{}"'.format(cell.replace('"', '""'))

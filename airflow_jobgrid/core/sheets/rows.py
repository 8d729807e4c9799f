"""Delimited text as rows of cells."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from airflow_jobgrid.core.sheets.decoding import at_line


class Row(NamedTuple):
    line: int
    cells: list[str]
    follows_blank: bool
    is_like_prose: bool = False
    """A space follows its delimiter, as in one cell that says `Doe, Jane`."""

    @property
    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell]

    @property
    def names(self) -> list[str]:
        return [" ".join(cell.split()) for cell in self.cells]


def read_rows(lines: Sequence[str], delimiter: str, first_line: int) -> Iterator[Row]:
    """Yield the rows that are not blank. Spaces around a cell count only inside its quotes."""
    line, follows_blank = first_line, False
    # The csv module skips spaces before a cell's quotes, but refuses those after them.
    quoted_cell = re.compile(rf'((?:^|{re.escape(delimiter)}) *"(?:[^"]|"")*+"?)(?: +(?![^,;|\t\n]))?')
    tidied = (
        quoted_cell.sub(r"\1", text) if number == line and '" ' in text else text
        for number, text in enumerate(lines[first_line - 1 :], first_line)
    )
    reader = csv.reader(tidied, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            end = first_line + reader.line_num
            if (bare := [cell.strip() for cell in cells]) != cells:
                written = "".join(lines[line - 1 : end - 1])
                bare = [c if _quoted(c) in written else b for c, b in zip(cells, bare, strict=True)]
            if is_filled := any(map(str.strip, bare)):
                yield Row(line, bare, follows_blank, f"{delimiter} " in lines[line - 1])
            line, follows_blank = end, not is_filled
    except csv.Error as error:
        advice = 'Put such a cell in double quotes, and write "" for each quote inside it.'
        raise at_line(line, f"a cell's quotes do not match, or it is too long ({error}). {advice}") from None


def _quoted(cell: str) -> str:
    return '"{}"'.format(cell.replace('"', '""'))

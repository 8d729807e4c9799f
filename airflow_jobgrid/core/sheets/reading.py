"""Choosing a file's format, and reading it."""

from __future__ import annotations

from itertools import islice
from posixpath import splitext
from typing import Any, NamedTuple

from airflow_jobgrid.core.errors import InvalidJobError
from airflow_jobgrid.core.plan import MAX_JOBS
from airflow_jobgrid.core.quantities import format_size
from airflow_jobgrid.core.sheets import documents, tables
from airflow_jobgrid.core.sheets.decoding import decode
from airflow_jobgrid.core.sheets.options import ItemsFileFields

MAX_FILE_BYTES = 64 * 2**20

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".json": "json"}
_FORMATS |= {".jsonl": "jsonl", ".ndjson": "jsonl", ".txt": "lines", ".list": "lines", ".lst": "lines"}


class Sheet(NamedTuple):
    items: list[Any]
    format: str
    encoding: str


def format_of(options: ItemsFileFields) -> str:
    implied = "csv" if options.delimiter or options.columns or options.header_line else None
    by_name = _FORMATS.get(splitext(options.url)[1].lower())
    if found := options.format or (implied if by_name in {None, "lines"} else None) or by_name:
        return str(found)
    raise InvalidJobError(
        'its name does not say its format. Give format="csv", "tsv", "json", "jsonl" or "lines".'
    )


def read_items(content: bytes, options: ItemsFileFields) -> Sheet:
    """One byte past `MAX_FILE_BYTES` is enough of a file. `options` must be parsed ones."""
    if len(content) > MAX_FILE_BYTES:
        raise InvalidJobError(f"it is larger than {format_size(MAX_FILE_BYTES)}. Split it between tasks.")
    (text, encoding), form = decode(content, options.encoding), format_of(options)
    items: list[Any]
    if form == "lines":
        items = documents.read_lines(text, is_stated=bool(options.format))
    elif form in {"json", "jsonl"}:
        items = documents.read_json(text, by_line=form == "jsonl")
    else:
        items = list(islice(tables.read_table(text, options, "\t" if form == "tsv" else ","), MAX_JOBS + 1))
    if len(items) > MAX_JOBS:
        raise InvalidJobError(f"it has more than {MAX_JOBS:,} items. Split it between tasks.")
    return Sheet(items, form, encoding)

"""Reading an attempt's log file in bounded pieces, with secrets masked."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import IO

from airflow_jobgrid.core.masking import Mask
from airflow_jobgrid.ledger.logs import Allowance

_PIECE = 64 * 2**10


def kept_pieces(
    file: IO[bytes], start: int, allowance: Allowance, mask: Mask, *, is_whole: bool
) -> Iterator[tuple[int, bytes]]:
    """Yield the offsets and bytes, from `start` on, that fall in the log's head or its present tail."""
    size = file.seek(0, os.SEEK_END)
    if not is_whole:
        file.seek(max(0, size - mask.longest))
        size -= mask.undecided(file.read(min(size, mask.longest)))
    yield from _pieces(file, start, min(size, allowance.head), mask)
    yield from _pieces(file, max(start, allowance.head, size - allowance.tail), size, mask)


def copy_whole(file: IO[bytes], destination: IO[bytes], mask: Mask) -> None:
    for _, data in _pieces(file, 0, file.seek(0, os.SEEK_END), mask):
        destination.write(data)


def _pieces(file: IO[bytes], start: int, end: int, mask: Mask) -> Iterator[tuple[int, bytes]]:
    for offset in range(start, end, _PIECE):
        # A secret may straddle either edge of the piece.
        before, length = min(offset, mask.longest), min(_PIECE, end - offset)
        file.seek(offset - before)
        yield offset, mask.apply(file.read(before + length + mask.longest))[before : before + length]

"""Bytes to text with plain line ends."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress

from airflow_jobgrid.core.errors import InvalidJobError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1\x15": "Parquet",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
# Any bytes decode as Windows-1252. These are what other code pages then look like, and Western text does not.
_NOT_WESTERN = re.compile(
    r"[À-ÖØ-öø-ÿ]{3}|[a-z][À-ÖØ-ÞŠŽŸŒ](?![A-Z])|[a-zA-Z][¡-¬®-³¶¸-¿‚ƒ„†‡ˆ‰‹›˜÷][a-z]|[£¥¹³¯¿¼¾][À-ÿ]{2}"
    r"|[ƒˆ˜‚†‡¤¦¨¬¯¸Ÿ]|[^\x00-\x7f\xa0]{4}"
)
_UTF8_IN_BYTES = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_NAME_IT = 'Save it as UTF-8, or name its encoding, as in ItemsFile(..., encoding="cp1250").'


def at_line(number: int, problem: str) -> InvalidJobError:
    return InvalidJobError(f"line {number:,}: {problem}")


def decode(content: bytes, encoding: str | None) -> tuple[str, str]:
    """Return the text, and the encoding that it was read in."""
    for start, what in _NOT_TEXT.items():
        if content.startswith(start):
            raise InvalidJobError(f"it is {what}. Save it as plain CSV, TSV, JSON or text.")
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), None)
    encoding = marked or encoding or _guess(content)
    try:
        text = _tidy(content.decode(encoding))
    except UnicodeDecodeError as error:
        line = _tidy(content[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise at_line(line, f"it is not {encoding} here. {_NAME_IT}") from None
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise at_line(line, f"it holds the control character {control[0]!r}. Save it as plain text.")
    return text, encoding


def _tidy(text: str) -> str:
    text = re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")
    return re.sub(r"(?m)^\ufeff+", "", text)  # Files that were joined have one each.


def _guess(content: bytes) -> str:
    even, odd = content[:4096:2].count(0), content[1:4096:2].count(0)
    if max(even, odd) * 8 > len(content[:4096]):
        return "utf-16-le" if odd > even else "utf-16-be"
    with suppress(UnicodeDecodeError):
        content.decode()
        return "utf-8"
    doubt = _UTF8_IN_BYTES.search(content) or _NOT_WESTERN.search(content.decode("cp1252", "replace"))
    if doubt:  # In this encoding a character is a byte, so either position will do.
        line = _tidy(content[: doubt.start()].decode("latin-1")).count("\n") + 1
        raise at_line(line, f"it is neither all UTF-8 nor plainly Western European text. {_NAME_IT}")
    return "cp1252"

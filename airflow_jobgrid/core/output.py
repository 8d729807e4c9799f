"""Whatever a job printed, as text that is safe to store and show."""

from __future__ import annotations

import re

_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str, most: int | None = 2000) -> str:
    text = _CONTROL.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", text))
    return (
        text
        if most is None or len(text) <= most
        else f"{text[:most]}... ({len(text) - most:,} more characters)"
    )


def display_lines(output: bytes, width: int | None = 4000) -> list[str]:
    """Split output into lines as a terminal would leave them: of a progress bar, only its last state."""
    lines = output.decode(errors="replace").removesuffix("\n").split("\n") if output else []
    return [printable(line.rstrip("\r").rpartition("\r")[2], width) for line in lines]

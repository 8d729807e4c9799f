"""Keeping the values of secrets out of what jobs print and return."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

# Masking something shorter would mangle ordinary output. Airflow draws the same line.
_SHORTEST_MASKED = 5


class Mask:
    """Overwrites secrets with as many asterisks, so that positions in a log stay what they were."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        stripped = [value.strip() for value in values]
        escaped = [json.dumps(value, ensure_ascii=only)[1:-1] for value in stripped for only in (True, False)]
        spellings = {text.encode() for text in (*stripped, *escaped) if len(text) >= _SHORTEST_MASKED}
        self._secrets = sorted(spellings, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets))) if spellings else None
        self.longest = max(map(len, spellings), default=0)

    def apply(self, data: bytes) -> bytes:
        return self._pattern.sub(lambda match: b"*" * len(match[0]), data) if self._pattern else data

    def apply_to_text(self, text: str) -> str:
        return self.apply(text.encode(errors="replace")).decode()

    def undecided(self, data: bytes) -> int:
        """Return how many bytes at the end may turn out to be the start of a secret."""
        for length in range(min(self.longest - 1, len(data)), 0, -1):
            if any(secret.startswith(data[-length:]) for secret in self._secrets):
                return length
        return 0

"""Keeping the values of secrets out of what jobs print and return."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from airflow_jobgrid.core.errors import InvalidJobError
from airflow_jobgrid.core.outcome import read_result

# Masking something shorter would mangle ordinary output. Airflow draws the same line.
_SHORTEST_MASKED = 5
_JSON_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*+"|-?\d[\d.e+-]*')


class Mask:
    """Overwrites secrets with as many asterisks, so that positions in a log stay what they were."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        stripped = [value.strip() for value in values]
        escaped = [json.dumps(value, ensure_ascii=only)[1:-1] for value in stripped for only in (True, False)]
        spellings = {text.encode() for text in (*stripped, *escaped) if len(text) >= _SHORTEST_MASKED}
        self._secrets = spellings
        self.longest = max(map(len, spellings), default=0)

    def apply(self, data: bytes) -> bytes:
        if not self._secrets:
            return data
        masked = bytearray(data)
        for secret in self._secrets:
            start = -1
            # Each is sought in the original, since secrets may overlap.
            while (start := data.find(secret, start + 1)) >= 0:
                masked[start : start + len(secret)] = b"*" * len(secret)
        return bytes(masked)

    def apply_to_text(self, text: str) -> str:
        return self.apply(text.encode(errors="replace")).decode()

    def apply_to_result(self, content: bytes) -> bytes:
        """Mask the values in a result file, whatever its encoding and escapes, so that it stays JSON."""
        if not self._secrets:
            return content
        try:
            result = read_result(content) or ""
        except InvalidJobError:
            return self.apply(content)
        masked = _JSON_STRING_OR_NUMBER.sub(lambda match: self._apply_to_json_value(match[0]), result)
        return content if masked == result else masked.encode()

    def _apply_to_json_value(self, spelling: str) -> str:
        text = json.loads(spelling) if spelling.startswith('"') else spelling
        masked = self.apply_to_text(text)
        return spelling if masked == text else json.dumps(masked, ensure_ascii=False)

    def undecided(self, data: bytes) -> int:
        """Return how many bytes at the end may turn out to be the start of a secret."""
        for length in range(min(self.longest - 1, len(data)), 0, -1):
            if any(secret.startswith(data[-length:]) for secret in self._secrets):
                return length
        return 0

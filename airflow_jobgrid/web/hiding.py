"""Hiding what an author wrote out under a name such as `password`, as Airflow does in its own pages."""

from __future__ import annotations

from typing import Any

from airflow._shared.secrets_masker import should_hide_value_for_key

_HIDDEN = "***"
# Their entries are references, which say nothing secret.
_REFERENCES = "secrets"


def in_job(row: dict[str, Any]) -> dict[str, Any]:
    shown = row | {name: _hide(row[name]) for name in ("item", "labels", "result") if name in row}
    if description := row.get("description"):
        shown["description"] = {
            name: value if name == _REFERENCES else _hide(value) for name, value in description.items()
        }
    return shown


def _hide(value: Any) -> Any:
    if isinstance(value, list):
        return [_hide(part) for part in value]
    if not isinstance(value, dict):
        return value
    # Kubernetes writes a variable as {"name": ..., "value": ...}.
    names = {key: value.get("name", key) if key == "value" else key for key in value}
    return {
        key: _HIDDEN if should_hide_value_for_key(names[key]) else _hide(part) for key, part in value.items()
    }

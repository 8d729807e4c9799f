"""How an array's item reaches its job: through placeholders and variables, and never as code."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_jobgrid.core import fields
from airflow_jobgrid.core.errors import InvalidJobError, suggest
from airflow_jobgrid.core.quantities import parse_cpu, parse_size

RESOURCE_PARSERS: Mapping[str, fields.Parser] = {
    "cpu": parse_cpu,
    "memory": parse_size,
    "gpu": fields.whole_number(0, 1024),
    "gpu_type": fields.word,
    "disk": parse_size,
}

# ${item} belongs to the shell and {{item}} to Jinja.
_PLACEHOLDER = re.compile(r"(?<!\$)(?!(?<=\{)\{item[^{}]*\}\})\{item(?:\.([^{}]+))?\}")
_SHELL = re.compile(r"(.*/)?(a|ba|c|da|fi|k|mk|tc|z)?sh")
_SHELL_OPTION_WITH_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file")


def has_placeholder(value: object) -> bool:
    return isinstance(value, str) and _PLACEHOLDER.search(value) is not None


def fill(template: str, item: Any) -> str:
    """Replace `{item}` and `{item.key}` in one pass, so that an item's own braces stay as they are."""
    if "{item" not in template:
        return template
    return _PLACEHOLDER.sub(lambda match: _as_text(_look_up(item, match[1])), template)


def variables(item: Any) -> dict[str, str]:
    """Return `JOBGRID_ITEM` and its format, and `ITEM_<key>` for each key of a mapping."""
    found = {
        "JOBGRID_ITEM": _as_text(item),
        "JOBGRID_ITEM_FORMAT": "text" if isinstance(item, str) else "json",
    }
    if isinstance(item, dict):
        for key, value in item.items():
            name = "ITEM_" + re.sub(r"[^A-Za-z0-9]", "_", str(key))
            if name in found:
                raise InvalidJobError(f"its key {key!r} and another both become {name}. Rename one.")
            found[name] = _as_text(value)
    return found


def refuse_item_as_shell_text(words: Sequence[str], *, has_program: bool) -> None:
    """Refuse a placeholder in the text that a shell is given to run, wherever that shell is in `words`."""
    starts = [position + 1 for position, word in enumerate(words) if _SHELL.fullmatch(word)]
    if not has_program:
        starts.append(0)  # The image's entry point may be a shell.
    for start in starts:
        if has_placeholder(shell_text := _shell_text(words[start:])):
            raise InvalidJobError(
                f"{fields.brief(shell_text)} would let a shell run an item as code. Read the item from "
                '"$JOBGRID_ITEM" or "$ITEM_<key>", or pass {item} as a later argument.'
            )


def _shell_text(arguments: Sequence[str]) -> str | None:
    runs_text = False
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith(("-", "+")) or has_placeholder(argument):
            return argument if runs_text or argument.startswith(("-c", "--command")) else None
        runs_text = runs_text or bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*|--command", argument))
        if _SHELL_OPTION_WITH_VALUE.fullmatch(argument):
            next(remaining, None)
    return None


def _look_up(item: Any, key: str | None) -> Any:
    if key is None:
        return item
    if not isinstance(item, dict):
        raise InvalidJobError(f"{{item.{key}}} needs a mapping, not {fields.brief(item)}. Use {{item}}.")
    if key in item:
        return item[key]
    outer, _, inner = key.partition(".")
    if inner and outer in item:
        return _look_up(item[outer], inner)
    raise InvalidJobError(f"{{item.{key}}} names a key that it lacks. {suggest(key, map(str, item))}")


def _as_text(value: Any) -> str:
    return fields.text(value) if isinstance(value, str) else fields.to_json(value)

"""The rules that decide when a pod that has not started is stuck, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from airflow_jobgrid.core import fields
from airflow_jobgrid.core.errors import InvalidJobError
from airflow_jobgrid.core.quantities import parse_duration


def _pattern(value: object) -> str:
    try:
        return re.compile(fields.text(value)).pattern
    except re.error as error:
        raise InvalidJobError(f"{fields.brief(value)} is not a regular expression: {error}.") from None


@dataclass(frozen=True, repr=False)
class PodCheck(fields.Value):
    """A rule for pods that have not started. Each symptom is judged by the first rule that matches it.

    :param on: What to search: the scheduler's message for an `"unscheduled"` pod, the message of a warning
        `"event"`, the reason of a waiting `"container"`, the name of an unfinished `"init"` container, or
        nothing, for a pod that its node is `"silent"` about.
    :param pattern: A regular expression.
    :param grace: How long the pod may stay as it is before the action is taken.
    :param action: `"wait"` without a limit, `"retry"` from the job's `interruptions`, or `"fail"`.
    :param inverse: Match what the pattern does not.
    """

    on: Any
    pattern: Any = ""
    grace: Any = 0
    action: Any = "retry"
    inverse: Any = False

    parsers: ClassVar[Mapping[str, fields.Parser]] = {
        "on": fields.matching(
            "unscheduled|event|container|init|silent", "Use unscheduled, event, container, init or silent."
        ),
        "pattern": _pattern,
        "grace": parse_duration,
        "action": fields.matching("wait|retry|fail", "Use wait, retry or fail."),
        "inverse": fields.flag,
    }

    def matches(self, on: str, text: str) -> bool:
        return bool(self.on == on and (re.search(self.pattern, text) is not None) != self.inverse)


DEFAULT_CHECKS = (
    PodCheck("init", grace=300, action="fail"),
    # Some node could hold the pod once others end, or one is being added: that is waiting for capacity.
    PodCheck(
        "unscheduled",
        r"No preemption victims|preemption: .*Insufficient|(Insufficient|Too many pods).*not eligible"
        r"|triggered scale-up|should schedule on",
        action="wait",
    ),
    PodCheck("unscheduled", grace=300),
    PodCheck("silent", grace=300),
    PodCheck("event", r"Failed to pull image.* failed to pull and unpack image", 90, "fail"),
    PodCheck("event", r"Failed to pull image.*code = Unknown desc = Error response from daemon", 90, "fail"),
    PodCheck("event", "nodes are available", 300, inverse=True),
    PodCheck("container", "InvalidImageName", 0, "fail"),
    PodCheck("container", "ImagePullBackOff|ErrImagePull", 900),
    PodCheck("container", grace=300),
)

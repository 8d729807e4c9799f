"""The changes that we make to pods. Each names the pod's uid, so none can reach a later namesake."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from airflow_jobgrid.backends.kubernetes import names
from airflow_jobgrid.backends.kubernetes.api import Api, ApiError
from airflow_jobgrid.backends.kubernetes.pods import Json, Pod, moment
from airflow_jobgrid.backends.kubernetes.verdicts import STUCK_TERMINATING_SECONDS

log = logging.getLogger(__name__)

Action = Callable[[Api, Pod], None]

DELETIONS_PER_REQUEST = 100  # The server deletes one by one, and a busy one times out at 500.
_AGAIN_SECONDS = 5


class Steering:
    """Takes each action on a pod once. A refusal, as by a webhook, is that pod's trouble alone."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._planned: list[tuple[Action, Pod]] = []
        self._again_at: dict[str, dict[Action, float]] = {}  # by uid
        self.troubles: dict[str, str] = {}  # by uid

    def plan(self, action: Action, pod: Pod) -> None:
        if self.is_due(action, pod):
            self._again_at.setdefault(pod.uid, {})[action] = math.inf
            self._planned.append((action, pod))

    def is_due(self, action: Action, pod: Pod) -> bool:
        return time.monotonic() >= self._again_at.get(pod.uid, {}).get(action, 0)

    def carry_out(self) -> None:
        planned, self._planned = self._planned, []
        self._api.for_each(lambda step: self._try(*step), planned)

    def forget(self, pod: Pod) -> None:
        self._again_at.pop(pod.uid, None)
        self.troubles.pop(pod.uid, None)

    def _try(self, action: Action, pod: Pod) -> None:
        try:
            action(self._api, pod)
            self.troubles.pop(pod.uid, None)
        except ApiError as error:
            if error.status in {None, 401}:
                raise
            log.warning("Cannot change the pod %s: %s", pod.name, error)
            self.troubles[pod.uid] = f"the API refuses to change its pod: {error}"
            self._again_at[pod.uid][action] = time.monotonic() + _AGAIN_SECONDS


def next_action(pod: Pod, now: float, *, must_stop: bool, is_refused: bool) -> Action | None:
    if pod.deleted_at:
        return None
    if pod.stopped_at:
        # If its node ignores the deadline, a deletion is what leads on to stuck_terminating.
        patience = pod.spec.get("terminationGracePeriodSeconds", 30) + STUCK_TERMINATING_SECONDS
        return delete if now > pod.stopped_at + patience or not pod.started_at else None
    if must_stop:
        return delete if is_refused else stop
    if names.GATE in pod.gates:
        return open_gate
    return tighten_deadline if exact_deadline(pod) else None


def open_gate(api: Api, pod: Pod) -> None:
    """Let a pod run. From here on its end stays readable until we release it, even if it is deleted."""
    _patch(
        api,
        pod,
        {"finalizers": [names.FINALIZER]},
        {"schedulingGates": [{"name": names.GATE, "$patch": "delete"}]},
    )


def exact_deadline(pod: Pod) -> int | None:
    """Return a running pod's true activeDeadlineSeconds, if its present one is later."""
    began, timeout = moment(pod.status.get("startTime")), pod.terms.timeout
    if not (timeout and began and pod.started_at):
        return None
    seconds = math.ceil(pod.started_at - began + timeout) + 1  # Its times are whole seconds.
    return seconds if seconds < pod.spec.get("activeDeadlineSeconds", 0) else None


def tighten_deadline(api: Api, pod: Pod) -> None:
    _patch(api, pod, {}, {"activeDeadlineSeconds": exact_deadline(pod)})


def stop(api: Api, pod: Pod) -> None:
    """End a pod by its deadline. Deleting a running one would take its log with it."""
    now = datetime.fromtimestamp(time.time(), UTC).isoformat(timespec="seconds")
    _patch(api, pod, {"annotations": {names.STOPPED: now}}, {"activeDeadlineSeconds": 1})
    if not pod.started_at:
        delete(api, pod)


def delete(api: Api, pod: Pod, *, at_once: bool = False) -> None:
    options: Json = {"preconditions": {"uid": pod.uid}, **({"gracePeriodSeconds": 0} if at_once else {})}
    try:
        api.find("DELETE", f"pods/{pod.name}", options)
    except ApiError as error:
        if error.status != 409:
            raise


def release(api: Api, pod: Pod) -> None:
    """Mark a pod for `delete_released`, which removes many with one request."""
    _patch(
        api,
        pod,
        {"labels": {names.RELEASED: "true"}, "$deleteFromPrimitiveList/finalizers": [names.FINALIZER]},
        {},
    )
    if pod.deleted_at and not pod.has_finished:
        delete(api, pod, at_once=True)


def delete_released(api: Api, ownership: Mapping[str, str]) -> None:
    released = names.selector({**ownership, names.RELEASED: "true"})
    for page in api.pages("DELETE", "pods", labelSelector=released, limit=DELETIONS_PER_REQUEST):
        log.debug("Deleted %d released pods", len(page["items"]))


def _patch(api: Api, pod: Pod, metadata: Json, spec: Json) -> None:
    try:
        api.find("PATCH", f"pods/{pod.name}", {"metadata": {"uid": pod.uid, **metadata}, "spec": spec})
    except ApiError as error:
        is_overtaken = (
            "metadata.uid" in str(error)
            or "UID in precondition" in str(error)
            or "being deleted" in str(error)
        )
        if not is_overtaken:
            raise

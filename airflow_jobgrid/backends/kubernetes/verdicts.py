"""How a pod ended. Pure rules: its phase alone misleads, since a disturbed job may still exit 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from airflow_jobgrid.backends.kubernetes.commands import STAGE_MARK
from airflow_jobgrid.backends.kubernetes.pods import Event, Pod, moment
from airflow_jobgrid.core.outcome import Outcome
from airflow_jobgrid.core.states import Cause

STUCK_TERMINATING_SECONDS = 30

# The kubelet cuts each container's message to the smaller of these, without saying so.
_MESSAGE_BYTES, _MESSAGE_BYTES_PER_POD = 4096, 12 * 1024
_CLEARLY_EARLIER_SECONDS = 60
_NODE_IS_GONE = frozenset({"DeletionByTaintManager", "DeletionByPodGC", "NodeLost"})
_DISPLACED = frozenset({"Evicted", "Preempting", "Terminated", "NodeShutdown", "Shutdown"})
_COULD_NOT_START = frozenset({"StartError", "ContainerCannotRun"})


class _Why(NamedTuple):
    cause: Cause | None
    message: str | None = None
    retryable: bool = False


def verdict(
    pod: Pod, events: Sequence[Event], now: float, *, was_cut_short: bool, is_gone: bool
) -> Outcome | None:
    """Return a pod's end, or None while it goes on. `was_cut_short`: it was seen deleted before its end."""
    ended = pod.main.get("terminated")
    has_live_sidecar = any("terminated" not in container.get("state", {}) for container in pod.containers)
    if pod.has_finished or (ended and has_live_sidecar) or is_gone or (pod.deleted_at and not pod.node):
        why = _disturbance(pod, events, was_cut_short=was_cut_short, is_gone=is_gone) or _own_end(pod)
    elif pod.deleted_at and now > pod.deleted_at + STUCK_TERMINATING_SECONDS:
        why = _stuck_terminating(pod)
    else:
        return None
    has_code = ended and ended.get("reason") not in {"ContainerStatusUnknown", *_COULD_NOT_START}
    return Outcome(
        cause=why.cause,
        ended_at=pod.finished_at or now,
        started_at=pod.started_at,
        exit_code=ended["exitCode"] if ended and has_code else None,
        message=why.message,
        node=pod.node,
        result=ended.get("message", "").encode() if ended and why.cause is None else b"",
        retryable=why.retryable,
    )


def _disturbance(pod: Pod, events: Sequence[Event], *, was_cut_short: bool, is_gone: bool) -> _Why | None:
    """Return what ended the job, if it did not end by itself first."""
    finished_at = pod.finished_at

    def came_first(at: float | None) -> bool:
        # What we saw happen outweighs times from different clocks.
        return was_cut_short or finished_at is None or at is None or at <= finished_at

    reason, message = pod.status.get("reason"), pod.status.get("message")
    disruption = pod.disruption
    is_carried_out = pod.deleted_at or is_gone or reason
    if disruption and is_carried_out and came_first(moment(disruption.get("lastTransitionTime"))):
        return _disruption(pod)
    if pod.stopped_at and (came_first(pod.stopped_at) or reason == "DeadlineExceeded"):
        return _Why(Cause.CANCELLED)
    if reason == "DeadlineExceeded" and not pod.started_at:
        return _Why(Cause.STUCK_STARTING, "it did not start before the pod's deadline")
    if reason == "DeadlineExceeded":
        return _Why(Cause.TIMEOUT, "it ran past its deadline") if came_first(pod.deadline) else None
    if reason and not disruption:
        return _kubelets_decision(pod, reason, message)
    if (pod.deleted_at or is_gone) and (was_cut_short or not _finished_before_deletion(pod, events)):
        return _Why(Cause.EXTERNALLY_DELETED, f"something other than jobgrid deleted the pod {pod.name}")
    return None


def _disruption(pod: Pod) -> _Why | None:
    if (condition := pod.disruption) is None:
        return None
    reason = condition.get("reason", "")
    cause = Cause.NODE_LOST if reason in _NODE_IS_GONE else Cause.PREEMPTED
    return _Why(cause, f"{reason}: {condition.get('message', '')}")


def _stuck_terminating(pod: Pod) -> _Why:
    why = _disruption(pod)
    if why and why.cause is Cause.NODE_LOST:
        return why
    return _Why(Cause.STUCK_TERMINATING, f"its node {pod.node} does not stop it, so it may still run")


def _kubelets_decision(pod: Pod, reason: str, message: str | None) -> _Why:
    said = f"{reason}: {message}" if message else reason
    if reason == "Evicted" and "limit" in said:
        return _Why(Cause.EXIT_CODE, said)  # It outgrew its own disk, and would again.
    if reason in _NODE_IS_GONE | _DISPLACED:
        return _Why(Cause.NODE_LOST if reason in _NODE_IS_GONE else Cause.PREEMPTED, said)
    # What is left is a node that refused the pod, as with OutOfcpu.
    return _Why(Cause.LOST, said) if pod.started_at else _Why(Cause.UNSCHEDULABLE, said, retryable=True)


def _finished_before_deletion(pod: Pod, events: Sequence[Event]) -> bool:
    """Decide for a pod that ended and was deleted while nobody watched. In doubt, it is no success."""
    if pod.finished_at is None:
        return False
    reasons = {event.reason for event in events if event.about_main}
    if "Killing" in reasons:
        return False
    # The kubelet moves the time of deletion up to the end of a pod that it had to stop.
    asked_at = (pod.deleted_at or 0) - pod.metadata.get("deletionGracePeriodSeconds", 0)
    return "Started" in reasons or asked_at > pod.finished_at + _CLEARLY_EARLIER_SECONDS


def _own_end(pod: Pod) -> _Why:
    ended = pod.main.get("terminated")
    if not ended or (ended.get("reason") == "ContainerStatusUnknown"):
        for container in pod.init_containers:
            if code := container.get("state", {}).get("terminated", {}).get("exitCode"):
                return _Why(
                    Cause.EXIT_CODE, f"the init container {container['name']} exited with code {code}"
                )
        return _Why(Cause.LOST, "Kubernetes does not know how its container ended")
    reason, message = ended.get("reason"), ended.get("message", "")
    if reason == "OOMKilled" or (reason in _COULD_NOT_START and "OOM" in message):
        return _Why(Cause.OUT_OF_MEMORY, "it used more than its memory")
    if reason in _COULD_NOT_START:
        return _Why(Cause.INVALID, message)
    if ended["exitCode"]:
        return _Why(
            Cause.EXIT_CODE,
            f"its {message.removeprefix(STAGE_MARK)} failed" if message.startswith(STAGE_MARK) else None,
        )
    most = min(_MESSAGE_BYTES, _MESSAGE_BYTES_PER_POD // (len(pod.containers) + len(pod.init_containers)))
    if len(message.encode()) >= most and pod.rank == 0:
        advice = "Write the data to a file, and its address as the result."
        return _Why(Cause.BAD_RESULT, f"this pod's result must be under {most:,} bytes. {advice}")
    return _Why(None)

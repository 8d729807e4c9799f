"""Why a pod is not running, and whether to give up on it. Pure rules on its status and events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from airflow_jobgrid.backends.kubernetes import names
from airflow_jobgrid.backends.kubernetes.checks import DEFAULT_CHECKS, PodCheck
from airflow_jobgrid.backends.kubernetes.pods import Event, Pod, moment
from airflow_jobgrid.core.outcome import Issue
from airflow_jobgrid.core.quantities import format_duration
from airflow_jobgrid.core.states import Cause, Phase

_ROUTINE_WAITS = frozenset({"ContainerCreating", "PodInitializing"})
_NODE_IS_COMING = frozenset({"TriggeredScaleUp", "Nominated"})


class Diagnosis(NamedTuple):
    phase: Phase
    reason: str | None = None
    issue: Issue | None = None


class _Symptom(NamedTuple):
    on: str
    text: str  # what a check searches
    shown: str | None  # what a person reads; None if it is routine
    since: float


def diagnose(pod: Pod, events: Sequence[Event], now: float) -> Diagnosis:
    """Judge a pod whose job has not started. `events` are in the order in which they last happened."""
    if pod.gates:
        others = [gate for gate in pod.gates if gate != names.GATE]
        return Diagnosis(Phase.WAITING, f"held by the scheduling gate {others[0]}" if others else None)
    symptoms = list(_symptoms(pod, events))
    judged = [(symptom, check) for symptom in symptoms if (check := _first_match(pod, symptom))]
    reason = next((symptom.shown for symptom in symptoms if symptom.shown), None)
    due = [(s, check) for s, check in judged if check.action != "wait" and now - s.since >= check.grace]
    phase = Phase.STARTING if pod.node else Phase.SCHEDULING
    if due:
        symptom, check = min(due, key=lambda pair: pair[1].action != "fail")
        return Diagnosis(phase, reason, _issue(symptom, check, reason))
    is_excused = any(check.action == "wait" for _, check in judged)
    return Diagnosis(Phase.WAITING if is_excused else phase, reason)


def _symptoms(pod: Pod, events: Sequence[Event]) -> Iterator[_Symptom]:
    """Yield what is the matter, the most telling first."""
    since = pod.changed_at
    if not pod.node:
        said = [pod.condition("PodScheduled").get("message", "")]
        said += [event.message for event in events if event.reason in _NODE_IS_COMING][-1:]
        text = " ".join(said).strip()
        yield _Symptom("unscheduled", text, f"not scheduled: {text}" if text else None, since)
        return
    waits = [
        c["state"]["waiting"]
        for c in (*pod.init_containers, *pod.containers)
        if "waiting" in c.get("state", {})
    ]
    warnings = [event for event in events if event.is_warning and not event.from_scheduler]
    # The kubelet repeats a short "Error: ..." after the warning that gives the cause.
    warnings.sort(key=lambda event: not event.message.startswith("Error: "))
    for event in reversed(warnings):
        yield _Symptom("event", event.message, f"{event.reason}: {event.message}", since)
    for wait in waits:
        reason = wait.get("reason", "")
        shown = (
            None if reason in _ROUTINE_WAITS else f"{reason}: {wait.get('message', '')}".removesuffix(": ")
        )
        yield _Symptom("container", reason, shown, since)
    yield from _unfinished_init(pod)
    if not pod.containers and all(event.from_scheduler for event in events):
        yield _Symptom("silent", "", None, since)
    for event in events[-1:]:
        if event.reason == "Pulling":
            yield _Symptom("", "", event.message, since)


def _unfinished_init(pod: Pod) -> Iterator[_Symptom]:
    sidecars = {c["name"] for c in pod.spec.get("initContainers", ()) if c.get("restartPolicy") == "Always"}
    steps = [container for container in pod.init_containers if container["name"] not in sidecars]
    starts = [
        at
        for step in steps
        for state in step.get("state", {}).values()
        if (at := moment(state.get("startedAt")))
    ]
    for step in steps:
        if starts and "terminated" not in step.get("state", {}):
            yield _Symptom(
                "init", step["name"], f"the init container {step['name']} has not finished", min(starts)
            )
            return


def _first_match(pod: Pod, symptom: _Symptom) -> PodCheck | None:
    for written in pod.terms.checks or ():
        if (check := PodCheck(**written)).matches(symptom.on, symptom.text):
            return check
    for check in DEFAULT_CHECKS:
        if check.matches(symptom.on, symptom.text):
            # A job that states its own patience is not cut short by ours.
            is_replaced = pod.terms.start_timeout and check.grace
            return None if is_replaced else check
    return None


def _issue(symptom: _Symptom, check: PodCheck, reason: str | None) -> Issue:
    what = reason or (f"it is still in {symptom.text}" if symptom.text else "no node reports on it")
    if symptom.text == "InvalidImageName":
        return Issue(Cause.INVALID, symptom.shown or what, retryable=False)
    cause = Cause.UNSCHEDULABLE if symptom.on == "unscheduled" else Cause.STUCK_STARTING
    waited = f"after {format_duration(check.grace)}, " if check.grace else ""
    return Issue(cause, waited + what, retryable=check.action == "retry")

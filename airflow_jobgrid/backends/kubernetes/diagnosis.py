"""Why a pod is not running, and whether to give up on it. Pure rules on its status and events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from airflow_jobgrid.backends.kubernetes import names
from airflow_jobgrid.backends.kubernetes.checks import DEFAULT_CHECKS, PodCheck
from airflow_jobgrid.backends.kubernetes.pods import Event, Pod, Terms, moment
from airflow_jobgrid.core.outcome import Issue
from airflow_jobgrid.core.quantities import format_duration
from airflow_jobgrid.core.states import Cause, Phase

_REPLICAS_GRACE_SECONDS = 300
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
    judged = _judge(pod, symptoms)
    reason = next((symptom.shown for symptom in symptoms if symptom.shown), None)
    due = [(s, check) for s, check in judged if check.action != "wait" and now - s.since >= check.grace]
    phase = Phase.STARTING if pod.node else Phase.SCHEDULING
    if due:
        symptom, check = min(due, key=lambda pair: pair[1].action != "fail")
        return Diagnosis(phase, reason, _issue(symptom, check, reason))
    is_excused = any(check.action == "wait" for _, check in judged)
    return Diagnosis(Phase.WAITING if is_excused else phase, reason)


def of_replicas(diagnoses: Sequence[Diagnosis], *, running_for: float | None, terms: Terms) -> Diagnosis:
    """Judge a job by those of its pods that have not started. Others may have run for some seconds."""
    worst = min(diagnoses, key=lambda found: (found.issue is None, found.reason is None))
    # Two jobs that each hold half of what they need would otherwise wait for each other for ever.
    if not worst.issue and (running_for or 0) > (terms.start_timeout or _REPLICAS_GRACE_SECONDS):
        message = f"only some of its replicas could start: {worst.reason}"
        return worst._replace(issue=Issue(Cause.UNSCHEDULABLE, message, retryable=False))
    return worst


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


def _judge(pod: Pod, symptoms: Sequence[_Symptom]) -> list[tuple[_Symptom, PodCheck]]:
    """Pair symptoms with their first matching check. The defaults apply only where no own check does."""
    if own := _match(symptoms, [PodCheck(**written) for written in pod.terms.checks or ()]):
        return own
    # A job that states its own patience is not cut short by ours.
    return [
        (s, check)
        for s, check in _match(symptoms, DEFAULT_CHECKS)
        if not (pod.terms.start_timeout and check.grace)
    ]


def _match(symptoms: Sequence[_Symptom], checks: Sequence[PodCheck]) -> list[tuple[_Symptom, PodCheck]]:
    firsts = ((s, next((check for check in checks if check.matches(s.on, s.text)), None)) for s in symptoms)
    return [(symptom, check) for symptom, check in firsts if check]


def _issue(symptom: _Symptom, check: PodCheck, reason: str | None) -> Issue:
    what = reason or (f"it is still in {symptom.text}" if symptom.text else "no node reports on it")
    if symptom.text == "InvalidImageName":
        return Issue(Cause.INVALID, symptom.shown or what, retryable=False)
    cause = Cause.UNSCHEDULABLE if symptom.on == "unscheduled" else Cause.STUCK_STARTING
    waited = f"after {format_duration(check.grace)}, " if check.grace else ""
    return Issue(cause, waited + what, retryable=check.action == "retry")

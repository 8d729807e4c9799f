"""Creating an attempt's objects. Its pods are gated, so doing this twice, or late, runs nothing."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from kubernetes.utils import parse_quantity

from airflow_jobgrid.backends.base import Launch
from airflow_jobgrid.backends.kubernetes import manifests, names, steering
from airflow_jobgrid.backends.kubernetes.api import CONCURRENCY, Api, ApiError
from airflow_jobgrid.backends.kubernetes.pods import Json, Pod

_MOST_AT_ONCE = 4 * CONCURRENCY
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 5.0
_PASSING_TROUBLES = ("status unknown for quota", 'serviceaccount "default" not found')


class Refusal(NamedTuple):
    message: str
    is_final: bool


class Creator:
    """A queue of launches that slows to one try at a time while the namespace refuses pods."""

    def __init__(self, api: Api, ownership: Mapping[str, str]) -> None:
        self._api = api
        self._ownership = ownership
        self.queue: dict[str, Launch] = {}
        self._obstacles: dict[str, str] = {}
        self._latest_obstacle: str | None = None
        self._batch_size = _MOST_AT_ONCE
        self._pause = _FIRST_PAUSE_SECONDS
        self._next_try = 0.0

    @property
    def is_ready(self) -> bool:
        return bool(self.queue) and time.monotonic() >= self._next_try

    def add(self, launches: Sequence[Launch]) -> None:
        """Put launches before those that have already been refused."""
        untried = {name: launch for name, launch in self.queue.items() if name not in self._obstacles}
        self.queue = untried | {launch.name: launch for launch in launches} | self.queue

    def remove(self, name: str) -> None:
        self.queue.pop(name, None)
        self._obstacles.pop(name, None)

    def obstacle(self, name: str) -> str | None:
        return self._obstacles.get(name, self._latest_obstacle)

    def room_was_made(self) -> None:
        self._next_try, self._pause = 0.0, _FIRST_PAUSE_SECONDS

    def create_some(self) -> dict[str, list[Pod] | Refusal]:
        """Return the pods of each attempt that is now whole, or why it never will be."""
        if not self.is_ready:
            return {}
        batch = list(islice(self.queue.values(), self._batch_size))
        settled, obstacle = {}, None
        for launch, result in zip(batch, self._api.for_each(self._create, batch), strict=True):
            self.remove(launch.name)
            if isinstance(result, Refusal) and not result.is_final:
                self.queue[launch.name] = launch  # It goes last, since another may need less.
                obstacle = self._obstacles[launch.name] = result.message
            else:
                settled[launch.name] = result
        if obstacle:
            self._batch_size, self._next_try = 1, time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        else:
            self._batch_size = min(2 * self._batch_size, _MOST_AT_ONCE)
        self._latest_obstacle = (obstacle or self._latest_obstacle) if self.queue else None
        return settled

    def _create(self, launch: Launch) -> list[Pod] | Refusal:
        try:
            wanted = manifests.build(launch, self._ownership)
        except (AttributeError, KeyError, TypeError) as error:
            return Refusal(f"its overrides do not have the shape of a pod ({error})", is_final=True)
        pods: list[Pod] = []
        try:
            for manifest in wanted.pods:
                pods.append(self._create_pod(manifest))
            owner = {"apiVersion": "v1", "kind": "Pod", "name": pods[0].name, "uid": pods[0].uid}
            for resource, manifest in wanted.companions.items():
                self._post(
                    resource, {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": [owner]}}
                )
        except ApiError as error:
            if error.status in {None, 401} or 'cannot create resource "pods"' in str(error):
                raise
            # Half a job would hold quota that another needs in order to become whole.
            for pod in pods if len(pods) < len(wanted.pods) else ():
                if names.GATE in pod.gates:
                    steering.delete(self._api, pod)
            return _refusal(error, launch.spec.replicas)
        return pods

    def _create_pod(self, manifest: Json) -> Pod:
        name = manifest["metadata"]["name"]
        pod = self._post("pods", manifest) or self._api.find("GET", f"pods/{name}")
        if pod is None or names.RELEASED in pod["metadata"].get("labels", {}):
            raise ApiError(409, f"an earlier pod {name} is being deleted")
        return Pod(pod)

    def _post(self, resource: str, manifest: Json) -> Json | None:
        """Return None if the object exists, as after a lost reply."""
        try:
            return self._api.call("POST", resource, manifest, fieldValidation="Strict")
        except ApiError as error:
            if error.reason == "AlreadyExists":
                return None
            raise


def _refusal(error: ApiError, replicas: int) -> Refusal:
    message = str(error)
    if "exceeded quota" in message:
        # Without the pod's name and the present use, so that all who wait have one lasting reason.
        quota = re.sub(r", used: .*, limited", ", limited", message[message.index("exceeded quota") :])
        if _exceeds_whole_quota(quota, replicas):
            return Refusal(f"it needs more than the namespace's whole quota: {quota}", is_final=True)
        return Refusal(f"waiting for quota: {quota}", is_final=False)
    if error.is_transient or error.status == 409 or any(trouble in message for trouble in _PASSING_TROUBLES):
        return Refusal(f"the API does not take the pod for now: {message}", is_final=False)
    return Refusal(f"Kubernetes refused it: {message}", is_final=True)


def _exceeds_whole_quota(message: str, replicas: int) -> bool:
    """A quota of zero is a pause, and is waited for."""
    requested, _, limited = message.partition("limited: ")
    amounts = re.compile(r"([\w./-]+)=([\d.]+[A-Za-z]*)")
    limits = {name: parse_quantity(amount) for name, amount in amounts.findall(limited)}
    return any(
        0 < limits.get(name, 0) < parse_quantity(amount) * replicas
        for name, amount in amounts.findall(requested)
    )

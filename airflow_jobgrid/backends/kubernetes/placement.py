"""Which nodes a pod may use, added to whatever its overrides already say."""

from __future__ import annotations

from typing import Any

from airflow_jobgrid.backends.kubernetes.merging import merge
from airflow_jobgrid.backends.kubernetes.pods import Json
from airflow_jobgrid.core.spec import JobSpec

# Kubernetes has no label of its own for spot nodes. These are GKE's, EKS's, Karpenter's and AKS's.
_SPOT_LABELS = {
    "cloud.google.com/gke-spot": "true",
    "eks.amazonaws.com/capacityType": "SPOT",
    "karpenter.sh/capacity-type": "spot",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def place(pod_spec: Json, job: JobSpec) -> Json:
    if job.spot:
        pod_spec = _prefer_spot(pod_spec)
    elif job.retry.spot_attempts is not None:
        pod_spec = _require(pod_spec, "matchExpressions", _spot_expressions("NotIn"))
    if node := pod_spec.get("nodeName"):
        # A pod that names its node would skip the scheduler, and with it our gate.
        is_that_node = {"key": "metadata.name", "operator": "In", "values": [node]}
        pod_spec = _require(merge(pod_spec, {"nodeName": None}), "matchFields", [is_that_node])
    return pod_spec


def _prefer_spot(pod_spec: Json) -> Json:
    tolerations = [{"key": key, "value": value} for key, value in _SPOT_LABELS.items()]
    wishes = [{"weight": 100, "preference": {"matchExpressions": [one]}} for one in _spot_expressions("In")]
    pod_spec = {**pod_spec, "tolerations": [*pod_spec.get("tolerations", ()), *tolerations]}
    return _with_affinity(pod_spec, _PREFERRED, [*_affinity(pod_spec).get(_PREFERRED, ()), *wishes])


def _require(pod_spec: Json, kind: str, conditions: list[Json]) -> Json:
    # A node must meet any one term, so each gets the conditions.
    terms = _affinity(pod_spec).get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    stricter = [{**term, kind: [*term.get(kind, ()), *conditions]} for term in terms]
    return _with_affinity(pod_spec, _REQUIRED, {"nodeSelectorTerms": stricter})


def _spot_expressions(operator: str) -> list[Json]:
    return [{"key": key, "operator": operator, "values": [value]} for key, value in _SPOT_LABELS.items()]


def _affinity(pod_spec: Json) -> Any:
    return pod_spec.get("affinity", {}).get("nodeAffinity", {})


def _with_affinity(pod_spec: Json, kind: str, value: object) -> Json:
    merged: Json = merge(pod_spec, {"affinity": {"nodeAffinity": {kind: value}}})
    return merged

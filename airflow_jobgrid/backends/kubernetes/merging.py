"""Kubernetes' strategic merge, for pod manifests."""

from __future__ import annotations

from typing import Any

# The field that identifies an entry, for the lists that merge. Any other list is replaced whole.
_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    **dict.fromkeys(("schedulingGates", "resourceClaims"), "name"),
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
    "ownerReferences": "uid",
}


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Return `patch` merged over `base`, changing neither. None removes a field."""
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) and patch.get("$patch") != "replace" else {}
        for name, value in patch.items():
            if value is None:
                merged.pop(name, None)
            elif name != "$patch":
                merged[name] = merge(merged.get(name), value, name)
        return merged
    key = _KEYS.get(field)
    if key and isinstance(patch, list) and all(isinstance(entry, dict) and key in entry for entry in patch):
        entries = {entry.get(key): entry for entry in base or ()}
        for entry in patch:
            if entry.get("$patch") == "delete":
                entries.pop(entry[key], None)
            else:
                entries[entry[key]] = merge(_without_rival(entries.get(entry[key]), field), entry)
        return list(entries.values())
    return patch


def _without_rival(entry: Any, field: str) -> Any:
    # A variable or a volume has one source, and the API refuses an entry that keeps the old one too.
    return None if field in {"env", "volumes"} else entry

"""What the name of a Compute Engine machine type says about it."""

from __future__ import annotations

import re

_SHARED_CORE = {"e2-micro": 2, "e2-small": 2, "e2-medium": 2, "f1-micro": 1, "g1-small": 1}
# These types end in their number of GPUs.
_CORES_PER_GPU = {
    "a2-highgpu": 12,
    "a2-megagpu": 6,
    "a2-ultragpu": 12,
    "a3-edgegpu": 26,
    "a3-highgpu": 26,
    "a3-megagpu": 26,
    "a3-ultragpu": 28,
    "a4-highgpu": 28,
}


def cores(machine_type: str) -> int | None:
    if by_gpus := re.fullmatch(r"(.+)-(\d+)g", machine_type):
        return _CORES_PER_GPU.get(by_gpus[1], 0) * int(by_gpus[2]) or None
    counted = re.match(r"(?:\w+-)?custom-(\d+)-\d|\w+-(?!custom)[a-z]+-(\d+)(?:-|$)", machine_type)
    return int(counted[1] or counted[2]) if counted else _SHARED_CORE.get(machine_type)


def has_gpus(machine_type: str | None) -> bool:
    return bool(re.match(r"(a[2-4]|g[24])-", machine_type or ""))

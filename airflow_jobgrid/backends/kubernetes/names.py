"""The names by which we find our objects, and what we note on them."""

from __future__ import annotations

import hashlib
import re

MAIN = "main"
PREFIX = "airflow-jobgrid/"

MANAGED_BY = {"app.kubernetes.io/managed-by": "airflow-jobgrid"}
GATE = f"{PREFIX}recorded"
FINALIZER = f"{PREFIX}outcome"

# Labels
LEDGER = f"{PREFIX}ledger"
TARGET = f"{PREFIX}target"
ATTEMPT = f"{PREFIX}attempt"
RANK = f"{PREFIX}rank"
RELEASED = f"{PREFIX}released"

# Annotations
TERMS = f"{PREFIX}terms"
STOPPED = f"{PREFIX}stopped-at"


def ownership(ledger_id: str, target: str) -> dict[str, str]:
    """Return the labels of one ledger's pods on one target. Two targets may lead to the same namespace."""
    return {LEDGER: ledger_id, TARGET: hashlib.blake2b(target.encode(), digest_size=8).hexdigest()}


def selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def pod_name(attempt: str, rank: int, replicas: int) -> str:
    return attempt if replicas == 1 else f"{attempt}-r{rank}"


def as_label(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "-", text)[:63].strip("-_.")

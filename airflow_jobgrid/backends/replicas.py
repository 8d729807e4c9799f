"""One end for a job whose replicas each have their own."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_jobgrid.core.outcome import Outcome
from airflow_jobgrid.core.states import INTERRUPTIONS, Cause


def outcome_of(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the end of a job from those of its replicas, in order of rank."""
    starts = [outcome.started_at for outcome in outcomes if outcome.started_at]
    # When one replica loses its machine the others tend to fail too, and then the rest are stopped.
    rank, first = min(
        enumerate(outcomes),
        key=lambda pair: (
            pair[1].cause is None,
            pair[1].cause is Cause.CANCELLED,
            pair[1].cause not in INTERRUPTIONS,
            pair[1].ended_at if pair[1].cause else 0,
        ),
    )
    if len(outcomes) > 1 and first.cause not in {None, Cause.CANCELLED}:
        first = first._replace(message=f"replica {rank}: {first.message or 'it failed'}")
    if first.cause is not Cause.STUCK_TERMINATING:
        first = next((o for o in outcomes if o.cause is Cause.STUCK_TERMINATING), first)
    return first._replace(
        started_at=min(starts, default=None),
        ended_at=max(outcome.ended_at for outcome in outcomes),
        retryable=first.retryable and not starts,
    )

"""How job tasks fail, for callbacks and retry policies to tell apart."""

from __future__ import annotations

from airflow.sdk.exceptions import AirflowException, AirflowFailException


class JobFailedError(AirflowException):
    """More jobs failed than the task allows. Airflow's `retries` apply."""


class JobCancelledError(AirflowFailException):
    """The jobs or their group were cancelled. Airflow does not retry the task."""

"""The Airflow plugin. Every Airflow process imports it, so it loads nothing heavy."""

from __future__ import annotations

from airflow.plugins_manager import AirflowPlugin

from airflow_jobgrid.hosting import embedded


class JobGridPlugin(AirflowPlugin):
    name = "jobgrid"
    listeners = [embedded]  # noqa: RUF012

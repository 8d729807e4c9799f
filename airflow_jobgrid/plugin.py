"""The Airflow plugin. Every Airflow process imports it, so it loads nothing heavy."""

from __future__ import annotations

from airflow.plugins_manager import AirflowPlugin

from airflow_jobgrid.hosting import embedded
from airflow_jobgrid.web import LazyApp


class JobGridPlugin(AirflowPlugin):
    name = "jobgrid"
    listeners = [embedded]  # noqa: RUF012
    fastapi_apps = [{"name": "jobgrid", "app": LazyApp(), "url_prefix": "/jobgrid"}]  # noqa: RUF012

"""Sensors for job groups, job events and status markers."""

from airflow_jobgrid.sensors.events import JobEventSensor
from airflow_jobgrid.sensors.groups import JobGroupSensor

__all__ = ["JobEventSensor", "JobGroupSensor"]

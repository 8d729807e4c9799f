"""Sensors for job groups, job events and status markers."""

from airflow_jobgrid.sensors.events import JobEventSensor
from airflow_jobgrid.sensors.groups import JobGroupSensor
from airflow_jobgrid.sensors.markers import StatusMarkerSensor

__all__ = ["JobEventSensor", "JobGroupSensor", "StatusMarkerSensor"]

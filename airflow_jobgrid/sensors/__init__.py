"""Sensors for job groups, job events and status markers."""

from airflow_jobgrid.sensors.markers import StatusMarkerSensor

__all__ = ["StatusMarkerSensor"]

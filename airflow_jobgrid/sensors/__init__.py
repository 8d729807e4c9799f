"""Sensors for job groups, job events and status markers."""

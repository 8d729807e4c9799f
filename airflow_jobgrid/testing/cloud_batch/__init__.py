"""A local stand-in for Google Cloud Batch and its task logs, spoken to with Google's own clients."""

from airflow_jobgrid.testing.cloud_batch.server import StandIn

__all__ = ["StandIn"]

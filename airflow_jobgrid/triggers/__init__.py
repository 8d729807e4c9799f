"""What tasks defer on, and what watches assets."""

from airflow_jobgrid.triggers.events import JobEventTrigger
from airflow_jobgrid.triggers.markers import StatusMarkerTrigger
from airflow_jobgrid.triggers.submissions import SubmissionTrigger

__all__ = ["JobEventTrigger", "StatusMarkerTrigger", "SubmissionTrigger"]

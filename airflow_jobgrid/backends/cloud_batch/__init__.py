"""Jobs as tasks of Google Cloud Batch jobs."""

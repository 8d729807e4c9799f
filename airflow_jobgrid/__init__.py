"""Batch jobs for Apache Airflow."""

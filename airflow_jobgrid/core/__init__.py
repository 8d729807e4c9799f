"""Values and pure decisions. Nothing here does I/O or knows Airflow, a database or a backend."""

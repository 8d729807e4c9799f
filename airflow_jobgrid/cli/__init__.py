"""`airflow jobgrid`."""

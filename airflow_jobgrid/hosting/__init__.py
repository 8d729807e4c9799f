"""Running the controller inside an Airflow installation."""

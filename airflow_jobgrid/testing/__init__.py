"""Stand-ins for the services that jobs run on, to develop and test against."""

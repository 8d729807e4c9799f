"""The database that records jobs, attempts, groups and events. Everything else is derived from it."""

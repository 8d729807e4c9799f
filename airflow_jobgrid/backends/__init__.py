"""Backends translate jobs for a place that runs them, and report what happens there."""

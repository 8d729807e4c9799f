"""Comparisons with plainer tools. Run one with `scripts/benchmark NAME`."""

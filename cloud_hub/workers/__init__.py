"""Processes that run the hub's compute jobs."""

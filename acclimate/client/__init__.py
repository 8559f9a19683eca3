"""The Python client of the hub's HTTP API."""

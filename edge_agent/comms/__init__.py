"""Communication with the hub."""

"""File, CSV, validation, retry and subprocess utilities."""

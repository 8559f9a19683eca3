"""Backup, retention and diagnostics."""

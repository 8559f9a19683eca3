"""Alarms and frame uploads from devices."""

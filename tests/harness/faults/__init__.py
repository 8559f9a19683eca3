"""Fault injection into a running hub and its devices."""

"""Benchmarks of Acclimate at its default settings."""

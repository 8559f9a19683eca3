"""Converts experts into variants for the fleet's accelerators."""

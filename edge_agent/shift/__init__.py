"""Domain shift detection."""

"""The device's persistent state."""

"""Fleet membership, settings overrides and the last reported state of each device."""

"""Loading of settings, and validation of the settings that the hub may change remotely."""

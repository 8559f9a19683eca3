"""The hub: the server-side services that manage a fleet of devices."""

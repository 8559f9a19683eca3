"""The hub side of federated jobs, which adapts the number of local steps between a device's updates."""

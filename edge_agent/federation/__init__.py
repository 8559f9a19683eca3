"""The device side of federated jobs."""

"""Rollouts, pins and manifests, which determine the experts that each device may serve."""

"""The demo: drift detection, labeling, retraining and rollout on one machine, with a live event log."""

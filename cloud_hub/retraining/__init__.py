"""Schedules retraining, trains experts, and decides whether to publish them."""

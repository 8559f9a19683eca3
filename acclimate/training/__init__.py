"""The torch networks and losses for each task, and the training loop. Most of its modules import torch."""

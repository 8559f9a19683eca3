"""The fitted teacher: a head that is trained on a frozen foundation model, and combined with other models."""

"""Running, comparing and patching models."""

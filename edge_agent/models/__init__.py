"""Selecting, downloading and loading models."""

"""Detects slow illumination changes that are not detectable in any single frame.

A domain's radius covers all of its locations, so a fixed camera's embedding can drift far and still be inside it.
"""

import numpy as np

from acclimate.inference.embeddings import ILLUMINATION_BLOCK

WINDOW_DURATION_S = 30.0
MIN_SQUARED_DISTANCE = 0.1
VARIANCE_MULTIPLIER = 2.0


class IlluminationDriftDetector:
    """Compares the mean of each time window with the first window since the last reset, relative to their variance."""

    def __init__(self) -> None:
        self.reset_baseline()

    def reset_baseline(self) -> None:
        self.has_drifted = False
        self._baseline_window: np.ndarray | None = None
        self._window_embeddings: list[np.ndarray] = []
        self._window_duration_s = 0.0

    def process_embedding(self, embedding: np.ndarray, step_s: float, whitening: np.ndarray) -> None:
        self._window_embeddings.append(embedding)
        self._window_duration_s += step_s
        if self._window_duration_s < WINDOW_DURATION_S:
            return
        window = np.array(self._window_embeddings)
        self._window_embeddings = []
        self._window_duration_s = 0.0
        if self._baseline_window is None:
            self._baseline_window = window
        baseline_features, current_features = (
            embeddings @ whitening[:, ILLUMINATION_BLOCK] for embeddings in (self._baseline_window, window)
        )
        squared_distance = ((baseline_features.mean(0) - current_features.mean(0)) ** 2).sum()
        total_variance = baseline_features.var(0).sum() + current_features.var(0).sum()
        self.has_drifted = bool(squared_distance > MIN_SQUARED_DISTANCE + VARIANCE_MULTIPLIER * total_variance)

"""Image filters that simulate night and rain, for footage without night frames."""

import cv2
import numpy as np

from acclimate.media.images import Image

NIGHT_GAINS_BGR = np.array([0.32, 0.21, 0.15])
GAMMA = 1.25
NOISE_STD = 2.0
RAIN_STREAK_COUNT = 700
RAIN_BRIGHTNESS = 80
MAX_STREAK_SIZE = 0.018, 0.06  # The width and the height, as fractions of the image's height.


def simulate_night(image: Image, strength: float = 1.0, seed: int = 0) -> Image:
    """Return `image` darkened (most at the top), tinted blue and with noise. `strength` ranges from 0 (none) to 1."""
    levels = np.linspace(0, 1, 256)[:, None]
    tone_curve = 255 * levels * (1 - strength + strength * NIGHT_GAINS_BGR * levels ** (GAMMA - 1))
    darkened: np.ndarray = cv2.LUT(image, tone_curve.astype(np.float32)[None])
    darkened *= 1 - strength * np.linspace(0.5, -0.5, len(image), dtype=np.float32).clip(0)[:, None, None]
    noise = np.random.default_rng(seed).standard_normal((*image.shape[:2], 1), np.float32)
    return (darkened + noise * (NOISE_STD * strength) + 0.5).clip(0, 255).astype(np.uint8)


def add_rain(image: Image, seed: int) -> Image:
    """Return `image` with the bright streaks of rain that a lamp lights."""
    rng = np.random.default_rng(seed)
    height, width = image.shape[:2]
    starts = rng.uniform(0, (width, height), (RAIN_STREAK_COUNT, 2))
    ends = starts + rng.uniform(0.5, 1, (RAIN_STREAK_COUNT, 1)) * height * MAX_STREAK_SIZE
    streaks = list(np.stack([starts, ends], 1).astype(np.int32))
    layer = cv2.polylines(np.zeros_like(image), streaks, False, (RAIN_BRIGHTNESS,) * 3, 1, cv2.LINE_AA)
    return cv2.add(image, cv2.GaussianBlur(layer, (3, 3), 0))

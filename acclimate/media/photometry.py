"""Photometric transformations that give labeled frames another lighting. They never move a pixel."""

from collections.abc import Sequence

import cv2
import numpy as np

from acclimate.media.images import Image, decode_image, encode_jpeg

DEGRADATION_PROBABILITY = 0.5
MIN_DEGRADED_BRIGHTNESS = 60  # Darkening a frame below this mean level would erase its labeled objects.
GAMMA_RANGE = 0.7, 3.0
GAIN_RANGE = 0.3, 1.1
MAX_COLOR_CAST = 0.25
GRAYSCALE_PROBABILITY = 0.25
BLUR_PROBABILITY = 0.4
BLUR_SIGMA_RANGE = 0.4, 1.2
MAX_GLARE_SPOTS = 2
GLARE_SIGMA_FRACTION_RANGE = 0.02, 0.17  # Of the image's shorter side.
MAX_NOISE_SIGMA = 8.0


def augment_lighting(crop: Image, frame: Image, rng: np.random.Generator) -> Image:
    """Return `crop`, a training view of `frame`, with either degraded lighting or a small brightness jitter."""
    if rng.random() < DEGRADATION_PROBABILITY and frame[::8, ::8].mean() >= MIN_DEGRADED_BRIGHTNESS:
        return degrade_lighting(crop, rng)
    return cv2.addWeighted(crop, rng.uniform(0.8, 1.2), crop, 0, rng.uniform(-8, 8))


def degrade_lighting(image: Image, rng: np.random.Generator) -> Image:
    """Return `image` with random darkening, color cast, loss of color, blur, glare and sensor noise."""
    gains = rng.uniform(*GAIN_RANGE) * rng.uniform(1 - MAX_COLOR_CAST, 1 + MAX_COLOR_CAST, 3)
    tone_curves = 255 * gains * np.linspace(0, 1, 256)[:, None] ** rng.uniform(*GAMMA_RANGE)
    pixels: np.ndarray = cv2.LUT(image, tone_curves.astype(np.float32)[None])
    if rng.random() < GRAYSCALE_PROBABILITY:
        pixels = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    if rng.random() < BLUR_PROBABILITY:
        pixels = cv2.GaussianBlur(pixels, (5, 5), rng.uniform(*BLUR_SIGMA_RANGE))
    height, width = image.shape[:2]
    luminance_offsets = rng.standard_normal((height, width), np.float32) * rng.uniform(0, MAX_NOISE_SIGMA)
    for _ in range(rng.integers(MAX_GLARE_SPOTS + 1)):
        sigma = rng.uniform(*GLARE_SIGMA_FRACTION_RANGE) * min(height, width)
        profiles = (np.exp(-(((np.arange(side) - rng.uniform(0, side)) / sigma) ** 2) / 2) for side in (height, width))
        luminance_offsets += rng.uniform(100, 300) * np.outer(*profiles)
    return (pixels + luminance_offsets[..., None]).clip(0, 255).astype(np.uint8)


def match_histograms(image: Image, style_image: Image) -> Image:
    """Return `image` with the luma and chroma distributions of `style_image`."""
    source, style = (cv2.cvtColor(pixels, cv2.COLOR_BGR2YCrCb) for pixels in (image, style_image))
    lookup_tables = []
    for channel in range(3):
        source_histogram, style_histogram = (
            _compute_histogram(pixels[::2, ::2, channel]) for pixels in (source, style)
        )
        quantiles = source_histogram.cumsum() - source_histogram / 2
        lookup_tables.append(np.searchsorted(style_histogram.cumsum(), quantiles.clip(1e-9, 1 - 1e-9)))
    return cv2.cvtColor(cv2.LUT(source, np.stack(lookup_tables, 1).astype(np.uint8)[None]), cv2.COLOR_YCrCb2BGR)


def _compute_histogram(levels: np.ndarray) -> np.ndarray:
    return np.bincount(levels.ravel(), minlength=256) / levels.size


def restyle_jpegs(jpegs: Sequence[bytes], style_jpegs: Sequence[bytes]) -> list[bytes]:
    """Match the histograms of each of `jpegs` to those of one of `style_jpegs`, which are used in rotation."""
    style_images = [decode_image(jpeg) for jpeg in style_jpegs]
    return [
        encode_jpeg(match_histograms(decode_image(jpeg), style_images[index % len(style_images)]), 92)
        for index, jpeg in enumerate(jpegs)
    ]

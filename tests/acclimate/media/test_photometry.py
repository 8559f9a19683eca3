"""Lighting augmentation and restyling."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from acclimate.media.photometry import augment_lighting, match_histograms
from tests.harness.recordings import make_scene


@given(st.integers(0, 1000), st.floats(0.1, 1))
def test_restyled_image_has_brightness_of_style_and_layout_of_source(seed, gain):
    image = make_scene(seed=seed)
    style_image = (make_scene(80, 60, seed + 1) * gain).astype(np.uint8)
    restyled = match_histograms(image, style_image)
    luma_weights = [0.114, 0.587, 0.299]
    assert abs((restyled @ luma_weights).mean() - (style_image @ luma_weights).mean()) < 4
    assert np.corrcoef((restyled @ luma_weights).ravel(), (image @ luma_weights).ravel())[0, 1] > 0.8


def test_only_bright_frames_are_degraded():
    rng = np.random.default_rng(0)
    for level, expected_range in (200, range(30, 70)), (40, range(1)):
        frame = np.full((32, 32, 3), level, np.uint8)
        assert sum(augment_lighting(frame, frame, rng).std() > 0 for _ in range(100)) in expected_range

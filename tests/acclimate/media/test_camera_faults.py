"""Tests for camera fault detection, on synthetic faults and real scenes."""

import json
from itertools import cycle, islice

import cv2
import numpy as np
import pytest

from acclimate.media.camera_faults import FROZEN_TIMEOUT_S, FaultDetector, detect_blank_fault, is_monochrome
from acclimate.media.images import decode_image, encode_jpeg
from acclimate.media.video import VideoReader
from deploy.demo.night_filter import simulate_night
from tests.harness.recordings import write_video


def simulate_capture(pixels, noise_std=2, clock_s=None):
    """Add sensor noise and, if `clock_s` is set, a timestamp overlay to `pixels`, then apply JPEG compression."""
    noise = np.random.default_rng(clock_s or 0).normal(0, noise_std, (360, 640, 1))
    image = (pixels + noise + np.zeros(3)).clip(0, 255).astype(np.uint8)
    if clock_s is not None:
        cv2.putText(image, f"2027-01-04 12:00:{clock_s:02}", (12, 30), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255,) * 3, 2)
    return decode_image(encode_jpeg(image))


@pytest.fixture(scope="module")
def scene_images(data_directory):
    """Three lists of real images: daytime, night and fog."""
    entries = json.loads((data_directory / "bdd/train.json").read_text())["images"]

    def load_images(attribute, value):
        matches = [entry for entry in entries if entry["attributes"][attribute] == value]
        sample = matches[:: len(matches) // 40 + 1]
        return [cv2.imread(str(data_directory / "bdd" / entry["file_name"])) for entry in sample]

    return load_images("time", "daytime"), load_images("time", "night"), load_images("weather", "foggy")


@pytest.mark.parametrize("clock_s", [None, 7])
@pytest.mark.parametrize(
    ("pixels", "noise_std", "expected_fault"),
    [
        (0, 0, "black"),
        (16, 8, "black"),
        (255, 0, "covered"),
        (np.array([200, 30, 0]), 0, "covered"),
        (np.hanning(900)[100:740, None] * [40, 60, 190], 2, "covered"),
    ],
)
def test_blank_fault_is_detected_on_first_frame(pixels, noise_std, expected_fault, clock_s):
    image = simulate_capture(pixels, noise_std, clock_s)
    assert detect_blank_fault(image) == FaultDetector().detect_fault(image, 0) == expected_fault


def test_real_night_and_fog_are_neither_blank_nor_monochrome(scene_images):
    assert all(scene_images)
    results = {(detect_blank_fault(image), is_monochrome(image)) for images in scene_images for image in images}
    assert results == {(None, False)}


def test_simulated_night_is_neither_blank_nor_monochrome(scene_images):
    night_images = map(simulate_night, scene_images[0][:10])
    assert {(detect_blank_fault(image), is_monochrome(image)) for image in night_images} == {(None, False)}


@pytest.mark.parametrize("tint", [(1, 1, 1), (1.05, 0.97, 1.05)])
def test_infrared_is_monochrome_but_not_blank(scene_images, tint):
    day_images, night_images, _ = scene_images
    gray_images = (cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None] for image in day_images[:5] + night_images[:5])
    infrared_images = (simulate_capture(gray_image * tint) for gray_image in gray_images)
    assert {(detect_blank_fault(image), is_monochrome(image)) for image in infrared_images} == {(None, True)}


@pytest.mark.parametrize("apply_lighting", [np.copy, simulate_night])
def test_static_scene_is_not_frozen(data_directory, apply_lighting):
    reader = VideoReader(data_directory / "video/car-detection.mp4")  # The video starts with an empty parking lot.
    frames = [apply_lighting(image) for _, image in islice(reader.iter_frames(0.2), 12)]
    detector = FaultDetector()
    assert {detector.detect_fault(image, index / 4) for index, image in enumerate(islice(cycle(frames), 240))} == {None}


def test_repeated_encoder_input_is_frozen_until_image_changes(tmp_path, scene_images):
    day_image = scene_images[0][0]
    timestamps_s = [index / 5 for index in range(175)]
    detector = FaultDetector()
    options = {"crf": "26", "g": "10", "preset": "veryfast", "tune": "zerolatency"}
    video_path = write_video(tmp_path / "a.mp4", [day_image] * 175, timestamps_s, "yuv420p", options=options)
    faults = {
        timestamp_s: detector.detect_fault(image, timestamp_s)
        for timestamp_s, image in VideoReader(video_path).iter_frames()
    }
    assert {fault for timestamp_s, fault in faults.items() if timestamp_s < FROZEN_TIMEOUT_S} == {None}
    assert {fault for timestamp_s, fault in faults.items() if timestamp_s > 30} == {"frozen"}
    assert detector.detect_fault(np.roll(day_image, 2, 1), 35) is None


def test_frozen_fault_is_detected_despite_timestamp_overlay(scene_images):
    detector = FaultDetector()
    faults = [
        detector.detect_fault(simulate_capture(scene_images[0][0], 0, clock_s), clock_s) for clock_s in range(0, 15, 3)
    ]
    assert faults == [None, None, None, None, "frozen"]

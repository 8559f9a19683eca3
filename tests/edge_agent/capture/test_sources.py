"""Tests of recorded sources, source parsing and password redaction."""

import threading
from itertools import islice

import cv2
import numpy as np
import pytest

from acclimate import AcclimateError
from deploy.commands.agent import parse_named_values
from edge_agent.capture.source_parser import parse_live_source_type, redact_source
from edge_agent.capture.sources import open_source


def read_frames(source, loop=False):
    return open_source(str(source), directory_fps=2, loop=loop, paced=False).read_frames(threading.Event())


def make_gray_image(pixel_value):
    return np.full((48, 64, 3), pixel_value, np.uint8)


def test_directory_plays_in_natural_order_and_skips_corrupt_image(tmp_path, caplog):
    for number in 1, 2, 10:
        cv2.imwrite(str(tmp_path / f"f{number}.png"), make_gray_image(number))
    (tmp_path / "f3.png").write_text("broken")
    frames = [(timestamp_s, image[0, 0, 0]) for timestamp_s, image in read_frames(tmp_path)]
    assert frames == [(0, 1), (0.5, 2), (1.5, 10)]
    assert "f3.png: not a readable image" in caplog.text


def test_looped_video_timestamps_keep_increasing(data_directory):
    frames = read_frames(data_directory / "video/solidWhiteRight.mp4", loop=True)
    timestamps_s = [timestamp_s for timestamp_s, _ in islice(frames, 240)]
    assert np.diff(timestamps_s) == pytest.approx(0.04)


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://admin:s3cret@cam/1",
        "rtsp://admin:s3cret/@x@cam",
        "http://cam/v?pwd=s3cret",
        "rtsp://cam/password=s3cret",
        "rtsp://a:s3cret?x@cam",
        "http://cam/?u=a@s3cret",
        "rtsp://cam/pw=a@s3cret",
        "rtsp://admin:s3cret",
        "rtsp:/admin:s3cret@cam",
        "admin:s3cret!@cam",
        "cam/stream?password=s3cret",
        "rtspsrc location=rtsp://cam user-pw=s3cret ! appsink",
        "rtspsrc user-pw=s3cret",
    ],
)
def test_redact_source_removes_password(url):
    assert "s3cret" not in redact_source(url)


@pytest.mark.parametrize(
    ("source", "expected_type"),
    [
        ("rtsp://admin:a!b@c@127.0.0.1:554/live?x=1", "stream"),
        ("http://[::1]/video", "stream"),
        ("udp://:5000", "stream"),
        ("v4l2src!video/x-raw,width=640!appsink", "pipeline"),
        ("rtspsrc location=rtsp://127.0.0.1/a\n ! decodebin ! appsink drop=true", "pipeline"),
        ("1", "webcam"),
        ("/dev/v4l/by-id/usb-cam", "webcam"),
    ],
)
def test_source_type_and_camera_name_are_parsed(source, expected_type):
    assert parse_live_source_type(source) == expected_type
    assert parse_named_values([source, f"gate.1={source}"]) == {"main": source, "gate.1": source}


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        ("rstp://127.0.0.1/a", "rstp:// is not a camera's protocol"),
        ("rtsp:///a", "needs a host"),
        ("rtsp://127.0.0.1:99999", "up to 65535"),
        ("rtsp://admin:a#b@127.0.0.1", "%23"),
        ("videotestsrc ! autovideosink", "must end in appsink"),
        ("clips/nowhere.mp4", "clips/nowhere.mp4 does not exist"),
        ("", "printable text"),
    ],
)
def test_invalid_source_is_rejected_on_open(source, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        read_frames(source)


def test_looped_directory_raises_when_its_images_are_deleted(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), make_gray_image(1))
    frames = read_frames(tmp_path, loop=True)
    next(frames)
    (tmp_path / "a.png").unlink()
    with pytest.raises(AcclimateError, match=r"no image in .* is readable"):
        list(frames)

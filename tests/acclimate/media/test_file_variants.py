"""Tests that the device and the hub decode the same pixels from every encoding of an image or a video."""

import os
import threading

import cv2
import numpy as np
import pytest
from PIL import Image

from acclimate import AcclimateError
from acclimate.datasets import read_dataset
from acclimate.media.images import decode_image, encode_jpeg, to_bgr_frame
from acclimate.tasks.segment import decode_mask
from edge_agent.capture.sources import open_source
from tests.harness.recordings import encode_pillow_image, make_scene, write_video

BGR = make_scene()
ODD_SIZED_BGR = make_scene(65, 47)
GRAY = cv2.cvtColor(BGR, cv2.COLOR_BGR2GRAY)
GRAY_AS_BGR = np.dstack([GRAY] * 3)
RGB_IMAGE = Image.fromarray(BGR[..., ::-1])
PALETTE_IMAGE = Image.fromarray(BGR[..., ::-1]).quantize()
ALPHA = np.random.default_rng(0).integers(1, 256, GRAY.shape, np.uint8)
# For each EXIF orientation, the transposition from the displayed image to the stored pixels.
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def read_device_frames(path):
    """Return the (timestamp, image) pairs that a device captures from `path`."""
    return list(open_source(str(path), directory_fps=1, loop=False, paced=False).read_frames(threading.Event()))


def read_uploaded_images(path):
    """Return the images that the hub receives when `path` is uploaded as a dataset."""
    return [decode_image(example.jpeg) for example in read_dataset(path).iter_examples()]


def compute_mean_error(image, expected_image):
    assert (image.shape, image.dtype) == (expected_image.shape, np.uint8)
    return cv2.absdiff(image, expected_image).mean()


def assert_decodes_to(directory, file_name, data, expected_image):
    (directory / file_name).write_bytes(data)
    assert compute_mean_error(read_device_frames(directory)[0][1], expected_image) == 0
    assert compute_mean_error(read_uploaded_images(directory)[0], decode_image(encode_jpeg(expected_image, 92))) == 0


@pytest.mark.parametrize("image_format", ["png", "webp", "tiff"])
def test_exif_orientation_is_applied_to_lossless_formats(tmp_path, image_format):
    for orientation, transposition in TRANSPOSE_BY_ORIENTATION.items():
        data = encode_pillow_image(RGB_IMAGE.transpose(transposition), image_format, orientation, lossless=True)
        assert_decodes_to(tmp_path, f"a.{image_format}", data, BGR)


def test_exif_orientation_is_applied_to_jpeg(tmp_path):
    for orientation, transposition in TRANSPOSE_BY_ORIENTATION.items():
        data = encode_pillow_image(RGB_IMAGE.transpose(transposition), "jpeg", orientation, quality=98, subsampling=0)
        (tmp_path / "a.jpg").write_bytes(data)
        assert compute_mean_error(image := read_device_frames(tmp_path)[0][1], BGR) < 1
        assert compute_mean_error(read_uploaded_images(tmp_path)[0], image) == 0


@pytest.mark.parametrize("image_format", ["png", "tiff"])
def test_alpha_palette_and_16_bit_images_decode_to_bgr(tmp_path, image_format):
    palette_as_bgr = np.array(PALETTE_IMAGE.convert("RGB"))[..., ::-1].copy()
    for data, expected_image in [
        (encode_pillow_image(Image.fromarray(np.dstack([RGB_IMAGE, ALPHA])), image_format), BGR),
        (encode_pillow_image(Image.fromarray(np.dstack([GRAY, ALPHA])), image_format), GRAY_AS_BGR),
        (encode_pillow_image(Image.fromarray(GRAY), image_format), GRAY_AS_BGR),
        (encode_pillow_image(PALETTE_IMAGE, image_format, transparency=0), palette_as_bgr),
        (encode_pillow_image(Image.fromarray(np.rot90(GRAY) * np.uint16(257)), image_format, 6), GRAY_AS_BGR),
        (cv2.imencode(f".{image_format}", BGR * np.uint16(257))[1].tobytes(), BGR),
    ]:
        assert_decodes_to(tmp_path, f"a.{image_format}", data, expected_image)


def test_exif_orientation_is_applied_to_masks(tmp_path):
    class_indices = GRAY // 86
    for subdirectory, image in ("images", RGB_IMAGE), ("masks", Image.fromarray(class_indices)):
        (tmp_path / subdirectory).mkdir()
        data = encode_pillow_image(image.transpose(TRANSPOSE_BY_ORIENTATION[3]), "png", 3)
        (tmp_path / subdirectory / "a.png").write_bytes(data)
    (example,) = read_dataset(tmp_path, "segment", ["a", "b", "c"]).iter_examples()
    assert (decode_mask(example.annotation.output, ["a", "b", "c"]) == class_indices).all()


@pytest.mark.parametrize(
    ("file_name", "stored_image", "expected_image", "video_options"),
    [
        ("a.mp4", BGR, BGR, {}),
        ("a.mp4", np.rot90(BGR, -1), BGR, {"rotation": 90}),
        ("a.mov", np.rot90(BGR, -2), BGR, {"rotation": 180}),
        ("a.mkv", np.rot90(BGR, -3), BGR, {"rotation": 270}),
        ("a.mp4", BGR, BGR, {"pixel_format": "yuv444p10le"}),
        ("a.mkv", GRAY_AS_BGR, GRAY_AS_BGR, {"pixel_format": "gray", "codec": "ffv1"}),
        ("a.mkv", GRAY_AS_BGR, GRAY_AS_BGR, {"pixel_format": "gray16le", "codec": "ffv1"}),
        ("a.mp4", ODD_SIZED_BGR, ODD_SIZED_BGR, {}),
    ],
)
def test_video_variants_decode_to_upright_bgr(tmp_path, file_name, stored_image, expected_image, video_options):
    video_path = write_video(tmp_path / file_name, [stored_image] * 3, **video_options)
    frames = [image for _, image in read_device_frames(video_path)]
    assert len(frames) == 3 and max(compute_mean_error(image, expected_image) for image in frames) < 1
    assert compute_mean_error(read_uploaded_images(video_path)[0], decode_image(encode_jpeg(frames[0], 92))) == 0


def test_variable_frame_rate_video_is_sampled_by_timestamp(tmp_path):
    timestamps_s = [*np.arange(0, 0.9, 0.01), 1, 2, 3]
    frames = [np.full_like(BGR, 60 * int(timestamp_s)) for timestamp_s in timestamps_s]
    video_path = write_video(tmp_path / "a.mp4", frames, timestamps_s)
    assert [timestamp_s for timestamp_s, _ in read_device_frames(video_path)] == pytest.approx(timestamps_s)
    assert [round(image.mean() / 60) for image in read_uploaded_images(video_path)] == [0, 0, 0, 0, 1, 2, 3]


def test_video_with_non_utf8_name_is_rejected(tmp_path):
    write_video(tmp_path / "a.mp4", [BGR]).rename(tmp_path / os.fsdecode(b"\xe9.mp4"))
    with pytest.raises(AcclimateError, match="not UTF-8"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("array", "expected_image"),
    [
        (GRAY, GRAY_AS_BGR),
        (GRAY[..., None], GRAY_AS_BGR),
        (np.dstack([BGR, ALPHA]), BGR),
        (BGR * np.uint16(257), BGR),
        ((GRAY * np.uint16(256)).astype(">u2"), GRAY_AS_BGR),
        (np.array(RGB_IMAGE)[..., ::-1], BGR),
        (np.asfortranarray(GRAY), GRAY_AS_BGR),
    ],
)
def test_to_bgr_frame_converts_supported_arrays(array, expected_image):
    frame = to_bgr_frame(array)
    assert compute_mean_error(frame, expected_image) == 0 and frame.flags.c_contiguous


def test_to_bgr_frame_does_not_copy_contiguous_bgr():
    assert to_bgr_frame(BGR) is BGR


@pytest.mark.parametrize(
    "array", [None, RGB_IMAGE, BGR / 255, BGR.astype(np.int16), BGR[None], BGR[:0], BGR[..., :2], GRAY[0]]
)
def test_to_bgr_frame_rejects_unsupported_arrays(array):
    with pytest.raises(AcclimateError, match="a frame must be"):
        to_bgr_frame(array)

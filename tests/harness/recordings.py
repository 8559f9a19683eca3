"""Synthetic images and videos in the formats that cameras and editors write."""

import io
from fractions import Fraction

import av
import cv2
import numpy as np
from PIL import Image

MILLISECOND = Fraction(1, 1000)


def make_scene(width=64, height=48, seed=0):
    """Return an image of smooth color patches that differs under every rotation and reflection."""
    patches = np.random.default_rng(seed).integers(30, 226, (3, 4, 3), np.uint8)
    return cv2.resize(patches, (width, height))


def encode_pillow_image(image, image_format, orientation=None, **options):
    """Return the bytes of `image` in `image_format`, with an optional EXIF `orientation` tag."""
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def write_video(path, frames, timestamps_s=None, pixel_format="yuv444p", codec="libx264", rotation=0, options=None):
    """Encode the BGR `frames` at `timestamps_s`, or at 25 fps by default, and return `path`."""
    height, width = frames[0].shape[:2]
    with av.open(path, "w") as container:
        options = options or ({"crf": "0"} if codec == "libx264" else {})
        stream = container.add_stream(codec, rate=25, width=width, height=height, pix_fmt=pixel_format, options=options)
        stream.time_base = stream.codec_context.time_base = MILLISECOND
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "bgr24")
            frame.pts = round(1000 * timestamps_s[index]) if timestamps_s else 40 * index
            frame.time_base = MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path

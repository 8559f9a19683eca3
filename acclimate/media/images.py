"""Image decoding, encoding and resizing. Images in memory are 8-bit BGR arrays, as in OpenCV."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps
from PIL.ExifTags import Base as Tag

from acclimate.errors import AcclimateError

Image = np.ndarray
MAX_PIXELS = 8192**2
MAX_BYTES = 2**29
MAX_SCANS = 100  # Each scan is a pass over the pixels of a progressive JPEG. Encoders write about 10.
MAX_FRAME_SIDE = 960
JPEG_MAGIC = b"\xff\xd8"
SCAN_MARKER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"})
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF")  # Scraped datasets contain GIFs with other suffixes.

# Pillow warns about oversized images, which this module rejects itself, and about invalid metadata, which is harmless.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin)$")


def check_pixel_count(width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    if width * height > max_pixels:
        raise AcclimateError(f"the image size {width}x{height} is over the limit of {max_pixels:,} pixels")


@contextmanager
def open_image(data: bytes, max_pixels: int = MAX_PIXELS) -> Iterator[Pillow.Image]:
    """Open `data` and check the size in its header. The pixels are decoded lazily, inside the `with` block."""
    try:
        pillow_image = Pillow.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        check_pixel_count(*pillow_image.size, max_pixels)
        if pillow_image.format == "TIFF":  # A tile is decoded in full, even if the image is smaller.
            tags = pillow_image.getexif()
            check_pixel_count(int(tags.get(Tag.TileWidth, 0)), int(tags.get(Tag.TileLength, 0)), max_pixels)
        if data.startswith(JPEG_MAGIC) and len(SCAN_MARKER.split(data, MAX_SCANS + 1)) > MAX_SCANS + 1:
            raise AcclimateError(f"the JPEG is over the limit of {MAX_SCANS} scans")
        yield pillow_image
    except AcclimateError:
        raise
    except Pillow.DecompressionBombError:
        raise AcclimateError(f"the image is over the limit of {max_pixels:,} pixels") from None
    except Exception:  # Pillow's decoders raise about a dozen exception types.
        raise AcclimateError("not a readable image") from None


def decode_image(data: bytes, max_pixels: int = MAX_PIXELS) -> Image:
    """Decode `data`, apply its EXIF orientation and drop its alpha channel."""
    with open_image(data, max_pixels) as pillow_image:
        if not data.startswith(JPEG_MAGIC):
            return _decode_with_pillow(pillow_image)
        if (image := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)) is None:
            raise AcclimateError("not a readable image")
        return image


def _decode_with_pillow(pillow_image: Pillow.Image) -> Image:
    """Decode a non-JPEG image. OpenCV premultiplies TIFF alpha, and its EXIF orientation support varies by version."""
    is_16_bit_png = pillow_image.format == "PNG" and pillow_image.mode.startswith("I")
    ImageOps.exif_transpose(pillow_image, in_place=True)
    if is_16_bit_png or pillow_image.mode.startswith("I;16"):
        return to_bgr_frame(np.asarray(pillow_image, np.uint16))
    if pillow_image.mode in ("I", "F"):
        raise AcclimateError(
            "unsupported pixel format: signed and 32-bit pixels have no defined range; save the image with 8 or 16 bits"
        )
    rgb_image = pillow_image if pillow_image.mode == "RGB" else pillow_image.convert("RGB")
    return cv2.cvtColor(np.asarray(rgb_image), cv2.COLOR_RGB2BGR)


def to_bgr_frame(array: np.ndarray) -> Image:
    """Convert 8- or 16-bit grayscale, BGR or BGRA to contiguous 8-bit BGR. An array in that format is not copied."""
    if not isinstance(array, np.ndarray):
        raise AcclimateError(f"a frame must be a NumPy array, not {type(array).__name__}")
    has_valid_shape = array.ndim >= 2 and array.shape[2:] in ((3,), (), (1,), (4,)) and array.size
    if not (has_valid_shape and array.dtype.kind == "u" and array.itemsize <= 2):
        raise AcclimateError(
            "a frame must be uint8 or uint16, of shape (height, width) or (height, width, 1, 3 or 4); "
            f"got {array.dtype} of shape {array.shape}"
        )
    array = np.ascontiguousarray(array >> 8 if array.itemsize == 2 else array, np.uint8)
    if array.shape[2:] == (3,):
        return array
    return cv2.cvtColor(array, cv2.COLOR_BGRA2BGR if array.shape[2:] == (4,) else cv2.COLOR_GRAY2BGR)


def encode_jpeg(image: Image, quality: int = 85) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def scale_image(image: Image, scale: float) -> Image:
    """Return a copy of `image` with its width and height multiplied by `scale`."""
    height, width = image.shape[:2]
    return resize_image(image, max(1, round(width * scale)), max(1, round(height * scale)))


def resize_image(image: Image, width: int, height: int) -> Image:
    is_large_reduction = 2 * width < image.shape[1]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if is_large_reduction else cv2.INTER_LINEAR)


def shrink_to_frame_size(image: Image) -> tuple[Image, float]:
    """Return a copy whose longer side is at most MAX_FRAME_SIDE, the size that the hub stores, and the scale used."""
    scale = min(1.0, MAX_FRAME_SIDE / max(image.shape[:2]))
    return scale_image(image, scale), scale


def to_tensor(image: Image) -> np.ndarray:
    """Convert `image` to an NCHW batch of one RGB image, with values from 0 to 1."""
    return np.multiply(np.stack(cv2.split(image)[::-1])[None], np.float32(1 / 255))

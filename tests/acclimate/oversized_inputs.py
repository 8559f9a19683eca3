"""A script that parses resource-exhaustion inputs under a memory limit and prints each outcome as a JSON line.

Its only argument is a directory for the input files.
"""

import json
import resource
import struct
import sys
import time
import zlib
from pathlib import Path

import cv2
from PIL import Image

from acclimate import AcclimateError
from acclimate.client.device_csv import read_devices
from acclimate.datasets import read_dataset
from acclimate.inference.weight_deltas import apply_delta
from acclimate.media.images import decode_image
from acclimate.tasks.segment import decode_mask
from acclimate.transport.codec import Packet, decode_packet
from edge_agent.settings import AgentSettings
from schemas.outputs import Mask
from tests.harness.recordings import encode_pillow_image, make_scene, write_video

MAX_EXTRA_MEMORY_BYTES = 300 * 2**20
WORK_DIRECTORY = Path(sys.argv[1])
IMAGE = Image.fromarray(make_scene())


def compress_zeros(size_mib):
    """Return an unterminated zlib stream that decompresses to `size_mib` MiB of zeros."""
    compressor = zlib.compressobj()
    first_block, repeated_block = (
        compressor.compress(bytes(2**20)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first_block + repeated_block * (size_mib - 1)


def make_oversized_png(side):
    bodies = b"IHDR" + struct.pack(">IIB4x", side, side, 8), b"IDAT" + compress_zeros(side**2 // 2**20 + 1), b"IEND"
    chunks = (struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies)
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def make_oversized_jpeg(side):
    jpeg = encode_pillow_image(IMAGE, "jpeg")
    size_offset = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:size_offset] + struct.pack(">HH", side, side) + jpeg[size_offset + 4 :]


def make_jpeg_with_many_scans():
    jpeg = encode_pillow_image(IMAGE, "jpeg", progressive=True)
    return jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 10_000 + jpeg[-2:]


def make_tiff_with_oversized_tile():
    tile = compress_zeros(1024)
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: 2**15, 323: 2**15, 324: 122, 325: len(tile)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + tile


def write_file(name, content):
    path = WORK_DIRECTORY / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_sparse_file(name):
    path = write_file(name, "")
    with path.open("wb") as file:
        file.truncate(2**30)
    return path


def parse_dataset(name, content):
    return read_dataset(write_file(name, content))


def read_oversized_mask():
    write_file("m/images/a.png", encode_pillow_image(IMAGE, "png"))
    write_file("m/masks/a.png", make_oversized_png(12_000))
    return list(read_dataset(WORK_DIRECTORY / "m", "segment", ["a"]).iter_examples())


def read_device_file_as_image():
    write_file("list.txt", "/dev/zero")
    return parse_dataset("a.yaml", "train: list.txt\nnames: [a]")


def read_video_without_frame_count():
    """Read a raw H.264 stream, which has no frame count in its metadata."""
    one_second_clip = write_video(WORK_DIRECTORY / "a.h264", [make_scene(16, 16)] * 25).read_bytes()
    dataset = read_dataset(write_file("a.h264", one_second_clip * 200), max_fps=25)
    return f"sampled {len(dataset.items)} of 5000"


def parse_message(topic_suffix, content):
    return decode_packet(Packet(f"acclimate/v1/{topic_suffix}", json.dumps(content, separators=",:").encode()))


def parse_settings(text):
    return AgentSettings.load_settings(write_file("acclimate.toml", text).parent)


# Each alias doubles the previous one, as in the "billion laughs" attack.
NESTED_YAML_ALIASES = "l0: &l0 [a, a]\n" + "".join(
    f"l{level + 1}: &l{level + 1} [*l{level}, *l{level}]\n" for level in range(60)
)
CASES = {
    "png": lambda: decode_image(make_oversized_png(30_000)),
    "png within Pillow's limit": lambda: decode_image(make_oversized_png(9000)),
    "jpeg": lambda: decode_image(make_oversized_jpeg(65_000)),
    "jpeg scans": lambda: decode_image(make_jpeg_with_many_scans()),
    "tiff tile": lambda: decode_image(make_tiff_with_oversized_tile()),
    "image file": lambda: list(read_dataset(write_sparse_file("p/a.png").parent).iter_examples()),
    "device file": read_device_file_as_image,
    "mask file": read_oversized_mask,
    "mask message": lambda: decode_mask(Mask(names=["a"], png=make_oversized_png(5000)), ["a"]),
    "video size": lambda: parse_dataset("a.mp4", b"YUV4MPEG2 W15000 H15000 F25:1 Cmono\nFRAME\n" + bytes(99)),
    "video frames": read_video_without_frame_count,
    "delta": lambda: apply_delta(bytes(2**22), compress_zeros(4096)),
    "delta tensors": lambda: apply_delta(bytes(2**22), zlib.compress(struct.pack("<I", 600_000) + bytes(7_200_000))),
    "yaml aliases": lambda: parse_dataset("a.yaml", f"{NESTED_YAML_ALIASES}names: *l60"),
    "yaml long alias": lambda: parse_dataset("a.yaml", f"a: &a {'a ' * 50_000}\nnames: [{'*a,' * 10_000}]"),
    "yaml nesting": lambda: parse_dataset("a.yaml", "[" * 100_000),
    "yaml size": lambda: read_dataset(write_sparse_file("a.yaml")),
    "coco nesting": lambda: parse_dataset("a.json", "[" * 1_000_000),
    "coco errors": lambda: parse_dataset("a.json", json.dumps({"images": [{}] * 500_000})),
    "coco size": lambda: read_dataset(write_sparse_file("a.json")),
    "csv width": lambda: read_devices(write_file("a.csv", "name" + "," * 5_000_000)),
    "csv cells": lambda: read_devices(
        write_file("a.csv", ",".join(["name", *map(str, range(255))]) + "\na" * 1_000_000)
    ),
    "csv size": lambda: read_devices(write_sparse_file("a.csv")),
    "toml nesting": lambda: parse_settings("a = " + "[" * 100_000),
    "toml key": lambda: parse_settings("a." * 100_000 + "a = 1"),
    "message nesting": lambda: decode_packet(Packet("acclimate/v1/up/a/results", b"[" * 200_000)),
    "message errors": lambda: parse_message("fleet/a/taxonomy", {"dimensions": [0] * 1_000_000}),
}

cv2.setNumThreads(1)
address_space_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes + MAX_EXTRA_MEMORY_BYTES,) * 2)
for case_name, run_case in CASES.items():
    start_cpu_s = time.process_time()
    try:
        outcome = run_case()
    except AcclimateError as error:
        outcome = error
    print(json.dumps([case_name, str(outcome), time.process_time() - start_cpu_s]), flush=True)

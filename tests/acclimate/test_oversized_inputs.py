"""Tests that parsers bound their memory and CPU time on resource-exhaustion inputs."""

import json
import os
import subprocess
import sys
from pathlib import Path

EXPECTED_OUTCOMES = {
    "png": "over the limit of 67,108,864 pixels",
    "png within Pillow's limit": "9000x9000 is over the limit",
    "jpeg": "over the limit of 67,108,864 pixels",
    "jpeg scans": "limit of 100 scans",
    "tiff tile": "over the limit of 67,108,864 pixels",
    "image file": "over the limit of 536,870,912 bytes",
    "device file": "lists the image '/dev/zero'",
    "mask file": "12000x12000 is over the limit",
    "mask message": "5000x5000 is over the limit",
    "video size": "15000x15000 is over the limit",
    "video frames": "sampled 625 of 5000",
    "delta": "too large for its base",
    "delta tensors": "limit of 50,000 tensors",
    "yaml aliases": "does not describe a YOLO data set",
    "yaml long alias": "does not describe a YOLO data set",
    "yaml nesting": "nested too deeply",
    "yaml size": "over the limit of 262,144 bytes",
    "coco nesting": "recursion limit",
    "coco errors": "images.0.id: Field required",
    "coco size": "over the limit of 536,870,912 bytes",
    "csv width": "limit of 16,384 cells",
    "csv cells": "2,000,000 cells",
    "csv size": "over the limit of 16,777,216 bytes",
    "toml nesting": "nested too deeply",
    "toml key": "more than 32 parts",
    "message nesting": "recursion limit",
    "message errors": "version: Field required",
}


def test_oversized_inputs_stay_within_memory_and_cpu_limits(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.acclimate.oversized_inputs", tmp_path],
        cwd=Path(__file__).parents[2],
        # Each thread reserves address space, so the memory limit would otherwise depend on the core count.
        env=os.environ | {"MALLOC_ARENA_MAX": "1", "OPENCV_FFMPEG_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [name for name, _, _ in rows] == list(EXPECTED_OUTCOMES)
    assert [(name, outcome) for name, outcome, _ in rows if EXPECTED_OUTCOMES[name] not in outcome] == []
    assert [(name, cpu_s) for name, _, cpu_s in rows if cpu_s > 3] == []

"""Runtime conformance checks. A device runs `check_outputs_match` before serving a variant, and `doctor` runs all."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from acclimate.errors import AcclimateError
from acclimate.media.images import Image
from acclimate.runtimes import Runtime

# int8 causes a relative error of a few hundredths. A wrong layout, scale or engine causes one of about 1.
MAX_RELATIVE_ERROR = 0.3
THREAD_COUNT = 3


def make_test_image(width: int, height: int, seed: int = 0) -> Image:
    """Return colored rectangles on smooth gradients, with no symmetry that could hide swapped axes."""
    rng = np.random.default_rng(seed)
    background = rng.integers(40, 200, (3, 4, 1)) + rng.integers(-30, 30, (3, 4, 3))
    image = cv2.resize(background.astype(np.uint8), (width, height))
    for corner, size in rng.uniform(0, [[0.9, 0.9], [0.2, 0.2]], (12, 2, 2)) * (width, height):
        cv2.rectangle(image, (*corner.astype(int), *size.astype(int)), rng.integers(0, 256, 3).tolist(), -1)
    return cv2.GaussianBlur(image, (3, 3), 0)


def check_outputs_match(runtime: Runtime, reference: Runtime, width: int, height: int) -> None:
    """Raise AcclimateError unless the outputs of `runtime` match those of `reference` within MAX_RELATIVE_ERROR."""
    image = make_test_image(width, height)
    actual_outputs = runtime(image)
    expected_outputs = reference(image)
    actual_types = [(tensor.shape, tensor.dtype) for tensor in actual_outputs]
    if actual_types != [(tensor.shape, tensor.dtype) for tensor in expected_outputs]:
        raise AcclimateError("output check failed: the output shapes or dtypes differ from the ONNX graph's")
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        error_norm = np.linalg.norm(actual - expected)
        expected_norm = max(1.0, float(np.linalg.norm(expected)))
        if not error_norm <= MAX_RELATIVE_ERROR * expected_norm:
            raise AcclimateError(
                f"output check failed: relative error {error_norm / expected_norm:.2f} against the ONNX graph, "
                f"limit {MAX_RELATIVE_ERROR}"
            )


def _are_outputs_close(first_outputs: Sequence[np.ndarray], second_outputs: Sequence[np.ndarray]) -> bool:
    return all(np.allclose(*pair, rtol=1e-2, atol=1e-3) for pair in zip(first_outputs, second_outputs, strict=True))


def _check_frame_isolation(runtime: Runtime, _: Runtime, width: int, height: int) -> None:
    first_outputs = runtime(make_test_image(width, height))
    first_outputs_copy = [tensor.copy() for tensor in first_outputs]
    second_outputs = runtime(make_test_image(width, height, 1))
    if not all(map(np.array_equal, first_outputs, first_outputs_copy)):
        raise AcclimateError("isolation check failed: a later frame overwrote the outputs of an earlier frame")
    is_first_repeatable = _are_outputs_close(runtime(make_test_image(width, height)), first_outputs_copy)
    if not is_first_repeatable or not _are_outputs_close(runtime(make_test_image(width, height, 1)), second_outputs):
        raise AcclimateError("repeatability check failed: the same image gave different outputs")


def _check_thread_safety(runtime: Runtime, _: Runtime, width: int, height: int) -> None:
    test_images = [make_test_image(width, height, seed) for seed in range(THREAD_COUNT)]
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        concurrent_outputs = list(executor.map(runtime, test_images))
    if not all(map(_are_outputs_close, concurrent_outputs, map(runtime, test_images))):
        raise AcclimateError("thread safety check failed: concurrent and sequential calls gave different outputs")


def run_all_checks(runtime: Runtime, reference: Runtime, width: int, height: int) -> None:
    for run_check in check_outputs_match, _check_frame_isolation, _check_thread_safety:
        run_check(runtime, reference, width, height)

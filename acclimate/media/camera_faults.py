"""Distinguishes camera faults from difficult scenes, using a sparse grid of pixels.

Pixel values range from 0 to 255. A cell is the mean of 16 grid pixels, which reduces sensor noise by a factor of 4.
Detail is the magnitude of the Laplacian of the cells, divided by 4.
"""

from typing import Literal

import cv2
import numpy as np

from acclimate.media.images import Image
from schemas.messages import CameraFault

BlankFault = Literal["black", "covered"]

GRID_SIZE = (128, 72)
CELL_GRID_SIZE = (32, 18)
OVERLAY_CELL_ROWS = 3  # Cameras overlay a timestamp on this many rows of cells at the top and at the bottom.
OVERLAY_GRID_ROWS = OVERLAY_CELL_ROWS * GRID_SIZE[1] // CELL_GRID_SIZE[1]
MIN_TEXT_CONTRAST = 100
MIN_DETAIL = 2.75  # Bare asphalt measures 3.7.
# Detail decreases with brightness, so in dim images the threshold is a linear function of brightness.
DIM_DETAIL_OFFSET = 1
DIM_DETAIL_SLOPE = 0.05
DARK_THRESHOLD = 40
MAX_NOISE_STD_RATIO = 1.8  # Standard deviation over median detail: 1.3 for white noise, and far more for a scene.
FROZEN_TIMEOUT_S = 10.0
# A fraction of the brightness. An encoder keeps refining a repeated image, but by less than sensor noise.
MAX_REPEAT_CHANGE_FRACTION = 0.005
MOTION_THRESHOLD = 4
MAX_COLOR_RESIDUAL = 4
MAX_TINT_OFFSET = 4
MAX_TINT_SLOPE = 0.15
CLIPPING_THRESHOLD = 250


def detect_blank_fault(image: Image) -> BlankFault | None:
    """Return the fault if `image` has no content other than a timestamp overlay."""
    return _classify_blank_grid(_sample_gray_grid(image))


def is_monochrome(image: Image) -> bool:
    """Return whether `image` is gray apart from a slight uniform tint, as from a camera in infrared mode."""
    grid = _sample_grid(image).astype(np.float32)
    # Ignore the cells in which a channel clips, because clipping removes the tint.
    is_unclipped = _average_cells((grid >= CLIPPING_THRESHOLD).astype(np.float32)).max(2) == 0
    scene_rows = slice(OVERLAY_CELL_ROWS, -OVERLAY_CELL_ROWS)
    colors = _average_cells(grid)[scene_rows][is_unclipped[scene_rows]]
    if not len(colors):
        return False
    brightness = colors.mean(1, keepdims=True)
    if np.ptp(colors.mean(0)) > MAX_TINT_OFFSET + MAX_TINT_SLOPE * brightness.mean():
        return False
    design_matrix = np.c_[brightness, np.ones_like(brightness)]
    residuals = colors - design_matrix @ np.linalg.lstsq(design_matrix, colors, rcond=None)[0]
    return bool(np.abs(residuals).max() < MAX_COLOR_RESIDUAL)


class FaultDetector:
    """Detects the faults of one camera. `timestamp_s` must not decrease between calls."""

    def __init__(self) -> None:
        self._reference_grid: np.ndarray | None = None
        self._last_change_s = 0.0

    def detect_fault(self, image: Image, timestamp_s: float) -> CameraFault | None:
        gray_grid = _sample_gray_grid(image)
        if self._reference_grid is None or not _is_repeated(gray_grid, self._reference_grid):
            self._reference_grid = gray_grid
            self._last_change_s = timestamp_s
        is_frozen = timestamp_s - self._last_change_s >= FROZEN_TIMEOUT_S
        return _classify_blank_grid(gray_grid) or ("frozen" if is_frozen else None)


def _sample_grid(image: Image) -> Image:
    return cv2.resize(image, GRID_SIZE, interpolation=cv2.INTER_NEAREST)


def _sample_gray_grid(image: Image) -> np.ndarray:
    return cv2.cvtColor(_sample_grid(image), cv2.COLOR_BGR2GRAY).astype(np.float32)


def _average_cells(grid: np.ndarray) -> np.ndarray:
    return cv2.resize(grid, CELL_GRID_SIZE, interpolation=cv2.INTER_AREA)


def _classify_blank_grid(gray_grid: np.ndarray) -> BlankFault | None:
    cells = _average_cells(gray_grid)
    overlay_bands = gray_grid[:OVERLAY_GRID_ROWS], gray_grid[-OVERLAY_GRID_ROWS:]
    brightness = cv2.mean(cells[OVERLAY_CELL_ROWS:-OVERLAY_CELL_ROWS])[0]
    # Exclude a band only if it contains text, because a sparse scene can have all of its detail there.
    top_margin, bottom_margin = (
        OVERLAY_CELL_ROWS * bool(np.abs(band - brightness).max() > MIN_TEXT_CONTRAST) for band in overlay_bands
    )
    scene = cells[top_margin : len(cells) - bottom_margin]
    detail = np.abs(cv2.Laplacian(scene, -1)[1:-1, 1:-1]) / 4
    is_smooth = detail.max() < min(MIN_DETAIL, DIM_DETAIL_OFFSET + DIM_DETAIL_SLOPE * brightness)
    if brightness >= DARK_THRESHOLD:
        return "covered" if is_smooth else None
    return "black" if is_smooth or scene.std() < MAX_NOISE_STD_RATIO * np.median(detail) else None


def _is_repeated(gray_grid: np.ndarray, reference_grid: np.ndarray) -> bool:
    difference = gray_grid - reference_grid
    mean_change = np.abs(difference[OVERLAY_GRID_ROWS:-OVERLAY_GRID_ROWS]).mean()
    return bool(
        mean_change <= MAX_REPEAT_CHANGE_FRACTION * cv2.mean(reference_grid)[0]
        and np.abs(_average_cells(difference)[OVERLAY_CELL_ROWS:-OVERLAY_CELL_ROWS]).max() < MOTION_THRESHOLD
    )

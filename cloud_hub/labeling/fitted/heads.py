"""The trainable part of a fitted teacher, for each task. A head has the outputs and the loss of the task's expert."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from acclimate.media.images import Image
from acclimate.media.photometry import augment_lighting
from acclimate.tasks import get_task
from acclimate.training import classify, detect, segment
from acclimate.training.layers import build_conv_block
from acclimate.training.loop import Example
from cloud_hub.labeling.fitted.backbone import FEATURE_SCALE
from cloud_hub.labeling.fitted.plan import TOKEN_SIDE
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Output

FEATURE_DROPOUT = 0.15
TOKEN_CHANNELS = 192
PIXEL_CHANNELS = 32
CELL_CHANNELS = 96
CROP_TOKENS = 14, 10  # The width and height of a training crop.
BLACK_LEVEL = 8  # Added before the logarithm, so that the noise in dark pixels is not amplified without limit.


class Head(nn.Module):
    """Maps an image of the size in `spec`, and a backbone's tokens of it, to the task's output tensors.

    A view is one augmented version of a frame, whose tokens are computed once. An example is a random crop of a view.
    """

    input_count: ClassVar[int]  # The number of arguments of `forward_raw`.
    batch_size: ClassVar[int]
    learning_rate: ClassVar[float]

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self._image_size = spec.width, spec.height

    def make_view(self, image: Image, ground_truth: Annotation, rng: np.random.Generator) -> tuple[Image, Any]:
        """Return a randomly zoomed and flipped input image, and the `view_data` for `make_example`."""
        raise NotImplementedError

    def make_example(self, tokens: np.ndarray, view_data: Any, rng: np.random.Generator) -> Example:
        raise NotImplementedError

    def forward_raw(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    @torch.no_grad()
    def predict_output(self, tokens: np.ndarray, input_image: Image, frame_shape: tuple[int, ...]) -> Output:
        device = next(self.parameters()).device
        inputs = (torch.from_numpy(array[None]).to(device) for array in self._arrange_inputs(tokens, input_image))
        logits, *other_tensors = self.eval().forward_raw(*inputs)
        tensors = [tensor.cpu().numpy() for tensor in (self._activate_logits(logits), *other_tensors)]
        return get_task(self.spec.task).decode_output(tensors, self.spec, frame_shape)

    def _arrange_inputs(self, tokens: np.ndarray, input_image: Image) -> tuple[np.ndarray, ...]:
        """Return the arguments of `forward_raw` for an entire image."""
        raise NotImplementedError

    def _activate_logits(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def _get_token_grid(self, tokens: np.ndarray) -> np.ndarray:
        return tokens[1:].reshape(self.spec.height // TOKEN_SIDE, self.spec.width // TOKEN_SIDE, -1)


class ClassificationHead(Head):
    """A linear classifier on the class token, the mean of all patch tokens, and the mean of the central ones.

    The central tokens separate an object from its background, which changes most with the domain.
    """

    input_count = 1
    batch_size = 64
    learning_rate = 1e-3

    def __init__(self, spec: ModelSpec, channel_count: int) -> None:
        super().__init__(spec)
        self.layers = nn.Sequential(nn.Dropout(FEATURE_DROPOUT), nn.Linear(3 * channel_count, len(spec.classes)))

    def make_view(self, image: Image, ground_truth: Annotation, rng: np.random.Generator) -> tuple[Image, Any]:
        view, *targets = classify.make_example(image, ground_truth, self.spec, self._image_size, rng)
        return view, targets

    def make_example(self, tokens: np.ndarray, view_data: Any, rng: np.random.Generator) -> Example:
        return self._pool_tokens(tokens), *view_data

    def forward_raw(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(inputs[0] / FEATURE_SCALE),)

    def _arrange_inputs(self, tokens: np.ndarray, input_image: Image) -> tuple[np.ndarray, ...]:
        return (self._pool_tokens(tokens),)

    def _pool_tokens(self, tokens: np.ndarray) -> np.ndarray:
        grid = self._get_token_grid(tokens)
        top, left = (side // 4 for side in grid.shape[:2])
        center = grid[top : -top or None, left : -left or None]
        return np.concatenate([tokens[0], grid.mean((0, 1), np.float32), center.mean((0, 1), np.float32)])


class _DenseHead(Head):
    """Doubles the resolution of the token grid, and adds local contrast, which locates what is smaller than a token."""

    input_count = 2
    batch_size = 12
    learning_rate = 4e-3

    def __init__(self, spec: ModelSpec, channel_count: int) -> None:
        super().__init__(spec)
        self.token_branch = nn.Sequential(
            nn.Dropout2d(FEATURE_DROPOUT),
            build_conv_block(channel_count, TOKEN_CHANNELS, 1),
            build_conv_block(TOKEN_CHANNELS, TOKEN_CHANNELS, 3),
            nn.Conv2d(TOKEN_CHANNELS, 4 * CELL_CHANNELS, 1),
            nn.PixelShuffle(2),
        )
        self.pixel_branch = nn.Sequential(
            nn.Conv2d(3, PIXEL_CHANNELS, 6, stride=4, padding=1, bias=False),
            nn.BatchNorm2d(PIXEL_CHANNELS),
            nn.ReLU(inplace=True),
            build_conv_block(PIXEL_CHANNELS, PIXEL_CHANNELS, 3),
            nn.Conv2d(PIXEL_CHANNELS, CELL_CHANNELS, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(CELL_CHANNELS),
        )
        self.neck = nn.Sequential(*(build_conv_block(CELL_CHANNELS, CELL_CHANNELS, 3) for _ in range(2)))
        self._crop_size = np.minimum(np.multiply(CROP_TOKENS, TOKEN_SIDE), self._image_size)

    def _arrange_inputs(self, tokens: np.ndarray, input_image: Image) -> tuple[np.ndarray, ...]:
        return self._get_token_grid(tokens), input_image

    def _run_neck(self, token_grid: Tensor, pixels: Tensor) -> Tensor:
        log_pixels = (pixels.permute(0, 3, 1, 2).float() + BLACK_LEVEL).log()
        local_means = F.avg_pool2d(log_pixels, TOKEN_SIDE).mean(1, keepdim=True)
        contrast = log_pixels - F.interpolate(local_means, scale_factor=TOKEN_SIDE, mode="bilinear")
        features = self.token_branch(token_grid.permute(0, 3, 1, 2) / FEATURE_SCALE)
        return self.neck(features + self.pixel_branch(contrast))

    def _align_crop(self, center: np.ndarray) -> np.ndarray:
        """Return the origin, in pixels, of the crop of whole tokens that is nearest to `center`."""
        origin = (center - self._crop_size / 2).clip(0, self._image_size - self._crop_size)
        return np.rint(origin / TOKEN_SIDE).astype(int) * TOKEN_SIDE

    def _crop_inputs(self, tokens: np.ndarray, view: Image, origin: np.ndarray, rng: np.random.Generator) -> Example:
        """Crop both inputs. The pixels get a new lighting in each example, which the tokens cannot."""
        token_grid, pixels = (self._crop_grid(grid, origin) for grid in self._arrange_inputs(tokens, view))
        return token_grid, augment_lighting(pixels, view, rng)

    def _crop_grid(self, grid: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Crop `grid`, which covers the image at any resolution."""
        stride = self.spec.height // len(grid)
        (left, top), (right, bottom) = origin // stride, (origin + self._crop_size) // stride
        return grid[top:bottom, left:right]


class DetectionHead(_DenseHead):
    def __init__(self, spec: ModelSpec, channel_count: int) -> None:
        super().__init__(spec, channel_count)
        self.scores, self.edges = detect.build_output_layers(CELL_CHANNELS, len(spec.classes))

    def make_view(self, image: Image, ground_truth: Annotation, rng: np.random.Generator) -> tuple[Image, Any]:
        view, labels = detect.sample_crop(image, ground_truth, self.spec, self._image_size, rng)
        return view, (view, labels)

    def make_example(self, tokens: np.ndarray, view_data: Any, rng: np.random.Generator) -> Example:
        view, labels = view_data
        origin = self._align_crop(labels.sample_center(self._image_size, self._crop_size, rng))
        crop_labels = replace(labels, boxes=labels.boxes - np.tile(origin, 2))
        return *self._crop_inputs(tokens, view, origin, rng), *detect.build_targets(crop_labels, tuple(self._crop_size))

    def forward_raw(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        hidden = self._run_neck(*inputs)
        return self.scores(hidden), detect.decode_edges(self.edges(hidden), detect.EDGE_OFFSET)

    def _activate_logits(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


class SegmentationHead(_DenseHead):
    def __init__(self, spec: ModelSpec, channel_count: int) -> None:
        super().__init__(spec, channel_count)
        self.logits = nn.Sequential(
            nn.Conv2d(CELL_CHANNELS, len(spec.classes), 1), nn.Upsample(scale_factor=4, mode="bilinear")
        )

    def make_view(self, image: Image, ground_truth: Annotation, rng: np.random.Generator) -> tuple[Image, Any]:
        view, class_indices, known_mask = segment.make_example(image, ground_truth, self.spec, self._image_size, rng)
        return view, (view, class_indices.astype(np.int16), known_mask)

    def make_example(self, tokens: np.ndarray, view_data: Any, rng: np.random.Generator) -> Example:
        view, class_indices, known_mask = view_data
        origin = self._align_crop(rng.uniform(0, self._image_size))
        crop_indices = self._crop_grid(class_indices, origin).astype(np.int64)
        return *self._crop_inputs(tokens, view, origin, rng), crop_indices, known_mask

    def forward_raw(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (self.logits(self._run_neck(*inputs)),)


def build_head(spec: ModelSpec, channel_count: int) -> Head:
    head_types = {"detect": DetectionHead, "classify": ClassificationHead, "segment": SegmentationHead}
    return head_types[spec.task](spec, channel_count)

"""A frozen DINOv2 model that maps images to int8 features. It runs in int8 on a CPU, and in bfloat16 on a GPU."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel

from acclimate.errors import AcclimateError
from acclimate.graphs.quantization import quantize_matrix_products
from acclimate.media import images
from acclimate.media.images import Image
from acclimate.runtimes import OnnxRuntime
from acclimate.training.export import export_graph
from acclimate.training.layers import Normalize
from acclimate.training.precision import select_device, use_mixed_precision
from acclimate.utils import filesystem
from cloud_hub.labeling.fitted.plan import CPU_BACKBONE, GPU_BACKBONE, TOKEN_SIDE
from cloud_hub.labeling.pretrained import load_pretrained

TAP_COUNT = 3  # Features come from this many evenly spaced layers: early ones locate, and late ones recognize.
FEATURE_SCALE = 16  # The int8 value of one standard deviation.


def select_backbone() -> str:
    return GPU_BACKBONE if select_device().type == "cuda" else CPU_BACKBONE


class _TappedEncoder(nn.Module):
    """Maps embedded tokens to the concatenation of the normalized outputs of TAP_COUNT of `layers`."""

    def __init__(self, layers: nn.ModuleList, width: int) -> None:
        super().__init__()
        self.layers = layers
        self._width = width
        self._tap_depths = [-(-len(layers) * tap // TAP_COUNT) for tap in range(1, TAP_COUNT + 1)]

    def forward(self, tokens: Tensor) -> Tensor:
        outputs = [tokens]
        for layer in self.layers:
            outputs.append(layer(outputs[-1]))
        return torch.cat([F.layer_norm(outputs[depth], (self._width,)) for depth in self._tap_depths], 2)


class Backbone:
    def __init__(self, name: str) -> None:
        model: Any = load_pretrained(AutoModel, name, "teacher backbone").float().eval().requires_grad_(False)
        if model.config.model_type != "dinov2":
            raise AcclimateError(f"invalid teacher backbone {name!r}: it is {model.config.model_type}, not dinov2")
        self.channel_count: int = TAP_COUNT * model.config.hidden_size
        self._patch_side = model.config.patch_size
        self._device = select_device()
        self._embed_tokens = nn.Sequential(Normalize(), model.embeddings).to(self._device)
        encoder = _TappedEncoder(model.encoder.layer, model.config.hidden_size).to(self._device)
        is_gpu = self._device.type == "cuda"
        self._encoder = encoder if is_gpu else OnnxRuntime(_load_int8_graph(encoder, model.config.hidden_size), 1)

    @torch.no_grad()
    def extract_features(self, input_images: Sequence[Image]) -> list[np.ndarray]:
        """Return one (tokens, channels) array for each image: the class token, then the patch tokens by row.

        The images must have one size, with sides that are multiples of TOKEN_SIDE.
        """
        height, width = (side // TOKEN_SIDE * self._patch_side for side in input_images[0].shape[:2])
        batch = np.concatenate([images.to_tensor(images.resize_image(image, width, height)) for image in input_images])
        tokens = self._embed_tokens(torch.from_numpy(batch).to(self._device))
        if isinstance(encoder := self._encoder, OnnxRuntime):
            # One image per thread is faster than one image on all threads, and follows the worker's share of cores.
            with ThreadPoolExecutor(torch.get_num_threads()) as executor:
                features = list(executor.map(lambda row: encoder.run(row[None])[0][0], tokens.numpy()))
        else:
            with use_mixed_precision(self._device):
                features = list(encoder(tokens).float().cpu().numpy())
        return [np.rint(rows * FEATURE_SCALE).clip(-127, 127).astype(np.int8) for rows in features]


def _load_int8_graph(encoder: nn.Module, width: int) -> bytes:
    """Return `encoder` as an int8 ONNX graph, which is cached on disk under the hash of its weights."""
    digest = hashlib.sha256()
    for parameter in encoder.parameters():
        digest.update(parameter.numpy())
    path = filesystem.get_cache_directory() / "backbones" / f"{digest.hexdigest()}.onnx"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            graph = export_graph(encoder, torch.zeros(1, 2, width), "tokens", ["features"], dynamic_axis=1)
            filesystem.write_atomically(path, quantize_matrix_products(graph))
    return path.read_bytes()


@cache
def load_backbone(name: str) -> Backbone:
    return Backbone(name)

"""Builds the embedding model: a frozen MobileNetV3-small, truncated at stride 16."""

import timm
import torch
from torch import Tensor, nn

from acclimate.inference import embeddings
from acclimate.training.export import export_onnx
from acclimate.training.layers import Normalize

BACKBONE = "mobilenetv3_small_100.lamb_in1k"


class _EmbeddingNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.normalise = Normalize()
        self.backbone = timm.create_model(BACKBONE, pretrained=True, features_only=True, out_indices=(0, 3))

    def forward(self, images: Tensor) -> Tensor:
        """Return the channel means and standard deviations of each feature level, concatenated."""
        statistics = []
        for level in self.backbone(self.normalise(images)):
            mean = level.mean((2, 3))
            statistics += [mean, ((level * level).mean((2, 3)) - mean * mean).relu().sqrt()]
        return torch.cat(statistics, 1)


def build_embedding_model() -> bytes:
    return export_onnx(_EmbeddingNetwork(), *embeddings.INPUT_SIZE, ["signature"])

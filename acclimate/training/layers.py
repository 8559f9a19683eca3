"""Layers that the networks share."""

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models.mobilenetv3 import MobileNetV3Features
from torch import Tensor, nn

from acclimate.errors import AcclimateError


class Normalize(nn.Module):
    """ImageNet normalization. It is part of each graph, so that a device passes every model the same input."""

    mean: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(IMAGENET_DEFAULT_MEAN).view(1, 3, 1, 1))
        self.register_buffer("scale", 1 / torch.tensor(IMAGENET_DEFAULT_STD).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) * self.scale


def build_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def build_feature_pyramid(backbone: str, pretrained: bool, strides: tuple[int, ...]) -> tuple[nn.Module, list[int]]:
    """Return a timm backbone that outputs feature maps at `strides`, and the channel count of each map.

    With `pretrained` ImageNet weights, the layers up to stride 4 are frozen: they cost the most to train and need the
    least change. Retraining leaves them trainable, because a change of illumination affects them first.
    """
    stages = timm.create_model(backbone, features_only=True).feature_info.get_dicts(["reduction", "module"])
    available_strides = [stage["reduction"] for stage in stages]
    if not set(strides) <= set(available_strides):
        raise AcclimateError(
            f"unsupported backbone {backbone}: it has features at strides {available_strides}, "
            f"but strides {strides} are required"
        )
    out_indices = list(map(available_strides.index, strides))
    model = timm.create_model(backbone, pretrained, features_only=True, out_indices=out_indices)
    if isinstance(model, MobileNetV3Features):
        # Truncate after the stage that reaches the largest stride. The wide stages after it cost a fifth of the time.
        downsampling_indices = [index for index, stage in enumerate(model.blocks) if _is_downsampling(stage)]
        for index in range(downsampling_indices[available_strides.index(max(strides)) - 1] + 1, len(model.blocks)):
            model.blocks[index] = nn.Identity()
    early_prefixes = tuple(f"{stage['module']}." for stage in stages if stage["reduction"] <= 4)
    parameters = list(model.named_parameters())
    early_indices = (index for index, (name, _) in enumerate(parameters) if name.startswith(early_prefixes))
    last_early_index = max(early_indices, default=-1)
    for _, parameter in parameters[: last_early_index + 1] if pretrained else ():
        parameter.requires_grad_(False)
    with torch.no_grad():
        return model, [level.shape[1] for level in model.eval()(torch.zeros(1, 3, 64, 64))]


def _is_downsampling(stage: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d) and layer.stride == (2, 2) for layer in stage.modules())

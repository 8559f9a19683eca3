"""Selects the torch device and the floating-point precision."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def use_mixed_precision(device: torch.device) -> torch.autocast:
    """Autocast to bfloat16 if `device` supports it natively. Emulated bfloat16 is far slower than float32."""
    is_gpu = device.type == "cuda"
    has_native_bfloat16 = torch.cuda.is_bf16_supported(False) if is_gpu else torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=has_native_bfloat16)


def keep_depthwise_in_float32(network: nn.Module) -> None:
    """Exempt depthwise convolutions from CPU autocast. Their bfloat16 gradients take longer than all other layers'."""

    def forward_in_float32(forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return forward(features)
        with torch.autocast("cpu", enabled=False):
            return forward(features.float()).bfloat16()

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1 and layer.weight.requires_grad:
            layer.forward = partial(forward_in_float32, layer.forward)  # type: ignore[method-assign]

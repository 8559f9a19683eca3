"""The Muon optimizer (Jordan et al., 2024): momentum, with each layer's update orthogonalized.

It needs far fewer steps than AdamW on these small networks. `torch.optim.Muon` does not support convolutions, and
computes in bfloat16, which most CPUs emulate.
"""

from functools import partial

import torch
from torch import Tensor, nn

# Orthogonalizing a larger layer's update costs a CPU more than the rest of the step. Such layers use AdamW instead,
# with a lower learning rate.
MAX_MUON_WEIGHTS = 200_000
LARGE_LAYER_LR_MULTIPLIER = 0.2
MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def create_optimizers(parameters: list[nn.Parameter]) -> list[tuple[torch.optim.Optimizer, float]]:
    """Partition `parameters` among optimizers, and return each optimizer with its learning rate multiplier."""
    matrices = [parameter for parameter in parameters if parameter.ndim > 1 and min(parameter.shape[:2]) >= 16]
    muon_matrices = [matrix for matrix in matrices if matrix.numel() <= MAX_MUON_WEIGHTS]
    large_matrices = [matrix for matrix in matrices if matrix.numel() > MAX_MUON_WEIGHTS]
    # These are biases, normalization parameters, depthwise filters and narrow output layers.
    small_parameters = [parameter for parameter in parameters if not any(parameter is matrix for matrix in matrices)]
    create_adamw = partial(torch.optim.AdamW, weight_decay=0, fused=True)
    groups = (
        (Muon, muon_matrices, 1.0),
        (create_adamw, small_parameters, 1.0),
        (create_adamw, large_matrices, LARGE_LAYER_LR_MULTIPLIER),
    )
    return [
        (create_optimizer(group_parameters, lr=0), lr_multiplier)
        for create_optimizer, group_parameters, lr_multiplier in groups
        if group_parameters
    ]


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: list[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            gradient = parameter.grad.flatten(1)
            velocity = self.state[parameter].setdefault("velocity", torch.zeros_like(gradient))
            update = gradient.lerp(velocity.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
            # This scale matches the update's magnitude to AdamW's, so that both can use one learning rate.
            step_size = group["lr"] * 0.2 * max(update.shape) ** 0.5
            parameter.sub_(_orthogonalize_matrix(update).reshape(parameter.shape), alpha=step_size)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    linear_coefficient, cubic_coefficient, quintic_coefficient = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        gram_polynomial = torch.addmm(gram, gram, gram, beta=cubic_coefficient, alpha=quintic_coefficient)
        matrix = torch.addmm(matrix, gram_polynomial, matrix, beta=linear_coefficient)
    return matrix

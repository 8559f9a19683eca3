"""Trains a LoRA adapter for a graph's tail, on trunk activations that are computed once and cached."""

from collections.abc import Callable, Sequence

import numpy as np
import peft
import torch
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.inference import weight_deltas
from acclimate.media import images
from acclimate.media.photometry import augment_lighting
from acclimate.runtimes import OnnxRuntime
from acclimate.training.export import find_weight_spans
from acclimate.training.loop import compute_lr_factor
from acclimate.training.onnx_tail import GraphTail
from acclimate.training.precision import keep_depthwise_in_float32, use_mixed_precision
from acclimate.training.task_registry import get_task_module
from acclimate.utils.tqdm_lock import use_thread_lock_in_tqdm
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation

RANK = 8
LEARNING_RATE = 2.5e-3
DEFAULT_STEPS = 60
MIN_CACHED_VIEWS = 64  # Randomly zoomed and flipped views, distributed evenly over the frames.

use_thread_lock_in_tqdm()  # peft creates a progress bar when it merges an adapter.


class TailTuner:
    """Holds a graph's tail, and the trunk's activations for augmented views of `frames`."""

    def __init__(self, graph: bytes, spec: ModelSpec, frames: Sequence[tuple[bytes, Annotation]]) -> None:
        self._task_module = get_task_module(spec)
        self._rng = np.random.default_rng(0)
        self.tail = GraphTail(graph, spec)
        keep_depthwise_in_float32(self.tail)
        trunk_runtime = OnnxRuntime(self.tail.split_graph()[0], threads=1)
        crop_size = spec.width, spec.height
        self._cached_examples = []
        for index in range(max(MIN_CACHED_VIEWS, len(frames))):
            jpeg, ground_truth = frames[index % len(frames)]
            image = images.decode_image(jpeg)
            crop, *targets = self._task_module.make_example(image, ground_truth, spec, crop_size, self._rng)
            activations = trunk_runtime(augment_lighting(crop, image, self._rng))
            self._cached_examples.append(([activation[0] for activation in activations], targets))

    def compute_loss(self) -> Tensor:
        """Return the loss on a random batch of the cached examples."""
        indices = self._rng.choice(len(self._cached_examples), self._task_module.TUNING_BATCH_SIZE)
        inputs, targets = zip(*(self._cached_examples[index] for index in indices), strict=True)
        with use_mixed_precision(torch.device("cpu")):
            raw_outputs = self.tail(*collate_batch(inputs))
        return self._task_module.compute_loss(raw_outputs, *collate_batch(targets))

    def train_round(self, weight_change: np.ndarray, step_count: int, rng: np.random.Generator) -> np.ndarray:
        """Train new LoRA factors on top of the fleet's accumulated `weight_change`, for one federated round.

        Return each layer's B, A and bias change as one flat vector, in the order that the adapter learner expects.
        """
        self.tail.set_weight_change(weight_change)
        layers = self.tail.dense_layers
        initial_biases = [None if layer.bias is None else layer.bias.detach().clone() for layer in layers]
        factors = fit_lora(self.tail, layers, self.compute_loss, step_count, LEARNING_RATE, int(rng.integers(2**31)))
        bias_changes = (
            [] if initial_bias is None else [layer.bias - initial_bias]
            for layer, initial_bias in zip(layers, initial_biases, strict=True)
        )
        tensors = [
            tensor
            for factor_pair, bias_change in zip(factors, bias_changes, strict=True)
            for tensor in (*factor_pair, *bias_change)
        ]
        return torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()


def train_adapter(
    graph: bytes,
    spec: ModelSpec,
    frames: Sequence[tuple[bytes, Annotation]],
    steps: int = DEFAULT_STEPS,
    strength: float = 1,
) -> bytes:
    """Train an adapter on `frames`, and return `strength` times its weight change as a delta for `graph`."""
    tuner = TailTuner(graph, spec, frames)
    tail = tuner.tail
    fit_lora(tail, tail.dense_layers, tuner.compute_loss, steps, LEARNING_RATE)
    tail.scale_weight_change(strength)
    tuned_names = {name for layer_names in tail.weight_names for name in layer_names}
    patch = weight_deltas.create_delta(graph, tail.export_graph(), find_weight_spans(graph, tuned_names))
    assert patch
    return patch


def collate_batch(examples: Sequence[Sequence[np.ndarray]]) -> list[Tensor]:
    """Stack each field of `examples` into a tensor. 4-D tensors are channels-last, which a CPU convolves fastest."""
    tensors = (torch.from_numpy(np.stack(column)) for column in zip(*examples, strict=True))
    return [tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor for tensor in tensors]


def fit_lora(
    network: nn.Module,
    layers: Sequence[nn.Module],
    compute_loss: Callable[[], Tensor],
    steps: int,
    learning_rate: float,
    seed: int = 0,
) -> Sequence[tuple[Tensor, Tensor]]:
    """Train low-rank updates and the biases of `layers`, merge them into `network`, and return each layer's B and A."""
    torch.manual_seed(seed)
    layer_names = [name for name, module in network.named_modules() if module in layers]
    peft_model = peft.get_peft_model(
        network,
        peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layer_names, bias="lora_only"),
    )
    trainable_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable_parameters, fused=True)
    for step in range(steps):
        if not (loss := compute_loss()).isfinite():
            raise AcclimateError(f"tuning diverged at step {step}: the loss is not finite")
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = learning_rate * compute_lr_factor(step, steps)
        optimizer.step()
    lora_layers = [network.get_submodule(name) for name in layer_names]
    factors = [
        (layer.get_parameter("lora_B.default.weight"), layer.get_parameter("lora_A.default.weight"))
        for layer in lora_layers
    ]
    peft_model.merge_and_unload()
    return factors

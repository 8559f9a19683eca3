"""End-to-end training of an expert, for any task."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import safetensors.torch
import torch

from acclimate.errors import AcclimateError
from acclimate.graphs.importer import embed_spec
from acclimate.media import images
from acclimate.media.photometry import augment_lighting
from acclimate.training import muon
from acclimate.training.export import export_onnx
from acclimate.training.plugin_api import Strata, TrainingJob
from acclimate.training.precision import keep_depthwise_in_float32, select_device, use_mixed_precision
from acclimate.training.task_registry import get_task_module
from schemas.manifest import ModelSpec

Example = tuple[np.ndarray, ...]  # The inputs of a network, followed by their targets.


@dataclass(frozen=True)
class TrainedModel:
    graph: bytes
    checkpoint: bytes


def compute_lr_factor(step: float, steps: int) -> float:
    """Return the learning rate multiplier at `step`: a short linear warm-up, a plateau, and a linear decay to 0."""
    return min((step + 1) / min(15, steps / 8), 1.0, 1.5 * (1 - step / steps))


def train_expert(
    spec: ModelSpec,
    backbone: str,
    strata: Strata,
    steps: int,
    checkpoint: bytes | None = None,
    progress: Callable[[float], None] = lambda fraction: None,
    seed: int = 0,
    max_duration_s: float = math.inf,
    strength: float = 1,
) -> TrainedModel:
    """Train the task's built-in network, starting from `checkpoint` or else from ImageNet weights.

    The result has the fraction `strength` of the weight change from `checkpoint`.
    """
    task_module = get_task_module(spec)
    torch.manual_seed(seed)
    network = task_module.Network(spec, backbone, pretrained=checkpoint is None)
    if checkpoint:
        network.load_state_dict(safetensors.torch.load(checkpoint))
    learning_rate = task_module.RETRAINING_LEARNING_RATE if checkpoint else task_module.INITIAL_LEARNING_RATE
    fit_network(network, TrainingJob(spec, strata, steps, progress, max_duration_s), learning_rate, seed)
    if checkpoint and strength != 1:
        _interpolate_weights(network, safetensors.torch.load(checkpoint), 1 - strength)
    graph = export_onnx(network, spec.width, spec.height, task_module.OUTPUT_NAMES)
    return TrainedModel(embed_spec(graph, spec), serialize_weights(network))


def _interpolate_weights(network: torch.nn.Module, other_weights: dict[str, torch.Tensor], fraction: float) -> None:
    """Move the weights and the normalization statistics of `network` by `fraction` toward `other_weights`."""
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(other_weights[name].to(tensor.device), fraction)


def serialize_weights(network: torch.nn.Module, metadata: dict[str, str] | None = None) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    return safetensors.torch.save(tensors, metadata)


def fit_network(network: Any, job: TrainingJob, learning_rate: float, seed: int = 0) -> None:
    """Train `network` in place. Its `forward_raw` must return what the task module's `compute_loss` takes."""
    task_module = get_task_module(job.spec)
    rng = np.random.default_rng(seed)
    frames = job.frames(rng)

    def sample_examples(step: int) -> Iterator[Example]:
        batch_size, crop_size = task_module.BATCH_SCHEDULE[step % len(task_module.BATCH_SCHEDULE)]
        for image, ground_truth in islice(frames, batch_size // task_module.VIEWS_PER_FRAME):
            for _ in range(task_module.VIEWS_PER_FRAME):
                crop, *targets = task_module.make_example(image, ground_truth, job.spec, crop_size, rng)
                yield images.to_tensor(augment_lighting(crop, image, rng))[0], *targets

    optimize_network(
        network,
        sample_examples,
        task_module.compute_loss,
        job.steps,
        learning_rate,
        job.progress,
        1,
        job.max_duration_s,
    )


def optimize_network(
    network: Any,
    sample_examples: Callable[[int], Iterable[Example]],
    compute_loss: Callable[..., torch.Tensor],
    steps: int,
    learning_rate: float,
    progress: Callable[[float], None],
    input_count: int = 1,
    max_duration_s: float = math.inf,
) -> None:
    """Run `steps` optimizer steps, each on the batch that `sample_examples` returns for the step's index.

    The first `input_count` arrays of an example go to `network.forward_raw`, and the others to `compute_loss`.
    If the steps would take longer than `max_duration_s`, the learning rate schedule follows the clock instead.
    """
    device = select_device()
    network.to(device, memory_format=torch.channels_last).train()
    keep_depthwise_in_float32(network)
    parameters = list(network.parameters())
    optimizers = muon.create_optimizers(parameters)
    start_s = time.monotonic()
    for step, batch in enumerate(_prefetch_batches(sample_examples, steps)):
        scheduled_step = max(step, steps * (time.monotonic() - start_s) / max_duration_s)
        if scheduled_step >= steps:
            break
        tensors = [torch.from_numpy(column).to(device) for column in batch]
        with use_mixed_precision(device):
            raw_outputs = network.forward_raw(*tensors[:input_count])
        loss = compute_loss(raw_outputs, *tensors[input_count:])
        if not loss.isfinite():
            raise AcclimateError(f"training diverged at step {step}: the loss is not finite")
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 10)
        for optimizer, lr_multiplier in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate * lr_multiplier * compute_lr_factor(scheduled_step, steps)
            optimizer.step()
        progress(min((scheduled_step + 1) / steps, 1))


def _prefetch_batches(sample_examples: Callable[[int], Iterable[Example]], steps: int) -> Iterator[list[np.ndarray]]:
    """Yield each step's batch while another thread builds the next, because torch does not keep all cores busy."""

    def build_batch(step: int) -> list[np.ndarray]:
        return [np.stack(column) for column in zip(*sample_examples(step), strict=True)]

    with ThreadPoolExecutor(1) as executor:
        futures = (executor.submit(build_batch, step) for step in range(steps))
        for future, _ in pairwise(chain(futures, [None])):
            assert future
            yield future.result()

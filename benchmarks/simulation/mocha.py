"""A re-implementation of MOCHA as published.

The simplifications are in its favor: an alarm uploads the window that raised it, the cache always holds every expert,
a pool takes only frames of the scene that was classified, and an adapter that would lower the accuracy is not used.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import safetensors.torch
import torch
from torch import nn

from acclimate.config.remote_settings import TuningSettings
from acclimate.media.images import decode_image, to_tensor
from acclimate.runtimes import OnnxRuntime
from acclimate.training.export import export_onnx
from acclimate.training.loop import TrainedModel
from acclimate.training.lora import collate_batch, fit_lora
from acclimate.training.onnx_tail import GraphTail
from acclimate.training.precision import keep_depthwise_in_float32, use_mixed_precision
from acclimate.training.task_registry import TASK_MODULES
from benchmarks.data import hash_source, load_or_compute
from benchmarks.simulation.baselines import RECENT_FRAME_COUNT, WindowedMethod
from benchmarks.simulation.clock import (
    SimulatedFrame,
    compute_transfer_s,
    count_distinct_images,
    find_most_common_scene,
)
from benchmarks.simulation.environment import (
    TUNING_IMAGE_COUNTS,
    LazyModel,
    SimulationEnvironment,
    find_nearest_level,
    hash_images,
    hash_tuner_source,
)
from benchmarks.simulation.method import Drives, SimulationConfig
from benchmarks.simulation.scenes import DAY, SceneImage
from schemas.domain import Domain, sort_by_distance

THRESHOLD_STD_FACTOR = 0.4  # The paper's k.
REFERENCE_IMAGE_COUNT = 200
COVARIANCE_SHRINKAGE = 0.1
HEAD_LAYER_COUNTS = {"detect": 7, "classify": 3, "segment": 4}  # The layers between the backbone and the outputs.


def hash_mocha_source() -> str:
    return hash_tuner_source() + hash_source("benchmarks/simulation/mocha.py")[:8]


@cache
def compute_novelty_scores(
    environment: SimulationEnvironment, model: LazyModel, images: tuple[SceneImage, ...]
) -> dict[SceneImage, float]:
    """Return each image's Mahalanobis distance in the pooled features of `model`, minus the paper's threshold."""
    spec = environment.spec

    def load_features(images: tuple[SceneImage, ...]) -> np.ndarray:
        def compute_features() -> np.ndarray:
            backbone_graph = GraphTail(model.trained_model.graph, spec, HEAD_LAYER_COUNTS[spec.task]).split_graph()[0]
            backbone = OnnxRuntime(backbone_graph, 1)
            outputs = (backbone(environment.task.prepare_image(image.pixels, spec)) for image in images)
            return np.array(
                [
                    np.concatenate([tensor.reshape(tensor.shape[1], -1).mean(1) for tensor in feature_maps])
                    for feature_maps in outputs
                ]
            )

        return load_or_compute(("features", hash_mocha_source(), model.key, hash_images(images)), compute_features)

    splits = environment.scenes[model.scene]
    reference_images = tuple((splits.pool if model.retraining_steps else splits.pretraining)[:REFERENCE_IMAGE_COUNT])
    reference_features = load_features(reference_images)
    # Classification fits one Gaussian per class. The other tasks have no single class per image and fit only one.
    class_names = np.array(
        [image.ground_truth.output.names[0] if spec.task == "classify" else "" for image in reference_images]
    )
    class_means = {name: reference_features[class_names == name].mean(0) for name in set(class_names)}
    covariance = np.cov(reference_features - [class_means[name] for name in class_names], rowvar=False)
    inverse_covariance = np.linalg.inv(
        (1 - COVARIANCE_SHRINKAGE) * covariance
        + COVARIANCE_SHRINKAGE * covariance.diagonal().mean() * np.eye(len(covariance))
    )

    def compute_distances(features: np.ndarray) -> np.ndarray:
        return np.min(
            [(((features - mean) @ inverse_covariance) * (features - mean)).sum(1) for mean in class_means.values()], 0
        )

    reference_distances = compute_distances(reference_features)
    threshold = reference_distances.mean() + THRESHOLD_STD_FACTOR * reference_distances.std()
    return dict(zip(images, compute_distances(load_features(images)) - threshold, strict=True))


@dataclass(frozen=True)
class LoraConfig:
    """The LoRA hyperparameters that the paper does not specify. `layer_index` counts only the dense layers."""

    layer_index: int
    learning_rate: float
    steps: int

    def train_graph(self, environment: SimulationEnvironment, base_model: LazyModel, samples: list) -> bytes:
        """Fit a one-layer LoRA to `samples`, and return the merged ONNX graph."""
        spec = environment.spec
        task_module = TASK_MODULES[spec.task]
        rng = np.random.default_rng(0)
        network = task_module.Network(spec, environment.task.DEFAULT_BACKBONE, pretrained=False)
        network.load_state_dict(safetensors.torch.load(base_model.trained_model.checkpoint))
        network.to(memory_format=torch.channels_last).eval()
        keep_depthwise_in_float32(network)
        dense_layers = [
            module
            for module in network.modules()
            if isinstance(module, nn.Conv2d | nn.Linear) and getattr(module, "groups", 1) == 1
        ]
        decoded_samples = [(decode_image(jpeg), annotation) for jpeg, annotation in samples]
        batch_size, crop_size = task_module.BATCH_SCHEDULE[0]

        def compute_loss() -> torch.Tensor:
            examples = (
                task_module.make_example(*decoded_samples[index], spec, crop_size, rng)
                for index in rng.choice(len(decoded_samples), batch_size)
            )
            inputs, *targets = collate_batch([(to_tensor(image)[0], *labels) for image, *labels in examples])
            with use_mixed_precision(torch.device("cpu")):
                raw_outputs = network.forward_raw(inputs)
            return task_module.compute_loss(raw_outputs, *targets)

        fit_lora(network, [dense_layers[self.layer_index]], compute_loss, self.steps, self.learning_rate)
        return export_onnx(network, spec.width, spec.height, task_module.OUTPUT_NAMES)

    def get_tuned_model(
        self, environment: SimulationEnvironment, base_model: LazyModel, scene: Domain, image_count: int
    ) -> LazyModel:
        level = find_nearest_level(TUNING_IMAGE_COUNTS, image_count)

        def tune_model() -> TrainedModel:
            samples = environment.build_samples(environment.scenes[scene].pool[:level])
            return TrainedModel(self.train_graph(environment, base_model, samples), b"")

        key = "lora", hash_mocha_source(), self, base_model.key[1:], scene, level, environment.label_key
        return environment.register_model(key, base_model.scene, tune_model)


class Mocha(WindowedMethod):
    """Retrains once a new domain has `min_image_count` images. None disables retraining, and `lora=None` tuning."""

    def __init__(
        self,
        config: SimulationConfig,
        drives: Drives,
        frames_per_window: int,
        min_image_count: int | None,
        lora: LoraConfig | None,
        initial_scene: Domain = DAY,
        force_time_of_day: bool = False,
    ) -> None:
        super().__init__(config, drives, frames_per_window)
        self._min_image_count = min_image_count
        self._lora = lora
        self._force_time_of_day = force_time_of_day
        self._registry = {scene: self.environment.get_oracle(scene) for scene in config.known_scenes}
        self.serving_models = [self._registry[initial_scene]] * len(drives)
        self.target_models = list(self.serving_models)
        self._pools: dict[Domain, list[SimulatedFrame]] = defaultdict(list)
        self._collected_domains: set[Domain] = set(config.known_scenes)  # These have an expert or a submitted job.
        self._device_domains: list[Domain] = [initial_scene] * len(drives)
        self._labeled_frames: list[list[SimulatedFrame]] = [[] for _ in drives]
        self._is_tuned = [False] * len(drives)

    def handle_sample(self, device_index: int, frame: SimulatedFrame) -> None:
        # Frames stream up during the paper's "potential shift time", which lasts until a new domain has enough of them.
        if self._device_domains[device_index] not in self._collected_domains:
            super().handle_sample(device_index, frame)

    def handle_window(self, device_index: int, frames: list[SimulatedFrame]) -> None:
        environment = self.environment
        expert = self._select_expert(self._device_domains[device_index])
        is_streaming = self._device_domains[device_index] not in self._collected_domains
        novelty_scores = (
            compute_novelty_scores(environment, expert, tuple(environment.scenes[frame.image.scene].stream))[
                frame.image
            ]
            for frame in frames
        )
        if has_alarm := sum(novelty_scores) > 0:
            self.traces[device_index].detection_timestamps_s.append(self.clock.now_s)
        if has_alarm or is_streaming:
            upload_bytes = 0 if is_streaming else sum(frame.image.upload_bytes for frame in frames)
            self.traces[device_index].uploaded_bytes += upload_bytes
            assign_domain = partial(self._assign_domain, device_index, frames, is_streaming)
            self.clock.call_later(
                compute_transfer_s(upload_bytes * RECENT_FRAME_COUNT // len(frames)),
                partial(self.labeling_worker.submit_job, self.costs.domain_classification_s, assign_domain),
            )

    def _select_expert(self, domain: Domain) -> LazyModel:
        return self._registry[sort_by_distance(domain, self._registry)[0]]

    def _assign_domain(self, device_index: int, frames: list[SimulatedFrame], is_labeled: bool) -> None:
        recent_frames = frames[-RECENT_FRAME_COUNT:]
        previous_domain = self._device_domains[device_index]
        domain = self.config.classify_domain(recent_frames, self._force_time_of_day)[:1] or previous_domain
        if domain != previous_domain:
            self._device_domains[device_index] = domain
            self._labeled_frames[device_index] = []
            self._is_tuned[device_index] = False
            self.deploy_model(device_index, self._select_expert(domain), is_cached=True)
        if domain not in self._registry:
            scene = find_most_common_scene(recent_frames)
            scene_frames = [frame for frame in frames if frame.image.scene == scene]
            labeling_s = 0 if is_labeled else self.costs.labeling_s * len(scene_frames)
            self.labeling_worker.submit_job(labeling_s, partial(self._add_to_pool, device_index, domain, scene_frames))

    def _add_to_pool(self, device_index: int, domain: Domain, frames: list[SimulatedFrame]) -> None:
        pool = self._pools[domain]
        pool += frames
        if (
            self._min_image_count
            and domain not in self._collected_domains
            and count_distinct_images(pool) >= self._min_image_count
        ):
            self._collected_domains.add(domain)
            scene = find_most_common_scene(pool)
            model = (
                self.environment.get_oracle(DAY)
                if scene == DAY
                else self.environment.get_single_job_model(scene, self._min_image_count)
            )
            self.submit_training_job(model.retraining_steps, partial(self._finish_job, domain, model))
        self._labeled_frames[device_index] += frames
        if (
            self._lora
            and not self._is_tuned[device_index]
            and count_distinct_images(self._labeled_frames[device_index]) >= min(TUNING_IMAGE_COUNTS)
        ):
            self._tune_if_inaccurate(device_index, domain, list(self._labeled_frames[device_index]))

    def _tune_if_inaccurate(self, device_index: int, domain: Domain, frames: list[SimulatedFrame]) -> None:
        environment = self.environment
        expert = self._select_expert(domain)
        scene = find_most_common_scene(frames)

        def score_model(model: LazyModel, images: Sequence[SceneImage]) -> float:
            return environment.task.compute_score(environment.get_frame_stats(model, images)).overall

        def finish_tuning() -> None:
            tuned_model = self._lora.get_tuned_model(environment, expert, scene, count_distinct_images(frames))
            stream_images = environment.scenes[scene].stream
            is_adapter_needed = self._device_domains[device_index] == domain and domain not in self._registry
            if is_adapter_needed and score_model(tuned_model, stream_images) > score_model(expert, stream_images):
                self.deploy_model(device_index, tuned_model, is_cached=True)

        expected_score = score_model(expert, environment.scenes[expert.scene].stream)
        if score_model(expert, [frame.image for frame in frames]) < TuningSettings().below * expected_score:
            self._is_tuned[device_index] = True
            self.clock.call_later(self.costs.lora_s, finish_tuning)

    def _finish_job(self, domain: Domain, model: LazyModel, job_start_s: float) -> None:
        self._registry[domain] = model
        for device_index, device_domain in enumerate(self._device_domains):
            if device_domain == domain:
                self.deploy_model(device_index, model, job_start_s=job_start_s)

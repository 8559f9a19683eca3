"""One task's scenes, and every model that a method can obtain in them. Each model is trained once and cached on disk.

A job trains on the first images of its scene's pool. Their number is the count of distinct images uploaded for the
job, rounded to one of a few levels. This lets all methods, seeds and fleets share their training runs.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from acclimate.inference.label_completion import cache_predictions, complete_labels, refine_labels
from acclimate.inference.predictor import Predictor
from acclimate.inference.weight_deltas import apply_delta, create_delta
from acclimate.media.photometry import restyle_jpegs
from acclimate.tasks import get_task
from acclimate.training.export import find_weight_spans
from acclimate.training.loop import TrainedModel, train_expert
from benchmarks.data import HUB_SETTINGS, hash_source, hash_trainer_source, load_or_compute
from benchmarks.simulation.clock import MEAN_DISPLAY_DURATION_S
from benchmarks.simulation.scenes import DAY, NIGHT, SceneImage, SceneSplits
from cloud_hub.retraining.jobs import STRENGTH_RULES
from cloud_hub.retraining.sampling import (
    MAX_REPLAY_FRAMES,
    MAX_STYLE_FRAMES,
    RESTYLED_REPLAY_FRACTION,
    compute_replay_fraction,
)
from cloud_hub.retraining.scheduler import CameraActivity, DomainStats, RetrainingScheduler, compute_step_count
from edge_agent.tuning.jobs import train_device_adapter
from schemas.domain import Domain
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Output

JOB_LENGTH_TASK = "detect"  # The jobs of every task and every method have this task's step counts.


def _compute_hub_step_count(frame_count: int) -> int:
    """Return the length of the hub's job for a new domain that has `frame_count` labeled frames."""
    scheduler = RetrainingScheduler(HUB_SETTINGS.training, HUB_SETTINGS.pool.max_frames)
    stats = DomainStats(labeled_count=frame_count, is_untried=not frame_count)
    scheduler.update_state({NIGHT: stats}, [CameraActivity(NIGHT)], 0)
    return scheduler.compute_job_size(NIGHT, JOB_LENGTH_TASK).step_count


# Training steps by count of distinct images, for the hub's successive jobs.
HUB_JOB_STEPS = {
    image_count: _compute_hub_step_count(frame_count)
    for image_count, frame_count in ((0, 0), (25, 48), (50, 96), (100, 192), (200, 400))
}
# Training steps by count of distinct images, for a baseline that retrains on the frames that are new at each level.
INCREMENTAL_JOB_STEPS = {
    image_count: compute_step_count(HUB_SETTINGS.training, JOB_LENGTH_TASK, new_frame_count)
    for image_count, new_frame_count in ((25, 48), (50, 48), (100, 96), (200, 208))
}
# Training steps by count of distinct images, for a method that trains a scene's expert only once.
SINGLE_JOB_STEPS = {25: 200, 50: 384, 100: 768}
TUNING_IMAGE_COUNTS = (8, 25, 50)
# For each task, the steps for the day oracle, and the steps for each other oracle, which starts from the day oracle.
ORACLE_STEPS = {"detect": (1200, 900), "classify": (500, 300), "segment": (400, 200)}
RESAMPLE_COUNT = 100
LABEL_PROCESSING_FILES = "acclimate/inference/label_completion.py", "acclimate/inference/box_fusion.py"


def find_nearest_level(levels: Sequence[int], image_count: float) -> int:
    """Return the level that is nearest to `image_count` on a logarithmic scale. Level 0 is only for no images."""
    if not image_count and 0 in levels:
        return 0
    return min(filter(None, levels), key=lambda level: abs(np.log(level / max(1, image_count))))


@dataclass(frozen=True)
class Teacher:
    key: str  # It identifies the labels in the keys of the models that are trained on them.
    label_image: Callable[[SceneImage], Annotation]


@dataclass(frozen=True)
class LazyModel:
    """A model that is identified by `key`, and built or read from the disk cache when its weights are first used."""

    key: tuple
    scene: Domain = field(compare=False)  # The scene that the model is the expert for.
    build_model: Callable[[], TrainedModel] = field(compare=False, repr=False)
    retraining_steps: int = field(default=0, compare=False)  # The total since the day oracle.

    @cached_property
    def trained_model(self) -> TrainedModel:
        def log_and_build_model() -> TrainedModel:
            print("  building model", self.key[1:], flush=True)
            return self.build_model()

        return load_or_compute(("model", self.key), log_and_build_model)


class SimulationEnvironment:
    """Provides the models, predictions and scores that all methods share.

    With a `teacher`, its labels replace the ground truth in retraining, in tuning and in the methods' own
    accuracy measurements. Oracles and test scores always use the ground truth.
    """

    def __init__(self, spec: ModelSpec, scenes: dict[Domain, SceneSplits], teacher: Teacher | None = None) -> None:
        self.spec = spec
        self.scenes = scenes
        self.label_key = teacher and (teacher.key, hash_source(*LABEL_PROCESSING_FILES)[:8])
        self.task = get_task(spec.task)
        self.stream_images = {scene: splits.stream for scene, splits in scenes.items()}
        data_hash = hash_images([image for splits in scenes.values() for image in (*splits.pretraining, *splits.pool)])
        training_inputs = hash_trainer_source(spec.task), self.task.DEFAULT_BACKBONE, spec, data_hash
        self._key_prefix = hashlib.sha256(repr(training_inputs).encode()).hexdigest()
        self._models: dict[tuple, LazyModel] = {}
        self._stream_image_set = {image for splits in scenes.values() for image in splits.stream}
        self._get_split_predictions = cache(self._predict_split)
        self.get_stream_stats = cache(self._compute_stream_stats)
        self.get_test_scores = cache(self._compute_test_scores)
        self.get_annotation = cache(teacher.label_image) if teacher else lambda image: image.ground_truth

    def register_model(
        self, key: tuple, scene: Domain, build_model: Callable[[], TrainedModel], retraining_steps: int = 0
    ) -> LazyModel:
        """Return the model that is registered under `key`, registering it first if it is new."""
        return self._models.setdefault(key, LazyModel((self._key_prefix, *key), scene, build_model, retraining_steps))

    def build_samples(self, images: Sequence[SceneImage]) -> list[tuple[bytes, Annotation]]:
        return [(image.jpeg, self.get_annotation(image)) for image in images]

    def list_style_jpegs(self, scene: Domain) -> list[bytes]:
        return [image.jpeg for image in self.scenes[scene].pool[:MAX_STYLE_FRAMES]]

    def list_pretrained_scenes(self) -> list[Domain]:
        return [scene for scene, splits in self.scenes.items() if splits.pretraining]

    def get_oracle(self, scene: Domain) -> LazyModel:
        """Return the expert trained offline on the ground truth of the scene's pretraining split, or else its pool."""
        images = self.scenes[scene].pretraining or self.scenes[scene].pool
        day_steps, other_steps = ORACLE_STEPS[self.spec.task]
        initial_model, steps = (None, day_steps) if scene == DAY else (self.get_oracle(DAY), other_steps)
        return self.register_model(
            ("oracle", scene, steps),
            scene,
            lambda: self._train_model([(1, _build_ground_truth_samples(images))], steps, initial_model),
        )

    def get_generalist(self) -> LazyModel:
        """Return one model for all scenes, trained with the combined images and steps of all oracles."""
        day_steps, other_steps = ORACLE_STEPS[self.spec.task]
        steps = day_steps + other_steps * (len(self.scenes) - 1)
        images = [image for splits in self.scenes.values() for image in splits.pretraining or splits.pool]
        return self.register_model(
            ("generalist", steps),
            (),
            lambda: self._train_model([(1, _build_ground_truth_samples(images))], steps, None),
        )

    def get_incremental_model(self, scene: Domain, image_count: float, is_hub_job: bool = False) -> LazyModel:
        """Return the day oracle retrained at each level up to `image_count`, each time from the previous result."""
        job_steps = HUB_JOB_STEPS if is_hub_job else INCREMENTAL_JOB_STEPS
        model = self.get_oracle(DAY)
        for level, steps in job_steps.items():
            if level <= find_nearest_level(list(job_steps), image_count):
                model = self._get_retrained_model(model, scene, level, steps, is_hub_job)
        return model

    def get_single_job_model(self, scene: Domain, image_count: int) -> LazyModel:
        """Return the day oracle retrained once. `image_count` must be a key of `SINGLE_JOB_STEPS`."""
        return self._get_retrained_model(self.get_oracle(DAY), scene, image_count, SINGLE_JOB_STEPS[image_count])

    def get_tuned_model(self, base_model: LazyModel, scene: Domain, image_count: int) -> LazyModel:
        level = find_nearest_level(TUNING_IMAGE_COUNTS, image_count)

        def tune_model() -> TrainedModel:
            graph = base_model.trained_model.graph
            patch = train_device_adapter(graph, self.spec, self.build_samples(self.scenes[scene].pool[:level]))
            return TrainedModel(apply_delta(graph, patch), b"")

        key = "tuned", hash_tuner_source(), base_model.key[1:], scene, level, self.label_key
        return self.register_model(key, base_model.scene, tune_model)

    def compute_delta_bytes(self, model: LazyModel) -> int:
        """Return the size of the weight delta from the day oracle to `model`."""
        base_graph = self.get_oracle(DAY).trained_model.graph
        graph = model.trained_model.graph
        key = "delta", model.key, hash_source("acclimate/inference/weight_deltas.py")
        return load_or_compute(key, lambda: len(create_delta(base_graph, graph, find_weight_spans(graph))))

    def predict_image(self, model: LazyModel, image: SceneImage) -> Output:
        """Return the prediction of `model` on `image`, which must come from a `stream` or `pool` split."""
        return self._get_split_predictions(model, image.scene, image in self._stream_image_set)[image]

    def get_frame_stats(self, model: LazyModel, images: Sequence[SceneImage]) -> list:
        """Return the frame statistics of `model` on `images`, which must come from `stream` splits."""
        return [self.get_stream_stats(model, image.scene)[image] for image in images]

    def compute_test_stats(self, model: LazyModel, scene: Domain) -> list:
        """Return the frame statistics of `model` on the scene's test split, against the ground truth."""
        predictions = self.predict_images(model, self.scenes[scene].test)
        return [self.task.compute_frame_stats(output, image.ground_truth) for image, output in predictions.items()]

    def predict_images(self, model: LazyModel, images: Sequence[SceneImage]) -> dict[SceneImage, Output]:
        def compute_predictions() -> list:
            predictor = Predictor(model.trained_model.graph, self.spec, threads=1)
            return [predictor(image.pixels) for image in images]

        key = "predictions", model.key, hash_source(f"acclimate/tasks/{self.spec.task}.py"), hash_images(images)
        return dict(zip(images, load_or_compute(key, compute_predictions), strict=True))

    def _get_retrained_model(
        self, initial_model: LazyModel, scene: Domain, image_count: int, steps: int, is_hub_job: bool = False
    ) -> LazyModel:
        """Return `initial_model` retrained on `scene`. Every method gets the hub's replay and label processing.

        Only the hub reduces a job's strength, which protects single classes but can lower the overall score.
        """
        replay_fraction = round(compute_replay_fraction(image_count * MEAN_DISPLAY_DURATION_S), 3)

        def retrain_model() -> TrainedModel:
            samples = self.build_samples(self.scenes[scene].pool[:image_count])
            curated_expert, incumbent = (
                cache_predictions(Predictor(model.trained_model.graph, self.spec))
                for model in (self.get_oracle(DAY), initial_model)
            )
            samples = complete_labels(refine_labels(samples, curated_expert), incumbent, self.spec.classes)
            replay_samples = _build_ground_truth_samples(self.scenes[DAY].pretraining[:MAX_REPLAY_FRAMES])
            jpegs, annotations = zip(*replay_samples, strict=True)
            restyled_samples = list(zip(restyle_jpegs(jpegs, self.list_style_jpegs(scene)), annotations, strict=True))
            strata = [
                (1 - replay_fraction, samples),
                (replay_fraction * (1 - RESTYLED_REPLAY_FRACTION), replay_samples),
                (replay_fraction * RESTYLED_REPLAY_FRACTION, restyled_samples),
            ]
            strength = strength_rule.select_strength(incumbent, self.spec.task, samples) if strength_rule else 1
            return self._train_model([stratum for stratum in strata if stratum[1]], steps, initial_model, strength)

        strength_rule = STRENGTH_RULES.get(self.spec.task) if is_hub_job else None
        fractions = replay_fraction, RESTYLED_REPLAY_FRACTION, strength_rule
        key = "retrained", initial_model.key[1:], scene, image_count, steps, fractions, image_count and self.label_key
        return self.register_model(key, scene, retrain_model, initial_model.retraining_steps + steps)

    def _train_model(
        self, strata: list, steps: int, initial_model: LazyModel | None, strength: float = 1
    ) -> TrainedModel:
        checkpoint = initial_model and initial_model.trained_model.checkpoint
        return train_expert(self.spec, self.task.DEFAULT_BACKBONE, strata, steps, checkpoint, strength=strength)

    def _predict_split(self, model: LazyModel, scene: Domain, is_stream: bool) -> dict[SceneImage, Output]:
        return self.predict_images(model, self.scenes[scene].stream if is_stream else self.scenes[scene].pool)

    def _compute_stream_stats(self, model: LazyModel, scene: Domain) -> dict[SceneImage, object]:
        return {
            image: self.task.compute_frame_stats(self.predict_image(model, image), self.get_annotation(image))
            for image in self.scenes[scene].stream
        }

    def _compute_test_scores(self, model: LazyModel, scene: Domain) -> np.ndarray:
        """Return the score in percent on the scene's test split, then on bootstrap resamples that all models share."""
        images = self.scenes[scene].test

        def compute_scores() -> np.ndarray:
            frame_stats = self.compute_test_stats(model, scene)
            resamples = np.random.default_rng(0).integers(len(images), size=(RESAMPLE_COUNT, len(images)))
            return np.array(
                [
                    100 * self.task.compute_score([frame_stats[index] for index in indices]).overall
                    for indices in [range(len(images)), *resamples]
                ]
            )

        ground_truth_json = "".join(image.ground_truth.model_dump_json() for image in images)
        ground_truth_hash = hashlib.sha256(ground_truth_json.encode()).hexdigest()
        key = "scores", model.key, hash_source("acclimate/tasks"), hash_images(images), ground_truth_hash
        return load_or_compute(key, compute_scores)


def _build_ground_truth_samples(images: Sequence[SceneImage]) -> list[tuple[bytes, Annotation]]:
    return [(image.jpeg, image.ground_truth) for image in images]


def hash_tuner_source() -> str:
    """Return a short hash of the tuning code. Every model's key already includes the hash of the trainer."""
    source_files = "training/lora.py", "training/onnx_tail.py", "inference/weight_deltas.py"
    return hash_source("edge_agent/tuning/jobs.py", *(f"acclimate/{file}" for file in source_files))[:8]


def hash_images(images: Sequence[SceneImage]) -> str:
    return hashlib.sha256("".join(image.hash for image in images).encode()).hexdigest()

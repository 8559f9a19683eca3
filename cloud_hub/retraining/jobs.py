"""Jobs for the training worker. They need only their arguments and the object store, so any machine can run them."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.inference.gate import GateFrames, LabeledJpegs, has_enough_user_labels
from acclimate.inference.label_completion import JpegModel, cache_predictions, complete_labels, refine_labels
from acclimate.inference.training_strength import StrengthRule
from acclimate.inference.weight_deltas import apply_delta, create_delta
from acclimate.media.photometry import restyle_jpegs
from acclimate.tasks import get_task
from acclimate.tasks.class_mapping import match_classes
from acclimate.training.plugin_api import Strata, Trainer, TrainingJob
from cloud_hub.storage.model_loader import load_predictor
from cloud_hub.storage.object_store import CHECKPOINTS, MODELS, ObjectStore, get_frames_directory
from cloud_hub.workers.base import report_progress
from schemas.api import TrainingRequest
from schemas.manifest import ModelBundle, ModelSpec, WeightDelta
from schemas.model_options import TrainingConfig
from schemas.outputs import USER_SOURCE, Annotation

MAX_TUNING_SAMPLES = 256
# These apply to automatic jobs, by task. A classifier learns only one label from each frame, so it overfits a few
# hundred, and loses on classes where the gate's frames are too few to show it.
STRENGTH_RULES = {"classify": StrengthRule(strength=0.5, min_score=0.6)}

FrameReferences = Sequence[tuple[str, Annotation]]  # The SHA-256 and the labels of each frame.


@dataclass(frozen=True)
class InitialModel:
    """The starting point of training: the checkpoint if there is one, else the graph, else ImageNet weights."""

    config: TrainingConfig
    spec: ModelSpec
    checkpoint_hash: str | None = None
    graph_hash: str | None = None


@dataclass(frozen=True)
class Stratum:
    """Frames with a sampling weight. If `style_hashes` is set, they are restyled to the lighting of those frames."""

    weight: float
    frames: FrameReferences
    style_hashes: Sequence[str] = ()


@dataclass(frozen=True)
class GateFrameReferences:
    """The frames of a GateFrames. `restyled` are still to be restyled to the frames in `style_hashes`."""

    user: FrameReferences = ()
    teacher: FrameReferences = ()
    restyled: FrameReferences = ()
    style_hashes: Sequence[str] = ()

    @property
    def is_user_labeled(self) -> bool:
        return has_enough_user_labels(self.user)

    @property
    def labeled_count(self) -> int:
        """The number of frames with the labels that the gate relies on most."""
        return len(self.user) if self.is_user_labeled else sum(bool(labels.known) for _, labels in self.teacher)

    def fetch_frames(self, object_store: ObjectStore, group: str) -> GateFrames:
        return GateFrames(
            fetch_frames(object_store, group, self.user),
            fetch_frames(object_store, group, self.teacher),
            fetch_frames(object_store, group, self.restyled, self.style_hashes),
        )


@dataclass(frozen=True)
class ExpertTrainingJob:
    """The input of `train_expert`. `plugin` is the import path of the configured trainer.

    `curated_expert` is the nearest expert that the user trained or pushed. `is_curated` is set for the user's own job.
    """

    object_store: ObjectStore
    group: str
    initial_model: InitialModel
    plugin: str | None
    strata: Sequence[Stratum]
    step_count: int
    incumbent: ModelBundle | None
    curated_expert: ModelBundle | None
    is_curated: bool
    max_duration_s: float


@dataclass(frozen=True)
class TrainedCandidate:
    bundle: ModelBundle
    checkpoint_hash: str | None


def train_expert(job: ExpertTrainingJob) -> TrainedCandidate:
    """Train an expert and store it. If the gate rejects it, the retention service later deletes its objects."""
    from acclimate.training.export import find_weight_spans

    object_store = job.object_store
    incumbent = job.incumbent
    spec = job.initial_model.spec
    strata = [
        (stratum.weight, labeled_jpegs)
        for stratum in (job.strata if job.step_count else ())
        if (labeled_jpegs := fetch_frames(object_store, job.group, stratum.frames, stratum.style_hashes))
    ]
    if job.step_count and not strata:
        raise AcclimateError("no training frames remain in the pool")
    load_model = cache(lambda bundle: cache_predictions(load_predictor(object_store, bundle)))
    if job.curated_expert:
        strata = [(weight, refine_labels(frames, load_model(job.curated_expert))) for weight, frames in strata]
    if incumbent:
        strata = [(weight, complete_labels(frames, load_model(incumbent), spec.classes)) for weight, frames in strata]
    strength = 1.0
    if incumbent and job.step_count and not job.is_curated:
        strength = _select_strength(load_model(incumbent), spec.task, strata)
    load_model.cache_clear()
    trainer_job = TrainingJob(spec, strata, job.step_count, report_progress, job.max_duration_s)
    graph, checkpoint = _run_trainer(job, trainer_job, strength)
    deltas: tuple[WeightDelta, ...] = ()
    base_graph = object_store.get_object(MODELS, incumbent.graph.sha256) if incumbent else b""
    if incumbent and (patch := create_delta(base_graph, graph, find_weight_spans(graph))):
        graph = apply_delta(base_graph, patch)  # Deltas are lossy, so the expert is the graph that devices reconstruct.
        deltas = (WeightDelta(base=incumbent.graph, patch=object_store.put_object(MODELS, patch)),)
    bundle = ModelBundle(graph=object_store.put_object(MODELS, graph), spec=spec, deltas=deltas)
    return TrainedCandidate(bundle, object_store.put_object(CHECKPOINTS, checkpoint).sha256 if checkpoint else None)


def _select_strength(incumbent: JpegModel, task: str, strata: Strata) -> float:
    """Return the fraction of its weight change that an automatic job on `strata` keeps."""
    if task not in STRENGTH_RULES:
        return 1
    frames = [frame for _, labeled_jpegs in strata for frame in labeled_jpegs if frame[1].source != USER_SOURCE]
    return STRENGTH_RULES[task].select_strength(incumbent, task, frames)


def _run_trainer(job: ExpertTrainingJob, trainer_job: TrainingJob, strength: float) -> tuple[bytes, bytes | None]:
    """Return the trained graph and its checkpoint. A trainer plug-in always trains at full `strength`."""
    from acclimate.graphs.importer import import_model
    from acclimate.training import loop

    initial_model = job.initial_model
    config = initial_model.config
    spec = initial_model.spec
    checkpoint_hash = initial_model.checkpoint_hash
    checkpoint = job.object_store.get_object(CHECKPOINTS, checkpoint_hash) if checkpoint_hash else None
    if initial_model.graph_hash and not (checkpoint and trainer_job.steps):
        graph = job.object_store.get_object(MODELS, initial_model.graph_hash)
        return _tune_graph(graph, trainer_job, strength) if trainer_job.steps else graph, checkpoint
    if job.plugin and checkpoint:
        trainer = _import_trainer(job.plugin)
        plugin_spec = spec.model_copy(update={"classes": config.reading.classes})
        checkpoint = trainer.train(checkpoint, replace(trainer_job, spec=plugin_spec))
        return import_model(trainer.export(checkpoint), config.reading, spec).graph, checkpoint
    backbone = config.backbone or get_task(spec.task).DEFAULT_BACKBONE
    model = loop.train_expert(
        spec,
        backbone,
        trainer_job.strata,
        trainer_job.steps,
        checkpoint,
        trainer_job.progress,
        max_duration_s=job.max_duration_s,
        strength=strength,
    )
    return model.graph, model.checkpoint


def _tune_graph(graph: bytes, trainer_job: TrainingJob, strength: float) -> bytes:
    """Train the last layers of `graph`. Without a checkpoint, the other layers cannot be trained."""
    from acclimate.training.lora import train_adapter

    samples = list(islice(trainer_job.sample_jpegs(np.random.default_rng(0)), MAX_TUNING_SAMPLES))
    return apply_delta(graph, train_adapter(graph, trainer_job.spec, samples, trainer_job.steps, strength=strength))


def _import_trainer(plugin: str) -> Trainer:
    try:
        return pkgutil.resolve_name(plugin)
    except (ImportError, AttributeError, ValueError) as error:
        raise AcclimateError(f"cannot import the trainer {plugin}: {error}") from None


def import_user_model(
    object_store: ObjectStore, request: TrainingRequest, plugin: str | None, group_spec: ModelSpec | None
) -> InitialModel:
    """Store the model in `request.weights`, with its classes renamed to match `group_spec` or the user's labels."""
    from acclimate.graphs.importer import import_model

    assert request.weights
    model_bytes = _import_trainer(plugin).export(request.weights) if plugin else request.weights
    options = request.recipe.reading.model_copy(update={"task": request.task})
    model = import_model(model_bytes, options, group_spec)
    if model.spec.task != request.task:
        raise AcclimateError(f"the model's task is {model.spec.task}, not {request.task}; pass it as --task")
    class_mapping = match_classes(model.source_classes, group_spec.classes if group_spec else request.classes, {})
    if missing_classes := [name for name in request.classes if name not in class_mapping.values()]:
        raise AcclimateError(
            f"the model has no class {', '.join(missing_classes[:8])}; select a subset of the labels with --classes"
        )
    mapped_classes = tuple(class_mapping.get(name, name) for name in model.source_classes)
    options = options.model_copy(update={"classes": mapped_classes})
    model = model if group_spec or options.classes == model.source_classes else import_model(model_bytes, options)
    checkpoint_hash = object_store.put_object(CHECKPOINTS, request.weights).sha256 if plugin else None
    config = request.recipe.model_copy(update={"reading": options})
    return InitialModel(config, model.spec, checkpoint_hash, object_store.put_object(MODELS, model.graph).sha256)


def fetch_frames(
    object_store: ObjectStore, group: str, frames: FrameReferences, style_hashes: Sequence[str] = ()
) -> LabeledJpegs:
    """Download `frames`, and restyle them if there are `style_hashes`. Skip frames that the pool has evicted."""
    directory = get_frames_directory(group)
    pairs = [(jpeg, labels) for sha256, labels in frames if (jpeg := object_store.find_object(directory, sha256))]
    if not style_hashes or not pairs:
        return pairs
    if not (style_jpegs := [jpeg for sha256 in style_hashes if (jpeg := object_store.find_object(directory, sha256))]):
        return []
    jpegs, annotations = zip(*pairs, strict=True)
    return list(zip(restyle_jpegs(jpegs, style_jpegs), annotations, strict=True))


def import_torch() -> None:
    """Import torch in advance, because the import takes seconds that would otherwise delay the first job."""
    import acclimate.training.loop  # noqa: F401

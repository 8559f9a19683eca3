"""The two teachers of the simulations: DETR, as in the MOCHA paper, and the one that a real hub fits."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

from acclimate import Fleet
from acclimate.datasets.dataset import BoxLabels, Dataset, DatasetItem
from benchmarks.data import HUB_SETTINGS, hash_teacher_source, label_with_teacher, load_or_compute
from benchmarks.simulation.environment import SimulationEnvironment, Teacher, hash_images
from benchmarks.simulation.scenes import DAY, SceneImage
from deploy.services.local_stack import assign_free_ports, run_local_stack
from schemas.outputs import Annotation
from schemas.provisioning import DEFAULT_GROUP

LABELING_BATCH_SIZE = 4


def build_pretrained_environment(environment: SimulationEnvironment) -> SimulationEnvironment:
    teacher = Teacher("pretrained", lambda image: label_with_teacher(image.jpeg, environment.spec.classes))
    return SimulationEnvironment(environment.spec, environment.scenes, teacher)


def build_fitted_environment(environment: SimulationEnvironment) -> tuple[SimulationEnvironment, float]:
    """Return `environment` with a teacher that is fitted to the day oracle's data, and its seconds for each frame."""
    images = [image for splits in environment.scenes.values() for image in (*splits.pool, *splits.stream)]
    key = "fitted_labels", hash_teacher_source(), environment.get_oracle(DAY).key, hash_images(images)
    annotations, labeling_s = load_or_compute(key, lambda: _fit_and_label(environment, images))
    teacher = Teacher(f"fitted {hash_teacher_source()[:8]}", dict(zip(images, annotations, strict=True)).__getitem__)
    return SimulationEnvironment(environment.spec, environment.scenes, teacher), labeling_s


def _fit_and_label(environment: SimulationEnvironment, images: Sequence[SceneImage]) -> tuple[list[Annotation], float]:
    spec = environment.spec
    labeled_jpegs = ((image.jpeg, image.ground_truth.output) for image in environment.scenes[DAY].pretraining)
    items = [
        DatasetItem(jpeg, BoxLabels(list(zip(labels.names, labels.boxes, strict=True))))
        for jpeg, labels in labeled_jpegs
    ]
    with tempfile.TemporaryDirectory() as directory:
        (model_path := Path(directory, "day.onnx")).write_bytes(environment.get_oracle(DAY).trained_model.graph)
        with run_local_stack(Path(directory), assign_free_ports(HUB_SETTINGS)) as (_, hub), Fleet(directory) as fleet:
            fleet.train(Dataset(items, spec.classes), start=model_path, steps=1)
            while not hub.labeling_service.find_fitted_teacher(DEFAULT_GROUP):
                if (progress := hub.teacher_fitting_service.get_progress(DEFAULT_GROUP)) and progress.error:
                    raise RuntimeError(progress.error)
                time.sleep(1)
            annotations = []
            durations_s = []
            for jpegs in batched((image.jpeg for image in images), LABELING_BATCH_SIZE):
                start_s = time.perf_counter()
                annotations += hub.labeling_service.run_teacher(DEFAULT_GROUP, jpegs, spec.task, spec.classes)
                durations_s.append((time.perf_counter() - start_s) / len(jpegs))
    return annotations, statistics.median(durations_s)

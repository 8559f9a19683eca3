"""The benchmark datasets, a disk cache for slow computations, and shared timing and scoring functions."""

import ast
import hashlib
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from acclimate.datasets import read_dataset
from acclimate.datasets.dataset import Dataset
from acclimate.media.images import Image
from acclimate.tasks import detect
from acclimate.utils import filesystem
from cloud_hub.labeling import jobs
from cloud_hub.settings import HubSettings
from schemas.outputs import Annotation, Output

REPOSITORY_ROOT = Path(__file__).parent.parent
CACHE_DIRECTORY = filesystem.get_cache_directory() / "benchmarks"
HUB_SETTINGS = HubSettings()
TRAINER_MODULES = "export", "layers", "loop", "muon", "plugin_api", "precision", "task_registry"
BDD_FREQUENT_CLASSES = "car", "person", "traffic light", "traffic sign"
MIN_CLASS_OBJECTS = 20  # The score of a class with fewer test objects is too noisy to count as a regression.
ResultT = TypeVar("ResultT")


@dataclass
class BenchmarkData:
    """The command-line options, and the BDD100K splits, which are read on first use."""

    directory: Path
    evaluation_file: Path | None = None
    yolo_file: Path | None = None
    scenario_names: Sequence[str] = ()
    seed_count: int = 3

    @property
    def train_file(self) -> Path:
        return self.directory / "bdd/train.json"

    @cached_property
    def train(self) -> Dataset:
        return read_dataset(self.train_file)

    @cached_property
    def test(self) -> Dataset:
        return read_dataset(self.evaluation_file or self.directory / "bdd/test.json")


def filter_by_time(dataset: Dataset, time_of_day: str) -> Dataset:
    return replace(dataset, items=[item for item in dataset.items if item.attributes.get("time") == time_of_day])


@cache
def hash_source(*relative_paths: str) -> str:
    """Hash the Python source in these files and directories, for a cache key that changes when the code does."""
    paths = [REPOSITORY_ROOT / relative_path for relative_path in relative_paths]
    source_files = sorted(file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path]))
    return hashlib.sha256("".join(ast.dump(ast.parse(file.read_text())) for file in source_files).encode()).hexdigest()


def hash_trainer_source(task_name: str) -> str:
    """Hash the code that determines the weights and the graph that `train_expert` returns for `task_name`."""
    training_files = (f"acclimate/training/{module}.py" for module in (*TRAINER_MODULES, task_name))
    return hash_source(
        *training_files, f"acclimate/tasks/{task_name}.py", "acclimate/media/images.py", "acclimate/media/photometry.py"
    )


def hash_teacher_source() -> str:
    """Hash the code that determines a fitted teacher, apart from the trainer's."""
    return hash_source(
        "cloud_hub/labeling/fitted", "cloud_hub/retraining/teacher_fitting.py", "acclimate/inference/box_fusion.py"
    )


def hash_product_source() -> str:
    """Hash all packages, for a result that comes from a real hub and a real agent."""
    return hash_source("schemas", "acclimate", "edge_agent", "cloud_hub", "deploy")


def load_or_compute(key: tuple[object, ...], compute: Callable[[], ResultT]) -> ResultT:
    """Return the result cached on disk under `key`, calling `compute` on a miss. `key[0]` names the subdirectory."""
    path = CACHE_DIRECTORY / str(key[0]) / hashlib.sha256(repr(key).encode()).hexdigest()
    if not path.exists():
        filesystem.write_atomically(path, pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def load_embedding_graph() -> bytes:
    training_files = (f"acclimate/training/{module}.py" for module in ("embedding_model", "export", "layers"))
    key = "embedding_model", hash_source(*training_files, "acclimate/inference/embeddings.py")
    return load_or_compute(key, jobs.build_embedding_model)


def label_with_teacher(jpeg: bytes, classes: tuple[str, ...]) -> Annotation:
    source_hash = hash_source("cloud_hub/labeling/teacher.py", "cloud_hub/labeling/hf_teachers.py")
    key = "teacher", source_hash, HUB_SETTINGS.teacher.model_dump_json(), classes, filesystem.describe_blob(jpeg).sha256
    return load_or_compute(
        key, lambda: jobs.label_with_pretrained_teacher(HUB_SETTINGS.teacher, "detect", classes, [jpeg])[0]
    )


def time_call(function: Callable[[], object]) -> float:
    """Call `function` and return the elapsed seconds."""
    start_s = time.perf_counter()
    function()
    return time.perf_counter() - start_s


def score_detector(detector: Callable[[Image], Output], dataset: Dataset) -> dict[str, float]:
    """Return the car AP50 and the mAP50 of `detector` on `dataset`, in percent."""
    frame_stats = [
        detect.compute_frame_stats(detector(image), example.annotation)
        for image, example in map(dataset.load_item, dataset.items)
    ]
    score = detect.compute_score(frame_stats)
    return {"car_ap50": 100 * score.class_scores["car"], "map50": 100 * score.overall}

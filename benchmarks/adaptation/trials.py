"""Runs the phases of a scenario on the working tree or on the baseline release, and keeps the results on disk."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from acclimate.inference.weight_deltas import apply_delta
from benchmarks.adaptation.scenarios import Frames, Scenario, write_dataset, write_images
from benchmarks.data import (
    CACHE_DIRECTORY,
    HUB_SETTINGS,
    REPOSITORY_ROOT,
    hash_product_source,
    hash_teacher_source,
    hash_trainer_source,
)
from cloud_hub.retraining.scheduler import compute_step_count
from tests.harness.processes import write_settings

BASELINE_COMMIT = "f6c4e72"
NIGHT_DURATION_S = 600
ORACLE_STEPS = 1600
TRIAL_DIRECTORY = CACHE_DIRECTORY / "adaptation"


@dataclass(frozen=True)
class Trial:
    """The output directory of one run of the driver."""

    directory: Path

    @property
    def report(self) -> dict:
        return json.loads((self.directory / "report.json").read_text())

    def load_graph(self, expert_hash: str, adapter_hash: str | None = None) -> bytes:
        graph = (self.directory / expert_hash).read_bytes()
        return apply_delta(graph, (self.directory / adapter_hash).read_bytes()) if adapter_hash else graph


@dataclass(frozen=True)
class TrialRunner:
    scenario: Scenario
    is_baseline: bool = False

    def run_day(self) -> Trial:
        """Train on the day's labels. The hub is stopped before it has fitted a teacher."""
        scenario = self.scenario

        def write_inputs(directory: Path) -> dict:
            if scenario.user_model:
                (directory / "best.pt").write_bytes(scenario.user_model)
            return {
                "data": write_dataset(scenario, scenario.training, directory / "data"),
                "start": directory / "best.pt" if scenario.user_model else None,
                "steps": None,
            }

        step_count = compute_step_count(HUB_SETTINGS.training, scenario.task, len(scenario.training))
        recipe = BASELINE_COMMIT if self.is_baseline else (hash_trainer_source(scenario.task), step_count)
        key = recipe, _hash_frames(scenario.training), scenario.user_model
        return self._run_phase("train", key, None, write_inputs)

    def run_teacher_fit(self) -> Trial:
        """Restart the hub, and let it fit its teacher. All seeds start from the resulting state."""
        return self._run_phase("teacher", hash_teacher_source(), self.run_day(), lambda _: {})

    def run_night(self, seed: int) -> Trial:
        def write_inputs(directory: Path) -> dict:
            write_images(self.scenario.day_stream, directory / "day")
            write_images(self._rotate_night_stream(seed), directory / "night")
            return {"day": directory / "day", "night": directory / "night", "night_s": NIGHT_DURATION_S}

        key = self.is_baseline or hash_product_source(), seed, _hash_frames(self.scenario.night_stream)
        parent = self.run_day() if self.is_baseline else self.run_teacher_fit()
        return self._run_phase("camera", key, parent, write_inputs)

    def run_oracle(self, seed: int) -> Trial:
        """Run `train` again, with the true labels of all images that the camera shows during the night."""
        shown_count = round(NIGHT_DURATION_S * self.scenario.images_per_s)
        frames = self.scenario.night_stream  # If every seed shows all images, then all seeds share one oracle.
        if shown_count < len(frames):
            frames = self._rotate_night_stream(seed)[:shown_count]

        def write_inputs(directory: Path) -> dict:
            data_path = write_dataset(self.scenario, frames, directory / "data")
            return {"data": data_path, "start": None, "steps": ORACLE_STEPS}

        return self._run_phase("train", (_hash_frames(frames), ORACLE_STEPS), self.run_day(), write_inputs)

    def _rotate_night_stream(self, seed: int) -> Frames:
        frames = list(self.scenario.night_stream)
        start_index = np.random.default_rng(seed).integers(len(frames))
        return frames[start_index:] + frames[:start_index]

    def _run_phase(self, phase: str, key: object, parent: Trial | None, write_inputs: Callable[[Path], dict]) -> Trial:
        """Run the driver on a copy of the state directory of `parent`, unless the result for `key` is on disk."""
        key_hash = hashlib.sha256(repr((key, parent)).encode()).hexdigest()[:16]
        trial = Trial(TRIAL_DIRECTORY / f"{self.scenario.task}-{phase}-{key_hash}")
        if (trial.directory / "report.json").exists():
            return trial
        shutil.rmtree(trial.directory, ignore_errors=True)
        state_directory = trial.directory / "state"
        if parent:
            shutil.copytree(parent.directory / "state", state_directory)
        write_settings(state_directory)
        with tempfile.TemporaryDirectory() as input_directory:
            options = write_inputs(Path(input_directory)) | {
                "task": self.scenario.task,
                "images_per_s": self.scenario.images_per_s,
                "state": state_directory,
                "output": trial.directory,
            }
            driver_path = Path(__file__).with_name("driver.py")
            source_directory = _extract_baseline() if self.is_baseline else REPOSITORY_ROOT
            subprocess.run(
                [sys.executable, "-P", driver_path, phase, json.dumps(options, default=str)],
                check=True,
                cwd=source_directory,
                env=os.environ | {"PYTHONPATH": str(source_directory)},
            )
        return trial


def _hash_frames(frames: Frames) -> str:
    digest = hashlib.sha256()
    for jpeg, annotation in frames:
        digest.update(jpeg + annotation.output.model_dump_json().encode())
    return digest.hexdigest()


def _extract_baseline() -> Path:
    directory = TRIAL_DIRECTORY / BASELINE_COMMIT
    archive = subprocess.run(["git", "archive", BASELINE_COMMIT], cwd=REPOSITORY_ROOT, check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar_file:
        tar_file.extractall(directory, filter="data")
    return directory

"""The functions that the worker process runs for federated jobs. It retains the latest job's data between rounds."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from acclimate.learners import create_learner
from acclimate.learners.base import TableLearner, TrainFunction, pack_floats, unpack_floats
from acclimate.learners.standardization import build_feature_schema
from acclimate.learners.tables import Table, build_embedding_table
from schemas.federation import DataSummary, FeatureSchema, JobPlan
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation

TRIAL_STEP_COUNT = 8


@dataclass(frozen=True)
class AdapterTrainingData:
    graph: bytes
    spec: ModelSpec
    labeled_frames: Sequence[tuple[bytes, Annotation]]


DataSource = Path | np.ndarray | AdapterTrainingData  # a CSV file, embeddings, or an expert with labeled frames


class _JobData:
    def __init__(self, plan: JobPlan, source: DataSource) -> None:
        self.learner = create_learner(plan)
        self._feature_schema: FeatureSchema | None = None
        self._table: Table | None = None
        self._trainer: TrainFunction
        if isinstance(source, AdapterTrainingData):
            from acclimate.training.lora import TailTuner

            self._trainer = TailTuner(source.graph, source.spec, source.labeled_frames).train_round
            self.summary = DataSummary(rows=len(source.labeled_frames))
        else:
            assert isinstance(self.learner, TableLearner)
            self._table = self.learner.read_table(source) if isinstance(source, Path) else build_embedding_table(source)
            self.summary = self.learner.summarize_table(self._table)

    def get_trainer(self, feature_schema: FeatureSchema) -> TrainFunction:
        """Return the cached trainer. A table's trainer is rebuilt when `feature_schema` changes."""
        if self._table and isinstance(self.learner, TableLearner) and feature_schema != self._feature_schema:
            self._trainer = self.learner.create_trainer(self._table, feature_schema)
            self._feature_schema = feature_schema
        return self._trainer


_job_data: _JobData


def load_job_data(plan: JobPlan, source: DataSource) -> tuple[DataSummary, float, int, int]:
    """Load `source`, and run a trial round with a feature schema from the local data only.

    Return the data summary, the duration of one step in seconds, and the sizes of the model and the update in bytes.
    """
    global _job_data
    _job_data = _JobData(plan, source)
    feature_schema = build_feature_schema([_job_data.summary]) if _job_data.summary.features else FeatureSchema()
    parameters = pack_floats(_job_data.learner.initialize_model(feature_schema, np.random.default_rng(0)))
    train_round(feature_schema, parameters, 1, 0)  # This is a warm-up, because the first step is slow.
    update, duration_s = train_round(feature_schema, parameters, TRIAL_STEP_COUNT, 0)
    return _job_data.summary, duration_s / TRIAL_STEP_COUNT, len(parameters), len(update)


def train_round(feature_schema: FeatureSchema, parameters: bytes, step_count: int, seed: int) -> tuple[bytes, float]:
    """Return the packed update and the training duration in seconds."""
    train_model = _job_data.get_trainer(feature_schema)
    start_s = time.perf_counter()
    update = pack_floats(train_model(unpack_floats(parameters), step_count, np.random.default_rng(seed)))
    return update, time.perf_counter() - start_s

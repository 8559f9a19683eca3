"""Selects the local data for a federated job. The hub refers to a table by name, never by path."""

from dataclasses import dataclass

import numpy as np

from acclimate.errors import AcclimateError
from edge_agent.federation.jobs import AdapterTrainingData, DataSource
from edge_agent.pipeline.engine import InferenceEngine
from edge_agent.settings import AgentSettings
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.tuning.sample_buffer import MIN_TRAINING_SAMPLES, SampleBuffer
from edge_agent.tuning.service import get_skip_reason
from schemas.domain import format_domain
from schemas.federation import JobPlan

MIN_EMBEDDINGS = 20


@dataclass
class DataSources:
    settings: AgentSettings
    engine: InferenceEngine
    blob_cache: BlobCache
    sample_buffer: SampleBuffer

    def get_source(self, plan: JobPlan) -> DataSource:
        if not self.settings.privacy.federate:
            raise AcclimateError("privacy.federate is disabled on the device")
        if plan.learner == "adapter":
            return self._collect_adapter_data(plan)
        if plan.learner == "environments":
            if len(embeddings := self.engine.list_sampled_embeddings()) < MIN_EMBEDDINGS:
                raise AcclimateError(
                    f"the device has {len(embeddings)} camera embeddings, and needs at least {MIN_EMBEDDINGS}"
                )
            return np.array(embeddings)
        if plan.table not in self.settings.tables:
            raise AcclimateError(f"the device has no table called {plan.table}; start its agent with --table")
        return self.settings.tables[plan.table]

    def _collect_adapter_data(self, plan: JobPlan) -> AdapterTrainingData:
        expert = next((expert for expert in self.engine.list_loaded_experts() if expert.hash == plan.expert), None)
        samples = self.sample_buffer.list_samples(plan.domain)
        tuning = self.settings.tuning
        if reason := get_skip_reason(tuning) if tuning.enabled else "tuning is disabled on the device":
            raise AcclimateError(reason)
        if not expert or not (graph := self.blob_cache.read_blob(expert.bundle.graph)):
            raise AcclimateError("the job's expert is not loaded on the device")
        if len(samples) < MIN_TRAINING_SAMPLES:
            raise AcclimateError(
                f"the device has {len(samples)} labeled frames of {format_domain(plan.domain)}, "
                f"and needs at least {MIN_TRAINING_SAMPLES}"
            )
        labeled_frames = [(sample.jpeg, sample.ground_truth) for sample in samples]
        return AdapterTrainingData(graph, expert.bundle.spec, labeled_frames)

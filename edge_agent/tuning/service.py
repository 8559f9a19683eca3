"""Runs a tuning job in a worker process when the labels show that an expert's accuracy is low."""

import importlib.util
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from acclimate.config.remote_settings import TuningSettings
from acclimate.errors import AcclimateError
from acclimate.inference.embeddings import EmbeddingRegion
from acclimate.media.images import decode_image
from edge_agent.models.adapter_store import AdapterStore
from edge_agent.pipeline.engine import InferenceEngine
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.tuning.jobs import LORA_MODULE, TuningJob, run_tuning_job
from edge_agent.tuning.sample_buffer import LabeledSample, SampleBuffer, TuningPlan, is_accuracy_low
from edge_agent.worker_process import WorkerProcess
from schemas.base import to_single_line
from schemas.domain import Domain, format_domain
from schemas.messages import FrameLabels

MAX_UNLABELED_FRAMES = 64
WORKER_IDLE_TIMEOUT_S = 120


def get_available_memory_mb() -> float:
    """Return the available memory of the machine, or of the cgroup if that is lower."""
    import psutil

    available_bytes = psutil.virtual_memory().available
    cgroup_directory = Path("/sys/fs/cgroup")
    with suppress(OSError, ValueError):  # Without a limit, memory.max contains "max".
        memory_stats = dict(line.split() for line in (cgroup_directory / "memory.stat").read_text().splitlines())
        limit_bytes = int((cgroup_directory / "memory.max").read_text())
        available_bytes = min(available_bytes, limit_bytes - int(memory_stats["anon"]))
    return available_bytes / 1e6


def get_skip_reason(settings: TuningSettings) -> str | None:
    """Return why this device cannot run a tuning job now, or None if it can."""
    if not importlib.util.find_spec("peft"):
        return "Acclimate's 'tune' extra is not installed"
    if get_available_memory_mb() < settings.memory_mb:
        return f"less than {settings.memory_mb:,.0f} MB of memory is available (tuning.memory_mb)"
    return None


class TuningService:
    """Not thread-safe. `status` describes the running job, the last job's outcome, or why tuning was skipped."""

    def __init__(
        self,
        settings: TuningSettings,
        engine: InferenceEngine,
        adapter_store: AdapterStore,
        blob_cache: BlobCache,
        on_change: Callable[[], None],
    ) -> None:
        self.status: str | None = None
        self.sample_buffer = SampleBuffer()
        self._settings = settings
        self._engine = engine
        self._adapter_store = adapter_store
        self._blob_cache = blob_cache
        self._on_change = on_change
        self._unlabeled_frames: dict[tuple[str, int], tuple[Domain, bytes]] = {}
        self._worker_process: WorkerProcess | None = None
        self._job_thread: threading.Thread | None = None
        self._last_labels_s = 0.0
        self._has_new_labels = False
        self._is_stopping = False

    def record_uploaded_frame(self, request_id: str, index: int, domain: Domain, jpeg: bytes) -> None:
        if self._settings.enabled:
            entries = [*self._unlabeled_frames.items(), ((request_id, index), (domain, jpeg))]
            self._unlabeled_frames = dict(entries[-MAX_UNLABELED_FRAMES:])

    def handle_labels(self, labels: FrameLabels, now_s: float) -> None:
        if frame := self._unlabeled_frames.pop((labels.request, labels.index), None):
            self.sample_buffer.add_sample(LabeledSample(labels.request, *frame, labels.annotation))
            self._last_labels_s = now_s
            self._has_new_labels = True

    def clear_samples(self) -> None:
        self._unlabeled_frames = {}
        self.sample_buffer.clear_samples()

    def run_periodic_tasks(self, now_s: float) -> None:
        if self._job_thread and self._job_thread.is_alive():
            return
        if now_s - self._last_labels_s > WORKER_IDLE_TIMEOUT_S:
            self._stop_worker()
        if not self._has_new_labels:
            return
        self._has_new_labels = False
        for expert, domain, accuracy in self._engine.list_tuning_candidates(now_s):
            should_tune = is_accuracy_low(expert, accuracy, self._settings.below) and self._start_worker()
            if should_tune and (plan := self.sample_buffer.plan_tuning(expert, domain)):
                self._set_status(f"tuning the {format_domain(expert.domain)} expert for {format_domain(plan.domain)}")
                self._job_thread = threading.Thread(target=self._run_job, args=(plan,), name="tuner", daemon=True)
                self._job_thread.start()
                return

    def stop(self) -> None:
        self._is_stopping = True
        if worker_process := self._worker_process:
            worker_process.close()
        if self._job_thread:
            self._job_thread.join()
        self._stop_worker()

    def _start_worker(self) -> bool:
        """Start the worker process unless it is running or tuning must be skipped. Return whether it is running."""
        if not self._worker_process and (skip_reason := get_skip_reason(self._settings)):
            self._set_status(f"skipped: {skip_reason}")
        elif not self._worker_process:
            self._worker_process = WorkerProcess(LORA_MODULE)
        return self._worker_process is not None

    def _stop_worker(self) -> None:
        worker_process, self._worker_process = self._worker_process, None
        if worker_process:
            worker_process.close()

    def _run_job(self, plan: TuningPlan) -> None:
        try:
            self._set_status(self._train_adapter(plan))
        except Exception as error:  # A failed job must not affect inference.
            if not self._is_stopping:
                self._set_status(f"failed: {error}")
        finally:
            self._stop_worker()

    def _train_adapter(self, plan: TuningPlan) -> str:
        """Train an adapter, store it if it is more accurate than the current model, and return the status text."""
        bundle = plan.expert.bundle
        embeddings = self._compute_embeddings([*plan.training_samples, *plan.held_out_samples])
        held_out_embedding = embeddings[len(plan.training_samples) :].mean(0)
        serving_adapter = self._adapter_store.find_adapter(plan.expert.hash, plan.domain, held_out_embedding)
        if not (graph := self._blob_cache.read_blob(bundle.graph)) or not (worker_process := self._worker_process):
            raise AcclimateError(f"expert {plan.expert.hash[:8]} is no longer in the cache")
        training_samples, held_out_samples = (
            [(sample.jpeg, sample.ground_truth) for sample in samples]
            for samples in (plan.training_samples, plan.held_out_samples)
        )
        serving_patch = self._blob_cache.read_blob(serving_adapter[0].patch) if serving_adapter else None
        job = TuningJob(graph, bundle.spec, serving_patch, training_samples, held_out_samples)
        comparison, patch = worker_process.call_function(run_tuning_job, job)
        if comparison.outcome != "published":
            return f"discarded an adapter for {format_domain(plan.domain)}: {comparison.detail}"
        self._adapter_store.add_adapter(plan.expert, plan.domain, patch, EmbeddingRegion.from_embeddings(embeddings))
        return f"kept an adapter for {format_domain(plan.domain)}: {comparison.detail}"

    def _compute_embeddings(self, samples: list[LabeledSample]) -> np.ndarray:
        hash_and_model = self._engine.model_manager.embedding_model
        assert hash_and_model
        return np.array([hash_and_model[1](decode_image(sample.jpeg)) for sample in samples])

    def _set_status(self, status: str) -> None:
        if (status := to_single_line(status)) != self.status:
            self._engine.decision_log.log_decision(f"tuner: {status}")
            self.status = status
            self._on_change()

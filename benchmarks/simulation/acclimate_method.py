"""Acclimate as a simulated method: its hub, with the real frame request manager, scheduler, taxonomy and gate.

Those components treat frames as opaque values, so simulation objects replace the image data.
"""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from acclimate.tasks import measure_accuracy
from acclimate.utils.filesystem import describe_blob
from benchmarks.data import HUB_SETTINGS
from benchmarks.simulation.acclimate_device import (
    AGENT_SETTINGS,
    CAMERA,
    EMBEDDING_MODEL_BLOB,
    GROUP,
    FrameRecord,
    SimulatedDevice,
)
from benchmarks.simulation.clock import (
    SimulatedFrame,
    count_distinct_images,
    find_most_common_scene,
)
from benchmarks.simulation.environment import JOB_LENGTH_TASK, LazyModel
from benchmarks.simulation.gates import build_gate
from benchmarks.simulation.method import Drives, Method, SimulationConfig
from benchmarks.simulation.scenes import DAY, SceneImage
from cloud_hub.ingest.frame_requests import FrameRequestManager, PendingBatch
from cloud_hub.labeling.service import DOMAIN_SAMPLE_SIZE, sample_evenly
from cloud_hub.retraining.planner import build_camera_activity
from cloud_hub.retraining.pool_stats import INITIAL_COOLDOWN_S
from cloud_hub.retraining.scheduler import DomainStats, RetrainingScheduler, select_next_job
from cloud_hub.rollouts.state_machine import compute_wave_boundaries
from cloud_hub.storage.frame_pool import should_hold_out_batch
from cloud_hub.storage.taxonomy import fit_taxonomy, is_outdated
from schemas.domain import Domain
from schemas.manifest import Expert, ModelBundle, rank_experts
from schemas.messages import DomainAssignment, RetrainingJob

KNOWN_EMBEDDING_COUNT = 400


def _select_oldest_job(
    schedulers: Mapping[str, RetrainingScheduler], busy_domains: Collection[tuple[str, Domain]]
) -> tuple[str, RetrainingJob] | None:
    """Replace `select_next_job` in the FIFO ablation: select the job that was queued first, in any queue."""
    scheduler = schedulers[GROUP]
    queues = scheduler.get_queues()
    jobs = [job for job in (*queues.high, *queues.middle, *queues.low) if (GROUP, job.domain) not in busy_domains]
    return (GROUP, min(jobs, key=lambda job: scheduler.queued_since_s[job.domain])) if jobs else None


class AcclimateMethod(Method):
    def __init__(
        self,
        config: SimulationConfig,
        drives: Drives,
        cache_slots: int = AGENT_SETTINGS.cache_slots,
        use_tuning: bool = True,
        use_fifo: bool = False,
        use_retraining: bool = True,
    ) -> None:
        super().__init__(config, drives)
        self._use_fifo = use_fifo
        self._use_retraining = use_retraining
        self.frame_requests = FrameRequestManager(HUB_SETTINGS.pool)
        self._scheduler = RetrainingScheduler(HUB_SETTINGS.training, HUB_SETTINGS.pool.max_frames)
        self._pools: dict[Domain, list[FrameRecord]] = defaultdict(list)
        self._unlabeled_records: deque[FrameRecord] = deque()
        self._last_attempts: dict[Domain, tuple[int, float]] = {}  # The frame count, and the end of the cooldown.
        self._experts: dict[Domain, Expert] = {}
        self.models_by_hash: dict[str, LazyModel] = {}
        self.job_starts_s: dict[str, float] = {}  # By the hash of the retrained expert.
        self._rollout_ends_s: dict[Domain, float] = {}
        self._is_labeling = self._is_training = False
        scenes = self.environment.scenes
        self._embeddings_by_domain = {
            scene: [image.embedding for image in scenes[scene].pretraining[:KNOWN_EMBEDDING_COUNT]]
            for scene in config.known_scenes
        }
        self._taxonomy = None
        self.devices = [SimulatedDevice(self, index, cache_slots, use_tuning) for index in range(len(drives))]
        self._refit_taxonomy()
        for scene in config.known_scenes:
            self._publish_expert(scene, self.environment.get_oracle(scene), scenes[scene].stream)
        for device in self.devices:
            for expert in device.policy.list_required_experts():
                device.policy.add_loaded_expert(expert)

    def serve_frame(self, device_index: int, frame: SimulatedFrame) -> LazyModel:
        return self.devices[device_index].serve_frame(frame)

    def run_periodic_tasks(self) -> None:
        now_s = self.clock.now_s
        scheduler = self._scheduler
        camera_activities = [
            build_camera_activity(camera, self._select_serving_expert(camera.priority.domain), HUB_SETTINGS, now_s)
            for camera in self.frame_requests.list_active_reports(now_s)
        ]
        domain_stats = {domain: self._compute_domain_stats(domain) for domain in {*self._pools, *self._experts}}
        scheduler.update_state(domain_stats, camera_activities, now_s)
        requests = self.frame_requests.generate_requests({GROUP: scheduler}, len(self._unlabeled_records), now_s)
        for device_name, request in requests:
            self.devices[int(device_name)].sampler.handle_frame_request(request)
        if self._use_retraining and not self._is_training and scheduler.queued_since_s:
            busy_domains = {(GROUP, domain) for domain, end_s in self._rollout_ends_s.items() if now_s < end_s}
            select_job = _select_oldest_job if self._use_fifo else select_next_job
            if group_and_job := select_job({GROUP: scheduler}, busy_domains):
                self._start_training(group_and_job[1])

    def receive_frames(self, records: Sequence[FrameRecord]) -> None:
        for record in records:
            index = record.batch_index
            if batch := self.frame_requests.find_expecting_batch(str(record.device_index), record.request.id, index):
                self.frame_requests.add_frame(batch, index, record)
        self._start_next_labeling_job()

    def _start_next_labeling_job(self) -> None:
        """If the labeling worker is idle, classify a complete batch's domain, or else label one frame."""
        if self._is_labeling:
            return
        if batch := self.frame_requests.get_next_complete_batch():
            duration_s = self.costs.domain_classification_s
            apply_result = partial(self._assign_domain, batch)
        elif self._unlabeled_records:
            duration_s = self.costs.labeling_s
            apply_result = self._label_next_frame
        else:
            return

        def finish_job() -> None:
            apply_result()
            self._is_labeling = False
            self._start_next_labeling_job()

        self._is_labeling = True
        self.clock.call_later(duration_s, finish_job)

    def _assign_domain(self, batch: PendingBatch) -> None:
        self.frame_requests.remove_batch(batch)
        records = list(batch.frames.values())
        domain = self.config.classify_domain([record.frame for record in sample_evenly(records, DOMAIN_SAMPLE_SIZE)])
        pool = self._pools[domain[:1]]
        pool_flags = [record.is_held_out for record in pool]
        device_flags = [record.is_held_out for record in pool if record.device_index == int(batch.device)]
        # Only top-level domains are trained here, so a batch's domain and its branch have the same pool.
        is_held_out = should_hold_out_batch(pool_flags, pool_flags, device_flags)
        for record in records:
            record.is_held_out = is_held_out
        pool += records
        self._unlabeled_records += records
        new_embeddings = (record.frame.embedding for record in records)
        self._embeddings_by_domain[domain] = [*self._embeddings_by_domain.get(domain, ()), *new_embeddings]
        frame_counts = {domain: len(embeddings) for domain, embeddings in self._embeddings_by_domain.items()}
        if is_outdated(self._taxonomy, frame_counts):
            self._refit_taxonomy()
        if batch.request.alarm:
            assignment = DomainAssignment(alarm=batch.request.alarm, camera=CAMERA, domain=domain)
            self.devices[int(batch.device)].policy.handle_domain_assignment(assignment)

    def _label_next_frame(self) -> None:
        record = self._unlabeled_records.popleft()
        record.is_labeled = True
        self.devices[record.device_index].handle_labels(record)

    def _refit_taxonomy(self) -> None:
        embeddings_by_domain = {domain: np.array(rows) for domain, rows in self._embeddings_by_domain.items()}
        self._taxonomy = fit_taxonomy(self._taxonomy, embeddings_by_domain, 0, ("time",), EMBEDDING_MODEL_BLOB.sha256)
        for device in self.devices:
            device.policy.set_taxonomy(self._taxonomy)

    def _compute_domain_stats(self, domain: Domain) -> DomainStats:
        pool = self._pools[domain]
        is_curated = domain in self.config.known_scenes
        pretraining_count = len(self.environment.scenes[domain].pretraining) if is_curated else 0
        labeled_count = sum(record.is_labeled for record in pool)
        last_attempt_frame_count, cooldown_end_s = self._last_attempts.get(domain, (0, 0))
        return DomainStats(
            labeled_count=pretraining_count + labeled_count,
            unlabeled_count=len(pool) - labeled_count,
            new_count=labeled_count - last_attempt_frame_count if domain else 0,
            last_attempt_frame_count=pretraining_count + last_attempt_frame_count,
            has_expert=domain in self._experts,
            is_curated=is_curated,
            is_in_cooldown=self.clock.now_s < cooldown_end_s,
            is_untried=bool(domain) and domain not in (*self._experts, *self._last_attempts),
        )

    def _select_serving_expert(self, domain: Domain) -> Expert:
        return rank_experts(self._experts.values(), (), domain)[0]

    def _start_training(self, job: RetrainingJob) -> None:
        pool = self._pools[job.domain]
        labeled_count = sum(record.is_labeled for record in pool)
        job_start_s = self.clock.now_s
        frames = [record.frame for record in pool if record.is_labeled and not record.is_held_out]
        serving_model = self.models_by_hash[self._select_serving_expert(job.domain).hash]
        scene = find_most_common_scene(frames or [record.frame for record in pool])
        # A pretrained expert was trained on far more of its scene than devices upload, so its job only consumes time.
        is_pretrained = job.domain in self.config.known_scenes or scene == DAY
        model = (
            serving_model
            if is_pretrained
            else self.environment.get_incremental_model(scene, count_distinct_images(frames), is_hub_job=True)
        )
        is_untried = self._scheduler.domain_stats[job.domain].is_untried

        def finish_job() -> None:
            unseen_images = [
                record.frame.image
                for index, record in enumerate(pool)
                if record.is_labeled and (record.is_held_out or index >= labeled_count)
            ]
            gate = build_gate(self.environment, (serving_model, model), unseen_images, scene if scene != DAY else None)
            result = gate.check_improvement(is_untried)
            is_published = result.outcome == "published" and not result.approval_reason
            self._is_training = False
            self._last_attempts[job.domain] = (
                labeled_count,
                0 if is_published else self.clock.now_s + INITIAL_COOLDOWN_S,
            )
            if is_published:
                self.job_starts_s[self._publish_expert(job.domain, model, unseen_images).hash] = job_start_s

        self._is_training = True
        # A shared model may include a job that this run skipped, and then the time of that job counts too.
        steps = max(
            self._scheduler.compute_job_size(job.domain, JOB_LENGTH_TASK).step_count,
            model.retraining_steps - serving_model.retraining_steps,
        )
        self.clock.call_later(self.config.compute_job_duration_s(steps), finish_job)

    def _publish_expert(self, domain: Domain, model: LazyModel, held_out_images: Sequence[SceneImage]) -> Expert:
        environment = self.environment
        bundle = ModelBundle(graph=describe_blob(repr((domain, model.key)).encode()), spec=environment.spec)
        validation = measure_accuracy(environment.task, environment.get_frame_stats(model, held_out_images), "labels")
        expert = Expert(domain=domain, bundle=bundle, validation=validation)
        is_first_expert = domain not in self._experts
        self._experts[domain] = expert
        self.models_by_hash[expert.hash] = model
        # A rollout starts with the devices that are in `domain`, and waits for the soak time after each wave.
        ordered_devices = sorted(self.devices, key=lambda device: device.policy.get_domain(CAMERA) != domain)
        wave_boundaries = compute_wave_boundaries(HUB_SETTINGS.rollout.waves, len(ordered_devices))
        soak_s = HUB_SETTINGS.rollout.soak_s + 1
        for index, device in enumerate(ordered_devices):
            if is_first_expert:
                device.add_to_manifest(expert)
            else:
                delay_s = soak_s * bisect(wave_boundaries, index)
                self.clock.call_later(delay_s, partial(device.add_to_manifest, expert))
        self._rollout_ends_s[domain] = self.clock.now_s + (0 if is_first_expert else soak_s * len(wave_boundaries))
        return expert

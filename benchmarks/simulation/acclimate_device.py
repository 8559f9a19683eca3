"""A simulated Acclimate device, with the real selection policy, frame sampler and sample buffer."""

from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from acclimate.utils.filesystem import describe_blob
from benchmarks.simulation.clock import (
    ROUND_TRIP_S,
    SimulatedFrame,
    compute_transfer_s,
    count_distinct_images,
    find_most_common_scene,
)
from benchmarks.simulation.environment import LazyModel
from benchmarks.simulation.gates import build_gate
from edge_agent.models.selection_policy import SelectionPolicy
from edge_agent.pipeline.frame_sampler import ALARM_FRAME_COUNT, FrameSampler, Prediction, ServingKey
from edge_agent.settings import AgentSettings
from edge_agent.tuning.sample_buffer import LabeledSample, SampleBuffer, TuningPlan, is_accuracy_low
from schemas.domain import Domain
from schemas.manifest import Expert, Manifest
from schemas.messages import CameraReport, FrameLabels, FrameRequest

if TYPE_CHECKING:
    from benchmarks.simulation.acclimate_method import AcclimateMethod

AGENT_SETTINGS = AgentSettings()
EMBEDDING_MODEL_BLOB = describe_blob(b"embedding model")
GROUP = CAMERA = "main"


@dataclass
class FrameRecord:
    """An uploaded frame."""

    device_index: int
    request: FrameRequest
    batch_index: int
    domain: Domain  # The camera's domain at capture time.
    frame: SimulatedFrame
    is_held_out: bool = False
    is_labeled: bool = False


class SimulatedDevice:
    def __init__(self, hub: "AcclimateMethod", index: int, cache_slots: int, use_tuning: bool) -> None:
        self.policy = SelectionPolicy(f"d{index}", cache_slots, ALARM_FRAME_COUNT, {})
        self.sampler = FrameSampler(make_sample=lambda *sample: sample)
        self._hub = hub
        self._index = index
        self._use_tuning = use_tuning
        self._environment = hub.environment
        self._clock = hub.clock
        self._trace = hub.traces[index]
        self._sample_buffer = SampleBuffer()
        self._tuned_models: dict[tuple[str, Domain], LazyModel] = {}  # By expert hash and time of day.
        self._serving_key: ServingKey | None = None
        self._next_report_s = 0.0
        self._tuner_ready_s: float | None = None
        self._is_downloading = self._is_tuning = False

    def serve_frame(self, frame: SimulatedFrame) -> LazyModel:
        policy = self.policy
        sampler = self.sampler
        frame_requests = self._hub.frame_requests
        now_s = self._clock.now_s
        alarm = policy.process_embedding(CAMERA, frame.embedding, now_s)
        expert = policy.select_expert(CAMERA)
        domain = policy.get_domain(CAMERA)
        model = self._tuned_models.get((expert.hash, domain[:1])) or self._hub.models_by_hash[expert.hash]
        serving_key = domain, expert.hash
        output = self._environment.predict_image(model, frame.image)
        prediction = Prediction(self._environment.task, output, serving_key)
        sampler.add_frame(frame, prediction, now_s, policy.detectors[CAMERA].is_stable)
        if alarm:
            sampler.retain_alarm_frames(alarm.id, now_s)
        if alarm or (self._serving_key and self._serving_key[0] != domain):
            self._trace.detection_timestamps_s.append(now_s)
        for due_alarm in list(policy.iter_due_alarms(now_s)):
            reply = frame_requests.handle_alarm(str(self._index), GROUP, due_alarm, now_s)
            if isinstance(reply, FrameRequest):
                sampler.handle_frame_request(reply)
        if serving_key != self._serving_key or now_s >= self._next_report_s:
            self._serving_key = serving_key
            self._next_report_s = now_s + AGENT_SETTINGS.window_s
            accuracy, age_s = sampler.measure_accuracy(serving_key, now_s)
            report = CameraReport(camera=CAMERA, domain=domain, accuracy=accuracy, age_s=age_s)
            frame_requests.handle_priority(str(self._index), GROUP, report, now_s)
            self._download_next_expert()
        ready_records = (FrameRecord(self._index, *ready_frame) for ready_frame in sampler.pop_ready_frames())
        for _, batch_records in groupby(ready_records, lambda record: record.request):
            self._upload_batch(list(batch_records))
        return model

    def handle_labels(self, record: FrameRecord) -> None:
        annotation = self._environment.get_annotation(record.frame.image)
        labels = FrameLabels(request=record.request.id, index=record.batch_index, annotation=annotation)
        self.sampler.handle_labels(labels, self._clock.now_s)
        if not record.request.alarm:
            self._sample_buffer.add_sample(LabeledSample(record.request.id, record.domain, record.frame, annotation))
            self._tune_if_inaccurate()

    def add_to_manifest(self, expert: Expert) -> None:
        policy = self.policy
        current_experts = policy.manifest.experts if policy.manifest else ()
        other_experts = (current_expert for current_expert in current_experts if current_expert.domain != expert.domain)
        policy.manifest = Manifest(device="d", serial=0, probe=EMBEDDING_MODEL_BLOB, experts=(*other_experts, expert))
        if policy.loaded_experts:
            self._download_next_expert()

    def _upload_batch(self, records: list[FrameRecord]) -> None:
        upload_bytes = sum(record.frame.image.upload_bytes for record in records)
        self._trace.uploaded_bytes += upload_bytes
        delay_s = ROUND_TRIP_S + compute_transfer_s(upload_bytes)
        self._clock.call_later(delay_s, partial(self._hub.receive_frames, records))

    def _download_next_expert(self) -> None:
        policy = self.policy
        policy.evict_unused_experts()
        self._tuned_models = {
            key: model for key, model in self._tuned_models.items() if key[0] in policy.loaded_experts
        }
        missing_experts = (
            expert for expert in policy.list_required_experts() if expert.hash not in policy.loaded_experts
        )
        if self._is_downloading or not (expert := next(missing_experts, None)):
            return
        model = self._hub.models_by_hash[expert.hash]
        job_starts_s = self._hub.job_starts_s
        self._is_downloading = True
        # One cache slot is the no-cache ablation, which also keeps no base model on disk to apply a delta to.
        has_base_model = expert.hash in job_starts_s and policy.loaded_experts and policy.list_required_experts()[1:]
        byte_count = self._environment.compute_delta_bytes(model) if has_base_model else len(model.trained_model.graph)

        def finish_download() -> None:
            self._is_downloading = False
            policy.add_loaded_expert(expert)
            is_serving = policy.select_expert(CAMERA) == expert
            if expert.hash in job_starts_s and is_serving and policy.list_required_experts()[1:]:
                self._trace.retraining_durations_s.append(self._clock.now_s - job_starts_s[expert.hash])
            self._download_next_expert()

        delay_s = ROUND_TRIP_S + compute_transfer_s(byte_count) + self._hub.costs.model_load_s
        self._clock.call_later(delay_s, finish_download)

    def _tune_if_inaccurate(self) -> None:
        domain, expert_hash = self._serving_key
        expert = self.policy.loaded_experts.get(expert_hash)
        if not self._use_tuning or self._is_tuning or not expert:
            return
        now_s = self._clock.now_s
        accuracy, _ = self.sampler.measure_accuracy(self._serving_key, now_s)
        if not is_accuracy_low(expert, accuracy, AGENT_SETTINGS.tuning.below):
            return
        self._tuner_ready_s = self._tuner_ready_s or now_s + self._hub.costs.tuner_start_s
        if plan := self._sample_buffer.plan_tuning(expert, domain):
            self._is_tuning = True
            delay_s = max(0, self._tuner_ready_s - now_s) + self._hub.costs.tuning_s
            self._clock.call_later(delay_s, partial(self._finish_tuning, plan))

    def _finish_tuning(self, plan: TuningPlan) -> None:
        frames = [sample.jpeg for sample in plan.training_samples]  # Here `jpeg` holds a SimulatedFrame.
        held_out_images = [sample.jpeg.image for sample in plan.held_out_samples]
        key = plan.expert.hash, plan.domain[:1]
        base_model = self._hub.models_by_hash[plan.expert.hash]
        scene = find_most_common_scene(frames)
        tuned_model = self._environment.get_tuned_model(base_model, scene, count_distinct_images(frames))
        gate = build_gate(self._environment, (self._tuned_models.get(key, base_model), tuned_model), held_out_images)
        if gate.check_improvement().outcome == "published":
            self._tuned_models[key] = tuned_model
        self._is_tuning = False
        self._tuner_ready_s = None
        self._tune_if_inaccurate()

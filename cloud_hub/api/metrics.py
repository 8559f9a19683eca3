"""The fleet's status as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from schemas.api import FleetStatus
from schemas.domain import format_domain
from schemas.rollouts import RolloutStage

DEVICE_LABELS = ("group", "device")
CAMERA_LABELS = ("group", "device", "camera", "domain")
GAUGES = {
    "broker_connected": ("Whether the hub is connected to the broker.", ()),
    "devices": ("The number of devices, by presence.", ("group", "presence")),
    "device_lost": ("Whether the device disconnected without a clean shutdown.", DEVICE_LABELS),
    "device_cloned": ("Whether two agents have used the device's identity in the last hour.", DEVICE_LABELS),
    "device_in_step": ("Whether an online device has its latest manifest.", DEVICE_LABELS),
    "device_problem": ("Whether an online device reports a problem, rejects a model or is muted.", DEVICE_LABELS),
    "device_fallback": ("Whether an online device has fallen back from its accelerator.", DEVICE_LABELS),
    "device_fps": ("Frames per second in the last telemetry window.", DEVICE_LABELS),
    "device_latency_seconds": ("The mean latency per frame in the last telemetry window.", DEVICE_LABELS),
    "camera_fault": ("Whether the camera's image is black, covered or frozen.", (*DEVICE_LABELS, "camera")),
    "camera_accuracy": ("The latest accuracy, from 0 to 1, on the labels from `source`.", (*CAMERA_LABELS, "source")),
    "camera_accuracy_frames": ("The number of frames on which the latest accuracy was measured.", CAMERA_LABELS),
    "camera_accuracy_age_seconds": ("The age of the latest accuracy measurement.", CAMERA_LABELS),
    "camera_accuracy_ratio": ("The latest accuracy divided by the expert's validation score.", CAMERA_LABELS),
    "pool_frames": ("The number of labeled frames in the frame pool.", ("group", "domain")),
    "retraining_jobs": ("The number of queued retraining jobs.", ("group", "queue")),
    "retraining_failed": ("Whether the domain's last retraining job failed.", ("group", "domain")),
    "rollouts": ("The number of recent rollouts, by stage.", ("group", "stage")),
}


class _GaugeCollector:
    def __init__(self) -> None:
        self.samples: dict[str, dict[tuple[str, ...], float]] = {name: {} for name in GAUGES}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, (description, label_names) in GAUGES.items():
            family = GaugeMetricFamily(f"acclimate_{name}", description, labels=label_names)
            for label_values, value in self.samples[name].items():
                family.add_metric(label_values, value)
            yield family


def render_metrics(status: FleetStatus, is_broker_connected: bool) -> bytes:
    collector = _GaugeCollector()

    def set_gauge(name: str, value: float | None, *label_values: str) -> None:
        if value is not None:
            collector.samples[name][label_values] = value

    set_gauge("broker_connected", is_broker_connected)
    for labels, device_count in Counter((device.group, device.presence) for device in status.devices).items():
        set_gauge("devices", device_count, *labels)
    validation_by_expert = {
        rollout.expert.hash: rollout.expert.validation for group in status.groups for rollout in group.rollouts
    }
    for device in status.devices:
        device_labels = device.group, device.name
        state = device.state
        set_gauge("device_lost", device.presence == "lost", *device_labels)
        set_gauge("device_cloned", device.cloned, *device_labels)
        if device.presence != "online" or not state:
            continue
        set_gauge("device_in_step", device.in_step, *device_labels)
        set_gauge("device_problem", bool(state.problem or state.refused or device.muted), *device_labels)
        set_gauge("device_fallback", bool(state.fallback), *device_labels)
        for camera_name, camera_state in state.cameras.items():
            set_gauge("camera_fault", bool(camera_state.fault), *device_labels, camera_name)
        if telemetry := device.telemetry:
            set_gauge("device_fps", telemetry.fps, *device_labels)
            set_gauge("device_latency_seconds", telemetry.latency_ms and telemetry.latency_ms / 1000, *device_labels)
        for report in device.reports:
            if (accuracy := report.accuracy) and (camera := state.cameras.get(report.camera)):
                camera_labels = *device_labels, report.camera, format_domain(report.domain)
                validation = validation_by_expert.get(camera.expert or "")
                accuracy_ratio = accuracy.score / validation.score if validation and validation.score else None
                set_gauge("camera_accuracy", accuracy.score, *camera_labels, accuracy.source)
                set_gauge("camera_accuracy_frames", accuracy.frames, *camera_labels)
                set_gauge("camera_accuracy_age_seconds", report.age_s, *camera_labels)
                set_gauge("camera_accuracy_ratio", accuracy_ratio, *camera_labels)
    for group in status.groups:
        for domain_status in group.domains:
            set_gauge("pool_frames", domain_status.frames, group.name, format_domain(domain_status.domain))
        for queue in "high", "middle", "low":
            set_gauge("retraining_jobs", len(getattr(group.queues, queue)), group.name, queue)
        for attempt in group.attempts:
            set_gauge("retraining_failed", attempt.outcome == "failed", group.name, format_domain(attempt.domain))
        for stage in get_args(RolloutStage):
            set_gauge("rollouts", sum(rollout.stage == stage for rollout in group.rollouts), group.name, stage)
    return generate_latest(collector)

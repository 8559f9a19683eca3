"""Periodically advances the rollouts, and publishes the taxonomies, manifests, job queues and frame requests."""

import time
from dataclasses import dataclass

from acclimate.transport.mqtt_client import MqttClient
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.ingest.frame_requests import FrameRequestManager
from cloud_hub.labeling.service import LabelingService
from cloud_hub.retraining.planner import RetrainingPlanner
from cloud_hub.retraining.teacher_fitting import TeacherFittingService
from cloud_hub.rollouts.manifest_issuer import ManifestIssuer
from cloud_hub.rollouts.service import RolloutService
from cloud_hub.storage.model_registry import ModelRegistry
from schemas.messages import DesiredState

MAX_TAXONOMY_COPIES_PER_S = 50  # Each device receives a copy of at least 90 kB.


@dataclass
class Reconciler:
    """Only one thread may call `reconcile_fleet`, so that retained messages are published in order."""

    mqtt_client: MqttClient
    device_registry: DeviceRegistry
    model_registry: ModelRegistry
    frame_requests: FrameRequestManager
    labeling_service: LabelingService
    teacher_fitting_service: TeacherFittingService
    planner: RetrainingPlanner
    rollout_service: RolloutService
    manifest_issuer: ManifestIssuer
    _published_revision: int = -1
    _next_taxonomy_publish_s: float = 0

    def reconcile_fleet(self) -> None:
        self.rollout_service.advance_rollouts(time.monotonic())
        self._publish_taxonomies()
        self._publish_manifests()
        self.update_planner()
        for group in self.planner.schedulers:
            self.mqtt_client.publish_message(group, self.planner.get_queues(group))
        if self.mqtt_client.connected.is_set():
            self._request_frames()

    def update_planner(self) -> None:
        """Pass the latest camera reports to the planner. Any thread may call this."""
        now_s = time.monotonic()
        cameras = self.frame_requests.list_active_reports(now_s)
        groups = {*self.labeling_service.groups_with_teacher, *self.teacher_fitting_service.list_groups()}
        self.planner.update_schedulers(sorted(groups), cameras, now_s)

    def _publish_taxonomies(self) -> None:
        revision = self.model_registry.revision
        now_s = time.monotonic()
        if self._published_revision != revision and now_s >= self._next_taxonomy_publish_s:
            self._published_revision = revision
            self._next_taxonomy_publish_s = now_s + len(self.device_registry.joined_devices) / MAX_TAXONOMY_COPIES_PER_S
            for group, group_row in self.model_registry.groups.items():
                if group_row.taxonomy:
                    self.mqtt_client.publish_message(group, group_row.taxonomy)

    def _publish_manifests(self) -> None:
        for device, desired_state in self.manifest_issuer.issue_changed_manifests():
            if desired_state:
                self.mqtt_client.publish_message(device, desired_state)
            else:
                self.mqtt_client.clear_retained(device, DesiredState)

    def _request_frames(self) -> None:
        requests = self.frame_requests.generate_requests(
            self.planner.schedulers,
            self.labeling_service.count_unlabeled_frames(self.teacher_fitting_service.list_waiting_groups()),
            time.monotonic(),
            self.rollout_service.list_undecided_domains(),
        )
        for device, request in requests:
            self.mqtt_client.publish_message(device, request)

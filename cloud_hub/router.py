"""Routes each MQTT message from a device to the services that handle it."""

import time
from dataclasses import dataclass

from acclimate.transport.mqtt_client import MqttClient
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.devices.state_tracker import DeviceStateTracker
from cloud_hub.federation.service import FederationService
from cloud_hub.ingest.service import IngestService
from cloud_hub.loops import log_error
from cloud_hub.rollouts.manifest_issuer import ManifestIssuer
from cloud_hub.storage.object_store import ObjectStore
from schemas import messages
from schemas.base import Model
from schemas.federation import RoundResponse
from schemas.topics import TOPICS

RECEIVE_TIMEOUT_S = 0.25
SUBSCRIPTIONS = [
    topic.build_path("+")
    for topic in TOPICS
    if topic.direction == "up" and topic.message_type is not messages.InferenceResult
]


@dataclass
class MessageRouter:
    """All devices share one messaging thread, so handlers only read and update memory.

    A handler must not decode an image, run a model, use the database or the object store, or wait for a lock that is
    held during any of these.
    """

    mqtt_client: MqttClient
    device_registry: DeviceRegistry
    state_tracker: DeviceStateTracker
    ingest_service: IngestService
    manifest_issuer: ManifestIssuer
    federation_service: FederationService
    object_store: ObjectStore

    def route_next_message(self) -> bool:
        """Wait up to RECEIVE_TIMEOUT_S for a message and handle it. Return whether there was one."""
        if not (received := self.mqtt_client.receive_message(RECEIVE_TIMEOUT_S)):
            return False
        try:
            if device := self.device_registry.joined_devices.get(received.owner):
                self._handle_message(device.name, device.group, received.message)
            elif isinstance(received.message, messages.Presence) and received.message.status == "online":
                self.mqtt_client.publish_message(received.owner, messages.ClockSync(time=time.time(), member=False))
        except Exception as error:  # A bad message must not trigger the loop's backoff.
            log_error(f"dropped a message from {received.owner}", error)
        return True

    def _handle_message(self, device: str, group: str, message: Model) -> None:
        previous_presence = self.state_tracker.get_state(device).presence
        self.state_tracker.handle_message(device, message)
        match message:
            case messages.Presence():
                self.federation_service.handle_message(device, message)
                if message != previous_presence:
                    self.ingest_service.remove_device(device)
                if message.status == "online":
                    self.mqtt_client.publish_message(device, messages.ClockSync(time=time.time()))
            case messages.StateReport():
                self.manifest_issuer.handle_serial(device, message.serial)
            case messages.CameraReport():
                self.ingest_service.frame_requests.handle_priority(device, group, message, time.monotonic())
            case messages.Alarm():
                self.ingest_service.handle_alarm(device, group, message)
            case messages.Frame():
                self.ingest_service.handle_frame(device, message)
            case messages.BlobUrlRequest():
                self._send_blob_url(device, message.sha256)
            case RoundResponse():
                self.federation_service.handle_message(device, message)

    def _send_blob_url(self, device: str, sha256: str) -> None:
        """Send a download URL if `sha256` is in the manifest of `device`. Presigning makes no request to the store."""
        manifest = self.manifest_issuer.get_manifest(device)
        if manifest and sha256 in manifest.collect_blob_hashes():
            blob_url = messages.BlobUrl(sha256=sha256, url=self.object_store.presign_url(sha256))
            self.mqtt_client.publish_message(device, blob_url)

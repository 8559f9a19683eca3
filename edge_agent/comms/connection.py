"""The device's connection to the hub, with its presence messages and its traffic quota."""

import time

from acclimate.errors import AcclimateError
from acclimate.transport.mqtt_client import MqttClient
from edge_agent.comms.traffic_quota import RESULTS_QUOTA_FRACTION, TrafficQuota, TrafficUsage
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.state_store import StateStore
from schemas.base import Model
from schemas.manifest import Blob
from schemas.messages import BlobUrlRequest, InferenceResult, Presence


class HubConnection:
    """The quota covers the traffic of both `mqtt_client` and the downloads of `blob_cache`."""

    def __init__(
        self,
        mqtt_client: MqttClient,
        device_name: str,
        boot_id: str,
        monthly_mb: float | None,
        blob_cache: BlobCache,
        state_store: StateStore,
    ) -> None:
        self.mqtt_client = mqtt_client
        self._device_name = device_name
        self._boot_id = boot_id
        self._blob_cache = blob_cache
        self._state_store = state_store
        self._traffic_quota = TrafficQuota(monthly_mb, state_store.load_record(TrafficUsage))
        self._is_started = False

    @property
    def is_connected(self) -> bool:
        return self.mqtt_client.connected.is_set()

    @property
    def traffic_bytes(self) -> int:
        """The bytes transferred since startup."""
        return self.mqtt_client.traffic_bytes + self._blob_cache.traffic_bytes

    def connect(self) -> None:
        """Connect in the background. This has no effect if it has been called since the last `disconnect`."""
        if not self._is_started:
            self._is_started = True
            self.send_message(Presence(status="online", boot=self._boot_id))  # It is retained until connected.
            self.mqtt_client.start()

    def disconnect(self) -> None:
        self.send_message(Presence(status="stopped", boot=self._boot_id))
        self.mqtt_client.close()
        self._is_started = False

    def close(self) -> None:
        self.disconnect()
        self._traffic_quota.update_usage(self.traffic_bytes, time.monotonic())
        self._state_store.save_record(self._traffic_quota.usage)

    def update_usage(self, now_s: float) -> None:
        if self._traffic_quota.update_usage(self.traffic_bytes, now_s):
            self._state_store.save_record(self._traffic_quota.usage)

    def can_transfer(self, byte_count: int = 0) -> bool:
        return self._traffic_quota.can_transfer(byte_count)

    def can_send_results(self) -> bool:
        return self.is_connected and self._traffic_quota.can_transfer(fraction=RESULTS_QUOTA_FRACTION)

    def send_message(self, message: Model) -> bool:
        return self.mqtt_client.publish_message(self._device_name, message)

    def send_result_payload(self, payload: bytes) -> bool:
        return self.mqtt_client.publish_payload(self._device_name, InferenceResult, payload)

    def request_blob_url(self, blob: Blob) -> bool:
        if not self.can_transfer(blob.size):
            raise AcclimateError(f"{blob.size:,} bytes would exceed the monthly traffic quota (privacy.monthly_mb)")
        return self.send_message(BlobUrlRequest(sha256=blob.sha256))

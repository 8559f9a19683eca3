"""Mutes the devices that flood the hub with messages."""

import time

from acclimate.transport.mqtt_client import MqttClient
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.storage.audit_log import AuditLog
from schemas.messages import ClockSync
from schemas.rollouts import HUB_ACTOR


def mute_flooding_devices(mqtt_client: MqttClient, registry: DeviceRegistry, audit_log: AuditLog) -> None:
    """Mute the devices that have flooded since the last call. Ask those whose mute has ended to resend their state."""
    previously_muted = set(registry.muted_until_s)
    flooding_devices = mqtt_client.incoming_queue.pop_flooding_senders() & registry.rows.keys()
    registry.update_muted_devices(flooding_devices, time.monotonic())
    for device in registry.muted_until_s.keys() - previously_muted:
        audit_log.record_change(HUB_ACTOR, f"muted {device} for flooding")
    for device in previously_muted - registry.muted_until_s.keys():
        mqtt_client.publish_message(device, ClockSync(time=time.time(), repeat=True))

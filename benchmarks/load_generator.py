"""Simulated devices on one thread. Each has a key and a TLS connection and follows the protocol, but runs no model."""

import random
import selectors
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import paho.mqtt.client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from acclimate.transport import codec, crypto
from acclimate.utils.backoff import Backoff
from acclimate.utils.filesystem import describe_blob
from deploy.services.processes import raise_open_file_limit
from edge_agent.credentials import DeviceIdentity
from edge_agent.models.selection_policy import INITIAL_RETRY_INTERVAL_S, MAX_RETRY_INTERVAL_S
from schemas import messages
from schemas.base import Model
from schemas.domain import Domain
from schemas.manifest import Accuracy, Manifest
from schemas.outputs import Detections
from schemas.topics import PREFIX, TOPIC_BY_MESSAGE_TYPE

INITIAL_DOMAINS = ("day",), ("day",), ("night",), ("night",), ("twilight",)
STUB_DETECTIONS = Detections(boxes=[(10, 20, 30, 40)] * 5, scores=[0.5] * 5, names=["car"] * 5)
BOOT_ID = "simulated"
TICK_INTERVAL_S = 0.1
REPORT_INTERVAL_S = 30


class SimulatedDevice:
    """A device that sends `alarm` at `next_alarm_s` and answers frame requests with `jpegs`.

    It requests an expert at `next_download_s` and sends one result a second from `next_result_s`. All timestamps are
    `time.monotonic()` values.
    """

    def __init__(self, identity: DeviceIdentity, domain: Domain, download_executor: ThreadPoolExecutor) -> None:
        self.credentials = identity.credentials
        self.domain = domain
        self.manifest: Manifest | None = None
        self.jpegs: list[bytes] = []
        self.alarm: messages.Alarm | None = None
        self.assignment: messages.DomainAssignment | None = None
        self.next_alarm_s = self.next_download_s = self.next_result_s = float("inf")
        self.alarm_timestamp_s = self.assignment_timestamp_s = 0.0
        self.result_count = self.download_count = self.sent_frame_count = 0
        self.is_connected = False
        self._tls_context = identity.tls
        self._download_executor = download_executor
        self._next_report_s = time.monotonic() + random.uniform(0, REPORT_INTERVAL_S)
        self._alarm_backoff = Backoff(INITIAL_RETRY_INTERVAL_S, MAX_RETRY_INTERVAL_S)
        self.client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
        self.client.tls_set_context(identity.tls)
        last_will = codec.encode_message(self.credentials.name, messages.Presence(status="lost", boot=BOOT_ID))
        self.client.will_set(last_will.path, last_will.payload, 1, True)
        self.client.on_message = lambda _, __, mqtt_message: (
            mqtt_message.topic.endswith("/taxonomy")
            or self.handle_message(codec.decode_packet(codec.Packet(mqtt_message.topic, mqtt_message.payload)).message)
        )

    def connect_to_broker(self) -> None:
        credentials = self.credentials
        self.client.connect(credentials.broker.host, credentials.broker.port, 300)
        self.client.subscribe(
            [(f"{PREFIX}/down/{credentials.name}/+", 1), (f"{PREFIX}/fleet/{credentials.group}/taxonomy", 1)]
        )
        self.publish_message(messages.Presence(status="online", boot=BOOT_ID))

    def publish_message(self, message: Model) -> None:
        packet = codec.encode_message(self.credentials.name, message)
        topic = TOPIC_BY_MESSAGE_TYPE[type(message)]
        properties = None
        if packet.header:
            properties = Properties(PacketTypes.PUBLISH)
            properties.UserProperty = ("header", packet.header)
        self.client.publish(packet.path, packet.payload, topic.qos, topic.retain, properties)

    def run_periodic_tasks(self, now_s: float) -> None:
        if now_s >= self.next_alarm_s:
            self.alarm_timestamp_s = self.alarm_timestamp_s or now_s
            self.next_alarm_s = now_s + self._alarm_backoff.increase_delay()
            self.publish_message(self.alarm)
        if now_s >= self._next_report_s and self.manifest:
            self._next_report_s = now_s + REPORT_INTERVAL_S
            self._publish_reports()
        if now_s >= self.next_download_s:
            self.next_download_s = float("inf")
            self.publish_message(messages.BlobUrlRequest(sha256=self.manifest.experts[0].hash))
        if now_s >= self.next_result_s:
            self.result_count += 1
            self.next_result_s += 1
            self.publish_message(
                messages.InferenceResult(
                    camera="main",
                    boot=BOOT_ID,
                    sequence=self.result_count,
                    expert=self.manifest.experts[0].hash,
                    output=STUB_DETECTIONS,
                    captured=time.time(),
                    clock_trusted=True,
                    width=640,
                    height=360,
                    domain=self.domain,
                )
            )

    def handle_message(self, message: Model) -> None:
        match message:
            case messages.ClockSync():
                self.is_connected = True
            case messages.DesiredState():
                credentials = self.credentials
                self.manifest = crypto.verify_manifest(message.manifest, credentials.signing_keys, credentials.name)
                self._publish_reports()
            case messages.FrameRequest():
                for index in range(message.count if self.jpegs else 0):
                    jpeg = self.jpegs[index % len(self.jpegs)]
                    self.publish_message(messages.Frame(request=message.id, index=index, jpeg=jpeg))
                    self.sent_frame_count += 1
            case messages.DomainAssignment() if message.domain is not None and not self.assignment:
                self.assignment = message
                self.assignment_timestamp_s = time.monotonic()
                self.next_alarm_s = float("inf")
                self.domain = message.domain or self.domain
                self._publish_reports()
            case messages.BlobUrl():
                self._download_executor.submit(self._download_blob, message)

    def _download_blob(self, blob_url: messages.BlobUrl) -> None:
        content = httpx.get(blob_url.url, verify=self._tls_context, trust_env=False, timeout=60).content
        self.download_count += describe_blob(content).sha256 == blob_url.sha256

    def _publish_reports(self) -> None:
        latencies_ms = {expert.hash: 10.0 for expert in self.manifest.experts}
        camera_state = messages.CameraState(domain=self.domain, expert=self.manifest.rank_experts(self.domain)[0].hash)
        self.publish_message(
            messages.StateReport(
                boot=BOOT_ID,
                runtime="none",
                serial=self.manifest.serial,
                cameras={"main": camera_state},
                held=tuple(latencies_ms),
                fastest_ms=latencies_ms,
            )
        )
        accuracy = Accuracy(metric="mAP50", score=0.1, frames=8, source="simulated")
        self.publish_message(
            messages.CameraReport(
                camera="main", domain=self.domain, accuracy=accuracy, age_s=0, uploads=bool(self.assignment)
            )
        )
        telemetry_fields = "uptime_s", "fps", "latency_ms", "frames", "switches", "results_dropped", "traffic_bytes"
        self.publish_message(messages.Telemetry(boot=BOOT_ID, **dict.fromkeys(telemetry_fields, 0)))


class LoadGenerator:
    """Runs one `SimulatedDevice` for each join token. A device that loses its connection reconnects immediately."""

    def __init__(self, directory: Path, tokens: Mapping[str, str]) -> None:
        raise_open_file_limit()
        self._download_executor = ThreadPoolExecutor(4)
        identities = (DeviceIdentity(directory / name, token) for name, token in tokens.items())
        self.devices = [
            SimulatedDevice(identity, INITIAL_DOMAINS[index % len(INITIAL_DOMAINS)], self._download_executor)
            for index, identity in enumerate(identities)
        ]
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_event_loop)

    def __enter__(self) -> "LoadGenerator":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()
        self._download_executor.shutdown(cancel_futures=True)

    def _run_event_loop(self) -> None:
        disconnected_devices = list(self.devices)
        last_tick_s = 0.0
        last_ping_s = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for device in self.devices:
                device.client.on_socket_close = lambda _, __, closed_socket, device=device: (
                    selector.unregister(closed_socket),
                    disconnected_devices.append(device),
                )
            while not self._stop_event.is_set():
                with suppress(OSError):
                    for device in disconnected_devices[:20]:
                        device.is_connected = False
                        device.connect_to_broker()
                        disconnected_devices.remove(device)
                        selector.register(device.client.socket(), selectors.EVENT_READ, device.client)
                for key, _ in selector.select(TICK_INTERVAL_S / 5):
                    while not key.data.loop_read() and key.fileobj.pending():
                        pass
                if (now_s := time.monotonic()) - last_tick_s > TICK_INTERVAL_S:
                    last_tick_s = now_s
                    is_ping_due = now_s - last_ping_s > 60
                    last_ping_s = now_s if is_ping_due else last_ping_s
                    for device in self.devices:
                        if device.client.socket():
                            device.run_periodic_tasks(now_s)
                            if is_ping_due or device.client.want_write():
                                device.client.loop_write()
                                device.client.loop_misc()
            for device in self.devices:
                device.client.on_socket_close = None
                device.client.disconnect()

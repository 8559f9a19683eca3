"""An MQTT 5 client over mutual TLS. All paho callbacks are confined to this module."""

import logging
import random
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from acclimate.errors import AcclimateError
from acclimate.transport import codec
from acclimate.transport.fair_queue import FairQueue
from schemas import topics
from schemas.base import Model

log = logging.getLogger(__name__)
KEEPALIVE_S = 30
MAX_QUEUED_MESSAGES = 60_000
PACKET_OVERHEAD_BYTES = 180  # The TCP, TLS and MQTT headers, plus the acknowledgment.


class MqttClient:
    """A client that connects in the background and retries indefinitely.

    Messages are not queued while it is disconnected, so senders must repeat important messages. Retained messages are
    the exception: they are resent on every connection, so the broker needs no persistent storage.
    """

    def __init__(
        self,
        host: str,
        port: int,
        tls_context: ssl.SSLContext,
        subscriptions: Sequence[str],
        last_will: tuple[str, Model] | None = None,
    ) -> None:
        self.traffic_bytes = 0
        self.round_trip_s = 0.0  # The latency of the SUBSCRIBE request on the latest connection.
        self.connected = threading.Event()
        self.incoming_queue = FairQueue()
        self._address = (host, port)
        self._subscriptions = subscriptions
        self._subscribe_start_s = 0.0
        self._retained_packets: dict[str, tuple[topics.Topic, codec.Packet]] = {}
        self._unacknowledged_messages: list[mqtt.MQTTMessageInfo] = []
        self._lock = threading.RLock()
        self._is_resend_pending = self._has_connection_error = self._is_started = False
        self._client = client = mqtt.Client(CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
        client.tls_set_context(tls_context)
        # Randomize the backoff, so that the devices of a fleet do not all reconnect at the same time.
        client.reconnect_delay_set(random.uniform(0.5, 2), random.uniform(10, 20))  # type: ignore[arg-type]
        client.max_queued_messages_set(MAX_QUEUED_MESSAGES)
        client.on_socket_open = lambda _, __, sock: sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # type: ignore[attr-defined]
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        client.on_disconnect = lambda _, __, ___, reason, ____: self._on_connection_error(f"disconnected ({reason})")
        client.on_connect_fail = lambda *_: self._on_connection_error("connection failed")
        if last_will:
            packet = codec.encode_message(*last_will)
            client.will_set(packet.path, packet.payload, qos=1, retain=True)

    def __enter__(self) -> "MqttClient":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._client.connect_async(*self._address, keepalive=KEEPALIVE_S)
        self._client.loop_start()

    def close(self) -> None:
        if self.connected.is_set() and self.unacknowledged_count:
            with suppress(RuntimeError, ValueError):
                self._unacknowledged_messages[-1].wait_for_publish(2)
        self._is_started = False
        self._client.disconnect()
        self._client.loop_stop()

    @property
    def unacknowledged_count(self) -> int:
        """The number of sent messages that the broker has not acknowledged."""
        with self._lock:
            self._unacknowledged_messages = [
                message_info
                for message_info in self._unacknowledged_messages
                if not message_info.rc and not message_info.is_published()
            ]
            return len(self._unacknowledged_messages)

    def publish_message(self, owner: str, message: Model) -> bool:
        """Publish `message` on its topic, and return whether it was sent. Skip an unchanged retained message."""
        return self._publish_packet(topics.TOPIC_BY_MESSAGE_TYPE[type(message)], codec.encode_message(owner, message))

    def publish_payload(self, owner: str, message_type: type[Model], payload: bytes) -> bool:
        """Like `publish_message`, for a message that is already serialized as JSON."""
        topic = topics.TOPIC_BY_MESSAGE_TYPE[message_type]
        return self._publish_packet(topic, codec.build_packet(owner, topic, payload))

    def _publish_packet(self, topic: topics.Topic, packet: codec.Packet) -> bool:
        with self._lock:
            if topic.retain:
                if self._retained_packets.get(packet.path) == (topic, packet):
                    return True
                self._retained_packets[packet.path] = topic, packet
            return self.connected.is_set() and self._send_packet(topic, packet)

    def resend_retained(self) -> None:
        """Schedule all retained messages to be sent again, because the broker may have rejected them."""
        self._is_resend_pending = True

    def clear_retained(self, owner: str, message_type: type[Model]) -> None:
        """Delete the retained message of `message_type` for `owner` from the broker."""
        path = topics.TOPIC_BY_MESSAGE_TYPE[message_type].build_path(owner)
        with self._lock:
            self._retained_packets.pop(path, None)
            self._client.publish(path, None, 1, retain=True)

    def receive_message(self, timeout_s: float) -> codec.ReceivedMessage | None:
        """Return the next message, or None if it is invalid, `timeout_s` expires or `wake_receiver` is called.

        Call this method frequently, because it also maintains the connection.
        """
        if not (packet := self.receive_packet(timeout_s)):
            return None
        try:
            return codec.decode_packet(packet)
        except AcclimateError as error:
            log.warning("dropped a message on %r: %s", packet.path[:200], error)
            return None

    def receive_packet(self, timeout_s: float) -> codec.Packet | None:
        self._maintain_connection()
        if not (packet := self.incoming_queue.get_packet(timeout_s)):
            self._maintain_connection()
        return packet

    def wake_receiver(self) -> None:
        self.incoming_queue.wake_reader()

    def _maintain_connection(self) -> None:
        if self._is_started:
            self._client.loop_start()  # This has no effect unless paho's network thread has exited.
        with self._lock:
            if self._is_resend_pending:
                self._is_resend_pending = False
                for topic, packet in self._retained_packets.values():
                    self._send_packet(topic, packet)

    def _send_packet(self, topic: topics.Topic, packet: codec.Packet) -> bool:
        properties = None
        if packet.header:
            properties = Properties(PacketTypes.PUBLISH)
            properties.UserProperty = ("header", packet.header)
        message_info = self._client.publish(packet.path, packet.payload, topic.qos, topic.retain, properties)
        self.traffic_bytes += len(packet.payload) + PACKET_OVERHEAD_BYTES
        if topic.qos:
            if len(self._unacknowledged_messages) % 64 == 63:
                _ = self.unacknowledged_count  # Reading the property removes acknowledged messages from the list.
            self._unacknowledged_messages.append(message_info)
        # If the socket is closed, paho queues a QoS 1 message and sends it on the next connection.
        return message_info.rc != mqtt.MQTT_ERR_QUEUE_SIZE

    def _on_connect(self, client: mqtt.Client, _: Any, __: Any, reason: Any, ___: Any) -> None:
        if reason.is_failure:
            self._on_connection_error(f"connection refused ({reason})")
        else:
            self._subscribe_start_s = time.monotonic()
            client.subscribe([(path, 1) for path in self._subscriptions])

    def _on_subscribe(self, *_: Any) -> None:
        self.round_trip_s = time.monotonic() - self._subscribe_start_s
        if self._has_connection_error:
            log.info("connected to the broker")
        self._has_connection_error = False
        self._is_resend_pending = True
        self.connected.set()
        self.wake_receiver()

    def _on_connection_error(self, description: str) -> None:
        """Log only the first error since the last successful connection."""
        self.connected.clear()
        if self._is_started and not self._has_connection_error:
            log.warning("broker at %s:%d: %s; retrying", *self._address, description)
        self._has_connection_error = True

    def _on_message(self, _: Any, __: Any, message: mqtt.MQTTMessage) -> None:
        self.traffic_bytes += len(message.payload) + PACKET_OVERHEAD_BYTES
        header = dict(getattr(message.properties, "UserProperty", ())).get("header")
        self.incoming_queue.put_packet(codec.Packet(message.topic, bytes(message.payload), header))

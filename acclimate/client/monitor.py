"""Subscribe to the fleet's MQTT traffic and decode it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from paho.mqtt.client import topic_matches_sub

from acclimate.errors import AcclimateError
from acclimate.transport.codec import decode_packet
from acclimate.transport.mqtt_client import MqttClient
from acclimate.utils.validation import validate_name
from schemas.base import Model
from schemas.topics import PREFIX, TOPICS

CONNECT_TIMEOUT_S = 10


@dataclass(frozen=True)
class ObservedMessage:
    """A message with a payload of `size` bytes, received at the Unix time `at`.

    If it could not be decoded, `message` is None and `problem` gives the reason.
    """

    at: float
    topic: str
    size: int
    message: Model | None
    problem: str | None = None


def build_subscriptions(filters: Sequence[str]) -> list[str]:
    """Expand `filters`, each an MQTT filter with or without PREFIX or a topic's last level, to observable topics."""
    paths = []
    for topic_filter in filters or ["#"]:
        levels = topic_filter.removeprefix(f"{PREFIX}/").split("/")
        if len(levels) == 1 and levels != ["#"]:
            levels = ["+", "+", *levels]
        owner = validate_name(levels[1]) if len(levels) > 1 and levels[1] not in ("#", "+") else "+"
        full_filter = "/".join([PREFIX, *levels])
        matching_topics = [
            topic for topic in TOPICS if topic_matches_sub(full_filter, topic.build_path(owner.replace("+", "x")))
        ]
        if not (observable_paths := [topic.build_path(owner) for topic in matching_topics if topic.is_observable]):
            leaves = ", ".join(topic.leaf for topic in TOPICS if topic.is_observable)
            raise AcclimateError(
                f"{topic_filter!r} matches no topic that can be watched; use up/NAME/# or one of {leaves}"
            )
        paths += observable_paths
    # Remove overlapping subscriptions, because a broker may deliver a message once for each matching subscription.
    wildcard_paths = {path for path in paths if "+" in path}
    exact_paths = {
        path for path in paths if not any(topic_matches_sub(wildcard_path, path) for wildcard_path in wildcard_paths)
    }
    return sorted(wildcard_paths | exact_paths)


def iterate_messages(mqtt_client: MqttClient, idle_s: float | None) -> Iterator[ObservedMessage | None]:
    """Yield each received message. If `idle_s` is set, also yield None after that many seconds without a message."""
    while True:
        if packet := mqtt_client.receive_packet(idle_s or 1):
            try:
                yield ObservedMessage(time.time(), packet.path, len(packet.payload), decode_packet(packet).message)
            except AcclimateError as error:
                yield ObservedMessage(time.time(), packet.path, len(packet.payload), None, str(error))
        elif idle_s:
            yield None

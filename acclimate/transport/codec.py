"""Encode and decode MQTT messages, and enforce the size limits of the topic table."""

from dataclasses import dataclass

from pydantic import ValidationError

from acclimate.errors import AcclimateError
from schemas import topics
from schemas.base import Model, format_validation_error
from schemas.messages import Frame

MAX_HEADER_LENGTH = 4 * topics.KIB


@dataclass(frozen=True)
class Packet:
    path: str
    payload: bytes
    header: str | None = None


@dataclass(frozen=True)
class ReceivedMessage:
    """`owner` is the device or group in the topic path. It can be trusted, because the broker's ACL enforces it."""

    owner: str
    message: Model


def _validate_size(packet: Packet, topic: topics.Topic) -> None:
    if len(packet.payload) > topic.max_bytes:
        raise AcclimateError(
            f"a payload of {len(packet.payload):,} bytes is over the {topic.leaf} limit of {topic.max_bytes:,} bytes"
        )
    if len(packet.header or "") > MAX_HEADER_LENGTH:
        raise AcclimateError(f"the header property is over the limit of {MAX_HEADER_LENGTH:,} characters")


def encode_message(owner: str, message: Model) -> Packet:
    topic = topics.TOPIC_BY_MESSAGE_TYPE[type(message)]
    json_text = message.model_dump_json()
    if isinstance(message, Frame):
        return build_packet(owner, topic, message.jpeg, json_text)
    return build_packet(owner, topic, json_text.encode())


def build_packet(owner: str, topic: topics.Topic, payload: bytes, header: str | None = None) -> Packet:
    packet = Packet(topic.build_path(owner), payload, header)
    _validate_size(packet, topic)
    return packet


def decode_packet(packet: Packet) -> ReceivedMessage:
    if not (parsed_path := topics.parse_topic_path(packet.path)):
        raise AcclimateError("no such topic")
    topic, owner = parsed_path
    _validate_size(packet, topic)
    try:
        if topic.message_type is Frame:
            frame = Frame.model_validate_json(packet.header or "{}")
            return ReceivedMessage(owner, frame.model_copy(update={"jpeg": packet.payload}))
        return ReceivedMessage(owner, topic.message_type.model_validate_json(packet.payload))
    except ValidationError as error:
        raise AcclimateError(format_validation_error(error)) from None

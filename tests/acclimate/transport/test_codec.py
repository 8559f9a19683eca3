"""Tests of MQTT message encoding and decoding."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acclimate import AcclimateError
from acclimate.transport import codec
from schemas.messages import Frame, Presence
from schemas.topics import TOPICS
from tests.harness.support import make_taxonomy


@pytest.mark.parametrize(
    "message",
    [
        Presence(status="online", boot="b"),
        Frame(request="r", index=3, jpeg=b"\xff\xd8\x00"),
        make_taxonomy({("day",): (0, 1)}),
    ],
)
def test_message_survives_codec_round_trip(message):
    assert codec.decode_packet(codec.encode_message("cam", message)) == codec.ReceivedMessage("cam", message)


def test_frame_payload_is_raw_jpeg():
    assert codec.encode_message("cam", Frame(request="r", index=0, jpeg=b"\xff\xd8 image")).payload == b"\xff\xd8 image"


@pytest.mark.parametrize(
    ("leaf", "payload", "expected_error"),
    [
        ("presence", b" " * 2000, "2,000 bytes is over the presence limit"),
        ("presence", b'{"status": "asleep", "boot": "b"}', "status: Input should be"),
        ("state", b"[" * 5000, "Invalid JSON"),
        ("retrain-priority", b'{"camera": "c", "domain": [], "age_s": NaN}', "age_s"),
        ("frames", b"no header", "request: Field required"),
        ("gossip", b"{}", "no such topic"),
    ],
)
def test_decoder_rejects_invalid_packet_with_reason(leaf, payload, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        codec.decode_packet(codec.Packet(f"acclimate/v1/up/cam/{leaf}", payload))


@given(st.sampled_from(TOPICS), st.binary() | st.text().map(str.encode), st.none() | st.text())
def test_decoder_returns_topic_message_type_or_raises_acclimate_error(topic, payload, header):
    with suppress(AcclimateError):
        packet = codec.Packet(topic.build_path("cam"), payload, header)
        assert isinstance(codec.decode_packet(packet).message, topic.message_type)

"""Tests for the vision-language model labeler."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from acclimate import AcclimateError
from acclimate.datasets import read_dataset
from acclimate.media.images import decode_image
from cloud_hub.labeling import MIN_AGREEMENT_FRACTION
from cloud_hub.labeling.service import DOMAIN_SAMPLE_SIZE, sample_evenly
from cloud_hub.labeling.vlm import MAX_VALUES, VlmLabeler, find_agreed_value, normalize_response
from cloud_hub.settings import LabelerSettings
from schemas.domain import Dimension, DimensionValue

TIME = Dimension(name="time")
WEATHER = Dimension(name="weather")


@pytest.mark.parametrize(
    ("response", "expected_value"),
    [
        (" Night.", "night"),
        ("It's nighttime!", "night"),
        ("**Rain**", "rainy"),
        ("The weather is sunny.", "clear"),
        ("light drizzle", "light drizzle"),
        ("Unknown", None),
        ("not rainy", None),
        ("12:30", None),
        ("There are several cars parked along the street", None),
    ],
)
def test_normalize_response_extracts_canonical_value(response, expected_value):
    assert normalize_response(response, WEATHER, ()) == expected_value


def test_normalize_response_accepts_only_configured_values():
    dimension = Dimension(name="weather", values=["Rainy", "not rainy"])
    values = [normalize_response(response, dimension, ()) for response in ("rain.", "Not rainy", "snow")]
    assert values == ["Rainy", "not rainy", None]


@given(st.lists(st.text(max_size=30) | st.text("abc", min_size=3, max_size=5), min_size=30, max_size=60))
def test_normalize_response_limits_value_count(responses):
    existing_values = set()
    for response in responses:
        if value := normalize_response(response, WEATHER, existing_values):
            existing_values.add(TypeAdapter(DimensionValue).validate_python(value))
    assert len(existing_values) <= MAX_VALUES


@pytest.fixture
def mock_api_settings():
    """Labeler settings for a mock chat completions API that responds according to the image's brightness."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            image_part, text_part = body["messages"][0]["content"]
            brightness = decode_image(base64.b64decode(image_part["image_url"]["url"].partition(",")[2])).mean()
            if "weather" in text_part["text"]:
                content = "Rain" if brightness < 15 else "Snow"
            else:
                content = "Night." if brightness < 99 else "Day."
            is_authorized = (self.path, self.headers["authorization"]) == ("/v1/chat/completions", "Bearer k")
            self.send_response(200 if is_authorized else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": content}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"kind": "vlm", "model": "m", "url": f"http://127.0.0.1:{server.server_port}/v1"}
        server.shutdown()


@given(st.lists(st.sampled_from(["day", "night", None]), min_size=1, max_size=8))
def test_early_decision_equals_count_of_all_votes(votes):
    agreed_values = [value for value in ("day", "night") if votes.count(value) >= MIN_AGREEMENT_FRACTION * len(votes)]
    assert find_agreed_value(votes, len(votes)) == next(iter(agreed_values), None)


@pytest.mark.parametrize(("votes", "unread_count"), [(["day"] * 4, 1), ([None] * 4, 2), (["day", "night"] * 2, 0)])
def test_no_frame_is_queried_once_the_vote_is_decided(votes, unread_count):
    find_agreed_value(remaining_votes := iter(votes), len(votes))
    assert len(list(remaining_votes)) == unread_count


def test_remote_labeler_assigns_only_values_with_frame_agreement(mock_api_settings):
    # The mock API responds "Night." for all four frames, but "Rain" for two and "Snow" for the other two.
    frames = [np.full((32, 32, 3), brightness, np.uint8) for brightness in (5, 10, 20, 30)]
    labeler = VlmLabeler(LabelerSettings(**mock_api_settings, key="k"))
    assert labeler.classify_domain(frames, [TIME, WEATHER], ()) == ("night",)
    with pytest.raises(AcclimateError, match="answered 401"):
        VlmLabeler(LabelerSettings(**mock_api_settings, key="wrong")).classify_domain(frames, [TIME], ())


def test_smolvlm_classifies_real_day_and_night_without_configured_values(data_directory):
    dataset = read_dataset(data_directory / "bdd/test.json")
    labeler = VlmLabeler(LabelerSettings(kind="vlm", model="HuggingFaceTB/SmolVLM-256M-Instruct"))

    def classify_batches(time_of_day, batch_count):
        matching_items = [item for item in dataset.items if item.attributes["time"] == time_of_day]
        items = sample_evenly(matching_items, batch_count * DOMAIN_SAMPLE_SIZE)
        return {
            labeler.classify_domain([dataset.load_item(item)[0] for item in items[offset::batch_count]], [TIME], ())
            for offset in range(batch_count)
        }

    assert classify_batches("night", 1) == {("night",)}
    # The model classifies many overcast days as evening, and the labeler then abstains.
    daytime_domains = classify_batches("daytime", 4)
    assert ("day",) in daytime_domains and ("night",) not in daytime_domains

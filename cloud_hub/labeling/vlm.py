"""An open-vocabulary labeler that queries a vision-language model, so that dimensions need no configured values."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import httpx

from acclimate.errors import AcclimateError
from acclimate.media.images import Image, encode_jpeg, scale_image
from cloud_hub.labeling import MIN_AGREEMENT_FRACTION
from cloud_hub.settings import LabelerSettings
from schemas.domain import Dimension, Domain

MAX_VALUES = 12  # Per dimension.
MAX_VALUE_WORDS = 2
MAX_VALUE_LENGTH = 24
MAX_RESPONSE_TOKENS = 10
MAX_IMAGE_SIDE = 512
STOP_WORDS = frozenset({"a", "an", "the", "it", "its", "is", "in", "at", "on", "this", "looks", "like", "of", "s"})
ABSTENTION_WORDS = frozenset({"unknown", "unclear", "unsure", "none", "no", "not", "sorry", "cannot", "yes", "n"})
SYNONYMS_BY_VALUE = {
    "day": ("daytime", "daylight", "day time", "morning", "afternoon", "noon", "midday"),
    "twilight": ("dusk", "dawn", "sunset", "sunrise", "evening"),
    "night": ("nighttime", "night time", "midnight"),
    "rainy": ("rain", "raining"),
    "snowy": ("snow", "snowing"),
    "foggy": ("fog", "misty"),
    "clear": ("sunny",),
    "cloudy": ("overcast",),
    "highway": ("freeway", "motorway"),
}
VALUE_BY_SYNONYM = {synonym: value for value, synonyms in SYNONYMS_BY_VALUE.items() for synonym in synonyms}

QueryFunction = Callable[[Image, str], str]


def normalize_response(response: str, dimension: Dimension, existing_values: Collection[str]) -> str | None:
    """Convert `response` to a value. Return None if it is not a short answer, or would exceed MAX_VALUES."""
    words = "".join(character if character.isalpha() else " " for character in response[:200].casefold()).split()
    configured_values = {value.casefold(): value for value in dimension.values}
    if " ".join(words) in configured_values:
        return configured_values[" ".join(words)]
    if ABSTENTION_WORDS.intersection(words):
        return None
    value = " ".join(word for word in words if word not in STOP_WORDS)
    value = re.sub(rf"^{re.escape(dimension.name.casefold().replace('_', ' '))} ", "", value)
    value = VALUE_BY_SYNONYM.get(value, value)
    if configured_values:
        return configured_values.get(value)
    if value in existing_values:
        return value
    is_short = 0 < len(value) <= MAX_VALUE_LENGTH and len(value.split()) <= MAX_VALUE_WORDS
    return value if is_short and len(existing_values) < MAX_VALUES else None


def find_agreed_value(votes: Iterable[str | None], frame_count: int) -> str | None:
    """Return the value with MIN_AGREEMENT_FRACTION of the `frame_count` votes. Stop reading once that is decided."""
    required_count = MIN_AGREEMENT_FRACTION * frame_count
    counts = Counter[str]()
    for vote_count, value in enumerate(votes, 1):
        counts.update([value] if value else [])
        if value and counts[value] >= required_count:
            return value
        if max(counts.values(), default=0) + frame_count - vote_count < required_count:
            break
    return None


class VlmLabeler:
    def __init__(self, settings: LabelerSettings) -> None:
        self._query_model = _connect_remote_model(settings) if settings.url else _load_local_model(settings.model)

    def classify_domain(
        self, frames: Sequence[Image], dimensions: Sequence[Dimension], existing_domains: Collection[Domain]
    ) -> Domain:
        scaled_frames = [scale_image(frame, min(1, MAX_IMAGE_SIDE / max(frame.shape[:2]))) for frame in frames]
        domain: Domain = ()
        for depth, dimension in enumerate(dimensions):
            subject = "time of day" if dimension.name == "time" else dimension.name.replace("_", " ")
            response_format = f"one of: {', '.join(dimension.values)}" if dimension.values else "one word"
            question = f"What is the {subject} in this picture? Answer with {response_format}."
            existing_values = {existing[depth] for existing in existing_domains if len(existing) > depth}
            responses = (self._query_model(frame, question) for frame in scaled_frames)
            votes = (normalize_response(response, dimension, existing_values) for response in responses)
            if not (value := find_agreed_value(votes, len(frames))):
                break
            domain += (value,)
        return domain


def _connect_remote_model(settings: LabelerSettings) -> QueryFunction:
    headers = {"authorization": f"Bearer {settings.key.get_secret_value()}"} if settings.key else {}
    client = httpx.Client(base_url=str(settings.url), headers=headers, timeout=60)

    def query_model(frame: Image, question: str) -> str:
        image_url = f"data:image/jpeg;base64,{base64.b64encode(encode_jpeg(frame)).decode()}"
        content = [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        body = {"model": settings.model, "messages": messages, "max_tokens": MAX_RESPONSE_TOKENS}
        host = client.base_url.host
        try:
            response = client.post("chat/completions", json=body | {"temperature": 0})
            if not response.is_success:
                raise AcclimateError(f"chat completion failed: the labeler at {host} answered {response.status_code}")
            return str(response.json()["choices"][0]["message"]["content"] or "")
        except (httpx.TransportError, ValueError, LookupError, TypeError) as error:
            raise AcclimateError(f"chat completion failed for the labeler at {host}: {error!r}") from None

    return query_model


def _load_local_model(model_name: str) -> QueryFunction:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from acclimate.training.precision import select_device, use_mixed_precision
    from cloud_hub.labeling.pretrained import load_pretrained

    device = select_device()
    model = load_pretrained(AutoModelForImageTextToText, model_name, "labeler").to(device, torch.float32).eval()
    processor = load_pretrained(AutoProcessor, model_name, "labeler")
    # Lighting and weather are global properties, so one view is sufficient instead of 13 tiles.
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False

    def query_model(frame: Image, question: str) -> str:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[frame[..., ::-1].copy()], return_tensors="pt").to(device)
        with use_mixed_precision(device):
            tokens = model.generate(**inputs, max_new_tokens=MAX_RESPONSE_TOKENS, do_sample=False)
        return str(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))

    return query_model

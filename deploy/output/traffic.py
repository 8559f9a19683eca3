"""Format observed MQTT messages, and compute message rates per topic."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator

from acclimate.client.monitor import ObservedMessage
from deploy.output.formatting import MAX_LISTED_ITEMS
from schemas.domain import format_domain
from schemas.messages import DesiredState
from schemas.topics import PREFIX

RATE_WINDOW_S = 2.0
HIDDEN_FIELDS = frozenset({"signature", "whitening", "png", "boxes", "scores", "kind", "spec", "deltas", "known"})


def format_message(observed: ObservedMessage) -> str:
    match message := observed.message:
        case None:
            text = f"cannot decode: {observed.problem}"
        case DesiredState():
            text = _format_value(json.loads(message.manifest.manifest))
        case _:
            text = _format_value(message.model_dump(mode="json", exclude_defaults=True))
    timestamp = time.strftime("%H:%M:%S", time.localtime(observed.at))
    line = f"{timestamp}  {observed.topic.removeprefix(f'{PREFIX}/'):32} {observed.size:7,} B  {text}"
    return line if line.isprintable() else ascii(line)[1:-1]


def _format_value(value: object, key: str = "") -> str:
    """Format the JSON `value` of the field `key` on one line, truncating hashes, long lists and long strings."""
    if key == "domain" and isinstance(value, list):
        return format_domain(tuple(value))
    if key == "names" and isinstance(value, list):
        return "[" + ", ".join(f"{count} {name}" for name, count in Counter(value).most_common()) + "]"
    if isinstance(value, dict):
        fields = {
            name: item for name, item in value.items() if name not in HIDDEN_FIELDS and item not in (None, [], {})
        }
        text = " ".join(f"{_format_value(name)}={_format_value(item, name)}" for name, item in fields.items())
        return f"{{{text}}}" if key else text
    if isinstance(value, list):
        text = ", ".join(_format_value(item, "item") for item in value[:MAX_LISTED_ITEMS])
        return "[" + text + ", ..." * (len(value) > MAX_LISTED_ITEMS) + "]"
    return re.sub(r"([0-9a-f]{8})[0-9a-f]{56}", r"\1", str(value))[:200]


def compute_rates(messages: Iterator[ObservedMessage | None]) -> Iterator[dict[str, object]]:
    """Yield one row per topic filter every RATE_WINDOW_S, in descending order of bytes."""
    window_start_s = time.monotonic()
    message_counts = Counter[str]()
    byte_counts = Counter[str]()
    for message in messages:
        if message:
            *_, direction, _, leaf = message.topic.split("/")
            message_counts[f"{direction}/+/{leaf}"] += 1
            byte_counts[f"{direction}/+/{leaf}"] += message.size
        if (elapsed_s := time.monotonic() - window_start_s) >= RATE_WINDOW_S:
            for topic, byte_count in byte_counts.most_common():
                yield {
                    "topic": topic,
                    "per_s": message_counts[topic] / elapsed_s,
                    "bytes_per_s": byte_count / elapsed_s,
                    "mean_bytes": byte_count / message_counts[topic],
                }
            window_start_s = time.monotonic()
            message_counts = Counter()
            byte_counts = Counter()

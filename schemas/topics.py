"""The MQTT topic table. The client, the broker's ACL and the topic reference are all derived from it."""

from dataclasses import dataclass
from typing import Literal

from schemas import federation, messages
from schemas.base import Model
from schemas.taxonomy import Taxonomy

PREFIX = "acclimate/v1"
KIB = 1024
Direction = Literal["up", "down", "fleet"]


@dataclass(frozen=True)
class Topic:
    """The owner of an `up` or `down` topic is a device. The owner of a `fleet` topic is a group."""

    direction: Direction
    leaf: str
    message_type: type[Model]
    max_bytes: int
    qos: int = 1
    retain: bool = False

    def build_path(self, owner: str) -> str:
        return f"{PREFIX}/{self.direction}/{owner}/{self.leaf}"

    @property
    def is_observable(self) -> bool:
        """Whether observers may subscribe. Frames and learned parameters are private, and URLs grant store access."""
        private_types = messages.Frame, messages.BlobUrl, federation.RoundRequest, federation.RoundResponse
        return self.message_type not in private_types


TOPICS = (
    Topic("up", "presence", messages.Presence, KIB, retain=True),
    Topic("up", "state", messages.StateReport, 64 * KIB, retain=True),
    Topic("up", "telemetry", messages.Telemetry, 4 * KIB, qos=0),
    Topic("up", "results", messages.InferenceResult, 256 * KIB),
    Topic("up", "alarm", messages.Alarm, 16 * KIB),
    Topic("up", "frames", messages.Frame, 1024 * KIB),
    Topic("up", "retrain-priority", messages.CameraReport, 4 * KIB),
    Topic("up", "fetch", messages.BlobUrlRequest, KIB),
    Topic("up", "diagnosis", messages.Diagnosis, 64 * KIB),
    Topic("up", "update", federation.RoundResponse, 2048 * KIB),
    Topic("down", "request", messages.FrameRequest, KIB),
    Topic("down", "semantics", messages.DomainAssignment, 4 * KIB),
    Topic("down", "labels", messages.FrameLabels, 256 * KIB),
    Topic("down", "desired", messages.DesiredState, 2048 * KIB, retain=True),
    Topic("down", "address", messages.BlobUrl, 8 * KIB),
    Topic("down", "clock", messages.ClockSync, KIB, qos=0),
    Topic("down", "diagnose", messages.DiagnosisRequest, KIB),
    Topic("down", "round", federation.RoundRequest, 512 * KIB),
    Topic("fleet", "taxonomy", Taxonomy, 2048 * KIB, retain=True),
    Topic("fleet", "retrain-queue", messages.RetrainingQueues, 256 * KIB, retain=True),
)
TOPIC_BY_MESSAGE_TYPE = {topic.message_type: topic for topic in TOPICS}
MAX_PACKET_BYTES = max(topic.max_bytes for topic in TOPICS) + 4 * KIB
_TOPIC_BY_DIRECTION_AND_LEAF: dict[tuple[str, str], Topic] = {(topic.direction, topic.leaf): topic for topic in TOPICS}


def parse_topic_path(path: str) -> tuple[Topic, str] | None:
    """Return the topic and the owner in `path`, or None if it matches no entry of TOPICS."""
    parts = path.removeprefix(f"{PREFIX}/").split("/")
    if (
        path.startswith(f"{PREFIX}/")
        and len(parts) == 3
        and (topic := _TOPIC_BY_DIRECTION_AND_LEAF.get((parts[0], parts[2])))
    ):
        return topic, parts[1]
    return None

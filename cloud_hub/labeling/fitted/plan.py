"""The inputs of a teacher fit, and its sizes. This module does not import torch, so the hub process can use it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cloud_hub.settings import TeacherSettings
from cloud_hub.storage.object_store import ObjectStore
from schemas.domain import Domain
from schemas.manifest import ModelBundle, ModelSpec
from schemas.outputs import Annotation

CPU_BACKBONE = "facebook/dinov2-small"
GPU_BACKBONE = "facebook/dinov2-base"
TOKEN_SIDE = 16  # The pixels of a head's input for each token. The backbone resizes that to its own patch size.
PATCH_SIDE = 14  # A token covers about this many pixels of the expert's input, within the limits below.
MIN_TOKENS = 144
MAX_TOKENS = 1200
MAX_VIEWS_PER_FRAME = 3
MIN_STEPS = 120
MAX_STEPS = 20_000
STEPS_PER_FULL_VIEW = 2


class PlannedFrame(NamedTuple):
    """A frame's hash and labels. If `annotation` is None, the expert's own prediction serves as the labels."""

    sha256: str
    annotation: Annotation | None


@dataclass(frozen=True)
class FitPlan:
    """`spec` has the head's input size. `pretrained_classes` are the classes that the pretrained teacher can label."""

    object_store: ObjectStore
    settings: TeacherSettings
    group: str
    version: int
    domain: Domain
    spec: ModelSpec
    expert: ModelBundle
    pretrained_classes: Sequence[str]
    training_frames: Sequence[PlannedFrame]
    held_out_frames: Sequence[PlannedFrame]
    label_digest: str

    @property
    def view_count(self) -> int:
        return min(MAX_VIEWS_PER_FRAME * len(self.training_frames), compute_max_views(self.spec, self.settings))

    @property
    def step_count(self) -> int:
        full_view_count = self.view_count * _count_tokens(self.spec) / MAX_TOKENS
        return min(max(MIN_STEPS, round(STEPS_PER_FULL_VIEW * full_view_count)), MAX_STEPS)


def compute_head_spec(expert_spec: ModelSpec, frame_aspect_ratio: float, settings: TeacherSettings) -> ModelSpec:
    """Return the spec of a head that sees frames at about the expert's resolution, and without its padding."""
    width: float = expert_spec.width
    height: float = expert_spec.height
    if expert_spec.task == "detect":
        width, height = min(width, height * frame_aspect_ratio), min(height, width / frame_aspect_ratio)
    token_count = min(max(width * height / PATCH_SIDE**2, MIN_TOKENS), MAX_TOKENS)
    scale = min(math.sqrt(token_count / (width * height)), settings.side / PATCH_SIDE / max(width, height))
    width, height = (TOKEN_SIDE * max(2, round(side * scale)) for side in (width, height))
    return expert_spec.model_copy(update={"width": width, "height": height, "listed": False, "stride": None})


def compute_max_views(spec: ModelSpec, settings: TeacherSettings) -> int:
    """Return how many views of the size in `spec` cost as much as `settings.fit_frames` views of MAX_TOKENS."""
    return round(settings.fit_frames * MAX_TOKENS / max(MIN_TOKENS, _count_tokens(spec)))


def _count_tokens(spec: ModelSpec) -> int:
    return spec.width * spec.height // TOKEN_SIDE**2

"""Selects frames from the pool for training, evaluation and calibration, balanced over domains and devices."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from sqlalchemy import ColumnElement

from acclimate.inference.gate import has_enough_user_labels
from acclimate.inference.model_comparison import MIN_TEACHER_FRAMES
from acclimate.tasks import get_task
from cloud_hub.labeling.service import sample_evenly
from cloud_hub.retraining.jobs import FrameReferences, GateFrameReferences, Stratum
from cloud_hub.storage.frame_pool import IS_REFERENCE, FramePool, build_subtree_filter
from cloud_hub.storage.tables import FrameRow
from schemas.domain import ROOT, Domain
from schemas.manifest import ModelSpec
from schemas.outputs import USER_SOURCE, Annotation, Detections

MAX_HELD_OUT_FRAMES = 300
MAX_RESTYLED_GATE_FRAMES = 64
MAX_STYLE_FRAMES = 12
DEVICE_CAP_THRESHOLD = 48  # Once the other devices total this many frames, a device contributes at most their total.
MAX_REPLAY_FRAMES = 500
MIN_REPLAY_FRACTION = 0.15
REPLAY_WEIGHT = 40
RESTYLED_REPLAY_FRACTION = 0.6
# The annotation of a frame that is not labeled yet. No class is known, so its output is never scored.
NO_LABELS = Annotation(output=Detections(), known=(), source="no teacher")


def compute_replay_fraction(frame_count: float) -> float:
    """Return the fraction of training samples to draw from the user's frames of other domains.

    Replay prevents forgetting of classes that the `frame_count` new frames lack, and offsets the teacher's errors.
    """
    return max(MIN_REPLAY_FRACTION, REPLAY_WEIGHT / (REPLAY_WEIGHT + frame_count))


def build_replay_filter(group: str, domain: Domain) -> ColumnElement[bool]:
    """Return a condition that matches the reference frames outside `domain`."""
    return build_subtree_filter(group, ROOT) & ~build_subtree_filter(group, domain) & IS_REFERENCE


def select_gate_frames(
    pool: FramePool, group: str, domain: Domain, spec: ModelSpec, since_s: float | None = None
) -> GateFrameReferences:
    """Return the frames on which to compare experts in `domain`.

    For models that were trained on no frame received after `since_s`, all later device frames also qualify.
    """
    unseen_filter: ColumnElement[bool] = FrameRow.held_out.is_(True)
    if since_s is not None:
        unseen_filter = unseen_filter | (FrameRow.device.is_not(None) & (FrameRow.received_timestamp_s > since_s))
    rows = pool.list_frames(build_subtree_filter(group, domain), unseen_filter)

    def select_references(candidate_rows: Sequence[FrameRow]) -> FrameReferences:
        selected_rows = select_balanced_frames(domain, candidate_rows, MAX_HELD_OUT_FRAMES)
        return to_frame_references(sorted(selected_rows, key=lambda row: (row.device or "", row.id)), spec)

    user_frames = select_references([row for row in rows if row.source == USER_SOURCE])
    teacher_frames = select_references([row for row in rows if row.source not in (None, USER_SOURCE)])
    if has_enough_user_labels(user_frames) or not (style_hashes := _select_style_hashes(pool, group, domain)):
        return GateFrameReferences(user_frames, teacher_frames)
    missing_count = max(0, MIN_TEACHER_FRAMES - len(teacher_frames))
    unlabeled_frames = [(row.sha256, NO_LABELS) for row in rows if not row.source][:missing_count]
    reference_rows = pool.list_frames(build_replay_filter(group, domain), FrameRow.held_out.is_(True))
    restyled_frames = to_frame_references(select_diverse_frames(reference_rows, MAX_RESTYLED_GATE_FRAMES), spec)
    return GateFrameReferences(user_frames, [*teacher_frames, *unlabeled_frames], restyled_frames, style_hashes)


def build_strata(
    pool: FramePool, group: str, domain: Domain, spec: ModelSpec, rows: list[FrameRow], min_frames: int
) -> list[Stratum]:
    """Return the strata of `rows`. If devices sent frames of `domain`, add the replayed frames, also restyled to those.

    Child domains have equal weight, as do the devices within a child. Below `min_frames` the weight is proportional
    to the frame count instead, to avoid overfitting. Uploads weigh at most as much as all devices above that count.
    """
    strata = []
    for child_rows in _group_by_child(domain, rows):
        rows_by_device = _group_by_device(child_rows)
        device_weight = sum(
            min(len(device_rows), min_frames) for device_rows in rows_by_device if device_rows[0].device
        )
        max_upload_weight = device_weight if device_weight >= min_frames else len(child_rows)
        weights = [
            min(len(device_rows), min_frames if device_rows[0].device else max_upload_weight)
            for device_rows in rows_by_device
        ]
        scale = min(len(child_rows), min_frames) / sum(weights)
        strata += [
            Stratum(weight * scale, to_frame_references(device_rows, spec))
            for weight, device_rows in zip(weights, rows_by_device, strict=True)
        ]
    style_hashes = _select_style_hashes(pool, group, domain)
    if style_hashes and (replay_rows := pool.list_frames(build_replay_filter(group, domain), ~FrameRow.held_out)):
        fraction = compute_replay_fraction(len(rows))
        weight = sum(stratum.weight for stratum in strata) * fraction / (1 - fraction) if rows else 1
        frames = to_frame_references(select_diverse_frames(replay_rows, MAX_REPLAY_FRAMES), spec)
        strata.append(Stratum(weight * (1 - RESTYLED_REPLAY_FRACTION), frames))
        strata.append(Stratum(weight * RESTYLED_REPLAY_FRACTION, frames, style_hashes))
    return strata


def _select_style_hashes(pool: FramePool, group: str, domain: Domain) -> list[str]:
    rows = pool.list_frames(build_subtree_filter(group, domain), FrameRow.device.is_not(None))
    return [row.sha256 for row in sample_evenly(rows, MAX_STYLE_FRAMES)] if rows else []


def select_diverse_frames(rows: Sequence[FrameRow], count: int) -> list[FrameRow]:
    """Select up to `count` of `rows`, round-robin over top-level domains and classes, and over uploads and corrections.

    Rows are taken in hash order, so a few added rows change the selection only slightly.
    """
    rows_by_key = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.sha256):
        for name in sorted(set(row.annotation.output.names) if row.annotation else ()) or [""]:
            rows_by_key[(row.domain or ROOT)[:1], bool(row.device), name].append(row)
    return list(dict.fromkeys(_interleave_rows(rows_by_key[key] for key in sorted(rows_by_key))))[:count]


def _group_by_child(domain: Domain, rows: Sequence[FrameRow]) -> list[list[FrameRow]]:
    rows_by_child = defaultdict(list)
    for row in rows:
        rows_by_child[(row.domain or ROOT)[: len(domain) + 1]].append(row)
    return list(rows_by_child.values())


def _group_by_device(rows: Sequence[FrameRow]) -> list[list[FrameRow]]:
    rows_by_device = defaultdict(list)
    for row in rows:
        rows_by_device[row.device].append(row)
    return list(rows_by_device.values())


def _cap_frames_per_device(rows: Sequence[FrameRow]) -> Iterator[list[FrameRow]]:
    """Yield each device's rows, newest first, capped according to DEVICE_CAP_THRESHOLD. Uploads are not capped."""
    device_frame_count = sum(bool(row.device) for row in rows)
    for device_rows in _group_by_device(rows):
        other_count = device_frame_count - len(device_rows)
        limit = other_count if device_rows[0].device and other_count >= DEVICE_CAP_THRESHOLD else None
        yield device_rows[::-1][:limit]


def _interleave_rows(row_lists: Iterable[Iterable[FrameRow]]) -> list[FrameRow]:
    return [row for row in chain(*zip_longest(*row_lists)) if row]


def select_balanced_frames(domain: Domain, rows: Sequence[FrameRow], count: int) -> list[FrameRow]:
    """Select up to `count` of the newest `rows`, round-robin over the children of `domain` and over their devices."""
    children = _group_by_child(domain, rows)
    return _interleave_rows(_interleave_rows(_cap_frames_per_device(child_rows)) for child_rows in children)[:count]


def to_frame_references(rows: Sequence[FrameRow], spec: ModelSpec) -> FrameReferences:
    """Return the hash and annotation of each labeled row."""
    return [(row.sha256, restrict_annotation(row.annotation, spec)) for row in rows if row.annotation]


def restrict_annotation(annotation: Annotation, spec: ModelSpec) -> Annotation:
    """Return `annotation` with only the classes in `spec`. A user's annotation has no soft labels."""
    filter_output = get_task(spec.task).filter_output
    soft_labels = annotation.soft_labels if annotation.source != USER_SOURCE else None
    return Annotation(
        output=filter_output(annotation.output, 0, spec.classes),
        known=tuple(name for name in spec.classes if name in annotation.known),
        source=annotation.source,
        soft_labels=soft_labels and filter_output(soft_labels, 0, spec.classes),
    )

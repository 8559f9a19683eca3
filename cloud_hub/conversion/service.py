"""Schedules conversions: one variant of each expert in use, for each accelerator type in its group."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from acclimate.errors import AcclimateError, StoreUnavailableError
from acclimate.runtimes.rknn import CHIPS
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.devices.state_tracker import DeviceStateTracker
from cloud_hub.retraining.jobs import FrameReferences, fetch_frames
from cloud_hub.retraining.sampling import select_balanced_frames, to_frame_references
from cloud_hub.storage.expert_history import select_current_experts
from cloud_hub.storage.frame_pool import IS_LABELED, FramePool, build_subtree_filter
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import MODELS, ObjectStore
from cloud_hub.storage.tables import ExpertRow, VariantRow
from cloud_hub.workers.base import Worker
from schemas.base import to_single_line
from schemas.domain import format_domain, is_ancestor
from schemas.manifest import ModelBundle, ModelVariant

log = logging.getLogger(__name__)
MIN_CALIBRATION_FRAMES = 32
MAX_CALIBRATION_FRAMES = 128
ACCELERATORS = (*CHIPS, "tensorrt", "cpu")  # In priority order: devices with the first types wait for their variants.


def build_variant(
    object_store: ObjectStore,
    group: str,
    bundle: ModelBundle,
    accelerator: str,
    frames: FrameReferences,
    rknn_python: Path,
) -> ModelVariant:
    from cloud_hub.conversion.jobs import VariantBuilder

    if accelerator in CHIPS and not rknn_python.exists():
        raise AcclimateError("the RKNN converter is not installed; run `acclimate install rknn` on the hub")
    graph = object_store.get_object(MODELS, bundle.graph.sha256)
    labeled_jpegs = fetch_frames(object_store, group, frames)
    builder = VariantBuilder(graph, bundle.spec, labeled_jpegs, partial(object_store.put_object, MODELS))
    if accelerator in CHIPS:
        return builder.build_rknn_variant(accelerator, rknn_python)
    return builder.build_int8_variant() if accelerator == "cpu" else builder.build_tensorrt_variant()


@dataclass
class ConversionService:
    rknn_python: Path
    devices: DeviceRegistry
    state_tracker: DeviceStateTracker
    pool: FramePool
    registry: ModelRegistry
    object_store: ObjectStore
    worker: Worker
    _up_to_date_key: object = None  # The inputs of the last scan that found nothing to convert.

    def convert_next(self, is_idle: bool) -> bool:
        """Build one missing or outdated variant, and return whether there was one.

        The int8 variant for CPUs only improves speed, so it is built only if the hub `is_idle`.
        """
        states = (
            (device.group, self.state_tracker.get_state(name).state)
            for name, device in self.devices.joined_devices.items()
        )
        group_accelerators = {(group, state.accelerator) for group, state in states if state}
        revisions = self.pool.revision, self.registry.revision, self.devices.revision
        scan_key = group_accelerators, is_idle, revisions, self.rknn_python.exists()
        if self._up_to_date_key == scan_key:
            return False
        for accelerator in ACCELERATORS if is_idle else ACCELERATORS[:-1]:
            groups = {group for group, group_accelerator in group_accelerators if group_accelerator == accelerator}
            for expert_row in self._iter_experts_in_use(groups):
                if self._convert_if_outdated(expert_row, accelerator):
                    return True
        self._up_to_date_key = scan_key
        return False

    def _iter_experts_in_use(self, groups: set[str]) -> Iterator[ExpertRow]:
        pinned_hashes = {pin.hash for device in self.devices.joined_devices.values() for pin in device.pins.values()}
        for group in sorted(groups):
            history = self.registry.get_history(group)
            current_ids = {row.id for row in select_current_experts(history).values()}
            if any(row.rollout.targets.is_restricted for row in history):
                devices = (device for device in self.devices.joined_devices.values() if device.group == group)
                current_ids |= {
                    row.id for device in devices for row in select_current_experts(history, device).values()
                }
            for row in reversed(history):
                if row.rollout.is_active or row.id in current_ids or row.expert.hash in pinned_hashes:
                    yield row

    def _convert_if_outdated(self, expert_row: ExpertRow, accelerator: str) -> bool:
        """Build the variant if it is missing, or recalibrate it once a new top-level branch (say, night) has frames."""
        group = expert_row.rollout.group
        expert = expert_row.expert
        branch_counts: dict[tuple[str, ...], int] = {}
        domain_counts = self.pool.count_frames_by_domain(group).items() if accelerator != "tensorrt" else ()
        for domain, (_, labeled_count) in domain_counts:
            if is_ancestor(expert.domain, domain):
                branch_counts[domain[:1]] = branch_counts.get(domain[:1], 0) + labeled_count
        calibration_branches = sorted(
            format_domain(branch) for branch, count in branch_counts.items() if count >= MIN_CALIBRATION_FRAMES
        )
        inputs_key = repr((calibration_branches, accelerator in CHIPS and self.rknn_python.exists()))
        stored_row = self.registry.variants.get(expert.hash, {}).get(accelerator)
        is_up_to_date = stored_row and (
            stored_row.inputs_key == inputs_key or (stored_row.variant.whole and not calibration_branches)
        )
        if is_up_to_date or (accelerator == "cpu" and not calibration_branches):
            return False
        domain_filter = build_subtree_filter(group, expert.domain)
        frame_rows = self.pool.list_frames(domain_filter, IS_LABELED) if calibration_branches else []
        selected_rows = select_balanced_frames(expert.domain, frame_rows, MAX_CALIBRATION_FRAMES)
        frames = to_frame_references(sorted(selected_rows, key=lambda row: row.id), expert.bundle.spec)
        try:
            variant = self.worker.run(
                build_variant, self.object_store, group, expert.bundle, accelerator, frames, self.rknn_python
            )
        except StoreUnavailableError:
            raise
        except AcclimateError as error:
            variant = ModelVariant(accelerator=accelerator, detail=to_single_line(error))
        domain_name = format_domain(expert.domain)
        log.info("the %s variant of the %s expert %s: %s", accelerator, domain_name, expert.hash[:8], variant.detail)
        self.registry.save_variant(
            VariantRow(expert_hash=expert.hash, accelerator=accelerator, inputs_key=inputs_key, variant=variant)
        )
        return True

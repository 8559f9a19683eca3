"""The fleet's status, built from the hub's current state."""

import time
from typing import Any, cast

from cloud_hub.hub import Hub
from cloud_hub.storage.tables import DeviceRow
from schemas.api import DeviceStatus, DomainStatus, FleetStatus, GroupStatus, RetrainingAttempt, RetrainingOutcome

MAX_LISTED_ATTEMPTS = MAX_LISTED_ROLLOUTS = 50


def build_status(hub: Hub) -> FleetStatus:
    rows = hub.device_registry.rows.values()
    return FleetStatus(
        time=time.time(),
        observers=tuple(row.name for row in rows if row.is_observer and not row.revoked),
        devices=tuple(_build_device_status(hub, row) for row in rows if not row.is_observer),
        jobs=tuple(hub.federation_service.list_jobs()),
        groups=tuple(_build_group_status(hub, group) for group in sorted(hub.model_registry.groups)),
    )


def _build_device_status(hub: Hub, row: DeviceRow) -> DeviceStatus:
    provisioned_fields: dict[str, Any] = {
        "name": row.name,
        "group": row.group,
        "tags": row.tags,
        "hardware": row.hardware,
        "settings": hub.device_registry.settings_overrides.resolve_settings(row),
        "pinned": bool(row.pins),
    }
    if row.name not in hub.device_registry.joined_devices:
        return DeviceStatus(**provisioned_fields, presence="revoked" if row.revoked else "invited")
    device_state = hub.state_tracker.get_state(row.name)
    manifest = hub.manifest_issuer.get_manifest(row.name)
    return DeviceStatus(
        **provisioned_fields,
        presence=device_state.presence.status if device_state.presence else "unheard",
        cloned=device_state.is_cloned,
        muted=row.name in hub.device_registry.muted_until_s,
        in_step=bool(manifest and device_state.state and device_state.state.serial == manifest.serial),
        state=device_state.state,
        telemetry=device_state.telemetry,
        reports=tuple(hub.ingest_service.frame_requests.list_device_reports(row.name, time.monotonic())),
    )


def _build_group_status(hub: Hub, group: str) -> GroupStatus:
    registry = hub.model_registry
    queues = hub.planner.get_queues(group)
    recent_rollouts = hub.rollout_service.list_rollouts(group)[-MAX_LISTED_ROLLOUTS:]
    rollouts = tuple(
        rollout if rollout.is_active else rollout.model_copy(update={"waves": ()}) for rollout in recent_rollouts
    )
    spec = registry.groups[group].spec
    teacher_classes = hub.labeling_service.get_teacher_classes(group)
    has_fitted_teacher = group in hub.teacher_fitting_service.list_groups()
    scheduler = hub.planner.schedulers.get(group)
    frame_counts = sorted(hub.frame_pool.count_frames_by_domain(group).items())
    return GroupStatus(
        name=group,
        mode=registry.groups[group].mode,
        spec=spec,
        rollouts=rollouts,
        dimensions=registry.groups[group].dimensions,
        domains=tuple(DomainStatus(domain=domain, frames=labeled_count) for domain, (_, labeled_count) in frame_counts),
        experts=tuple(row.expert for _, row in sorted(registry.get_current_experts(group).items())),
        forms={
            rollout.expert.hash: tuple(row.variant for row in variant_rows.values())
            for rollout in rollouts
            if (variant_rows := registry.variants.get(rollout.expert.hash))
        },
        standings=registry.groups[group].domain_scores,
        untaught=(
            tuple(class_name for class_name in spec.classes if class_name not in teacher_classes)
            if spec and teacher_classes is not None
            else None
        ),
        teacher=registry.groups[group].teacher if has_fitted_teacher else None,
        teacher_progress=hub.teacher_fitting_service.get_progress(group),
        drifting=tuple(scheduler.list_drifting_domains()) if scheduler else (),
        queues=queues,
        attempts=tuple(
            RetrainingAttempt(
                domain=row.domain,
                frames=row.frame_count,
                outcome=cast(RetrainingOutcome, row.outcome),
                detail=row.detail,
                ended=row.end_timestamp_s,
            )
            for row in registry.list_attempts(group)[-MAX_LISTED_ATTEMPTS:]
        ),
    )

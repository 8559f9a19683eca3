"""Routes for initial training and the frame pool."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from cloud_hub.api.dependencies import Actor, HubDependency
from cloud_hub.labeling.corrections import apply_corrections, validate_domain
from cloud_hub.storage.frame_pool import IS_LABELED, build_subtree_filter
from cloud_hub.storage.object_store import get_frames_directory
from schemas.api import Correction, PooledFrame, TrainingProgress, TrainingRequest, UploadBatch
from schemas.base import Name, Sha256
from schemas.domain import parse_domain

router = APIRouter(prefix="/v1/groups/{group}", tags=["data"])


@router.post("/uploads")
def begin_upload(hub: HubDependency, group: Name, request: TrainingRequest) -> dict[str, str]:
    """Create an upload of training data for `acclimate train`, and return its ID under the key `upload`."""
    return {"upload": hub.initial_trainer.begin_upload(group, request)}


@router.post("/uploads/{upload}/frames", status_code=204)
def add_frames(hub: HubDependency, group: Name, upload: Name, batch: UploadBatch) -> None:
    """Add labeled or unlabeled frames to an upload."""
    hub.initial_trainer.add_batch(group, upload, batch)


@router.post("/uploads/{upload}/training", status_code=202)
def start_training(hub: HubDependency, actor: Actor, group: Name, upload: Name) -> None:
    """Start training the group's first experts on an upload."""
    hub.initial_trainer.submit_upload(group, upload)
    hub.audit_log.record_change(actor, f"started training the group {group}")


@router.get("/uploads/{upload}/training")
def get_training_progress(hub: HubDependency, group: Name, upload: Name) -> TrainingProgress:
    """Return the progress of training on an upload, with the experts or the error once it has finished."""
    return hub.initial_trainer.get_progress(group, upload)


@router.get("/frames")
def list_frames(
    hub: HubDependency, group: Name, domain: str = "", latest: Annotated[int | None, Query(ge=1)] = None
) -> list[PooledFrame]:
    """List the labeled frames of `domain` and its descendants. `latest` limits the list to that many newest frames."""
    subtree_filter = build_subtree_filter(
        hub.model_registry.get_group(group).name, validate_domain(hub.settings.dimensions, parse_domain(domain))
    )
    rows = hub.frame_pool.list_frames(subtree_filter, IS_LABELED, limit=latest, newest_first=bool(latest))
    return [PooledFrame.model_validate(row, from_attributes=True) for row in rows]


@router.get("/frames/{sha256}", response_class=Response)
def get_frame(hub: HubDependency, group: Name, sha256: Sha256) -> Response:
    """Return one frame as a JPEG image."""
    return Response(hub.object_store.get_object(get_frames_directory(group), sha256), media_type="image/jpeg")


@router.post("/corrections")
def correct_frames(hub: HubDependency, actor: Actor, group: Name, corrections: list[Correction]) -> dict[str, int]:
    """Replace the labels or domains of frames, and return the change counts under the keys `labels` and `domains`."""
    change_counts = apply_corrections(hub.frame_pool, hub.model_registry, hub.settings.dimensions, group, corrections)
    if corrections:
        hub.audit_log.record_change(
            actor,
            f"corrected {change_counts['labels']} frames' labels and {change_counts['domains']} domains in {group}",
        )
    return change_counts

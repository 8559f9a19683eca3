"""Routes for model pushes and downloads, rollouts, pins and rollout modes."""

from typing import Annotated

from fastapi import APIRouter, Path, Response

from cloud_hub.api.dependencies import Actor, HubDependency
from cloud_hub.labeling.corrections import validate_domain
from cloud_hub.storage.object_store import MODELS
from schemas.base import Name
from schemas.manifest import ModelSpec
from schemas.rollouts import (
    IN_USE_STAGES,
    PinRequest,
    PushRequest,
    RollbackRequest,
    Rollout,
    RolloutAction,
    SetModeRequest,
)

router = APIRouter(prefix="/v1", tags=["models"])
RolloutId = Annotated[int, Path(alias="number")]


@router.post("/groups/{group}/rollouts")
def push_model(hub: HubDependency, actor: Actor, group: Name, request: PushRequest) -> Rollout:
    """Start a rollout of an ONNX file as a domain's expert."""
    request = request.model_copy(update={"domain": validate_domain(hub.settings.dimensions, request.domain)})
    expert = hub.rollout_service.import_expert(group, request)
    hub.initial_trainer.initialize_group(group)
    return hub.rollout_service.push_expert(group, expert, request, actor)


@router.get("/rollouts/{number}")
def get_rollout(hub: HubDependency, rollout_id: RolloutId) -> Rollout:
    """Return the current state of the rollout with the ID `number`."""
    return hub.rollout_service.get_rollout(rollout_id)


@router.post("/rollouts/{number}/{action}")
def apply_action(hub: HubDependency, actor: Actor, rollout_id: RolloutId, action: RolloutAction) -> Rollout:
    """Pause, resume, approve or roll back a rollout."""
    return hub.rollout_service.apply_action(rollout_id, action, actor)


@router.post("/groups/{group}/rollback")
def roll_back_model(hub: HubDependency, actor: Actor, group: Name, request: RollbackRequest) -> Rollout:
    """Roll back an expert permanently."""
    rollout_id = hub.model_registry.find_expert(group, request.model, IN_USE_STAGES).id
    return hub.rollout_service.apply_action(rollout_id, "rollback", actor)


@router.post("/groups/{group}/pins")
def pin_model(hub: HubDependency, actor: Actor, group: Name, request: PinRequest) -> list[str]:
    """Pin devices to a model or unpin them, and return their names."""
    return hub.rollout_service.pin_devices(group, request, actor)


@router.put("/groups/{group}/mode", status_code=204)
def set_mode(hub: HubDependency, actor: Actor, group: Name, request: SetModeRequest) -> None:
    """Set the group's mode, which controls whether the hub retrains and rolls out experts without an operator."""
    hub.model_registry.set_mode(group, request.mode)
    hub.audit_log.record_change(actor, f"set the mode of the group {group} to {request.mode}")


@router.get("/groups/{group}/spec")
def get_spec(hub: HubDependency, group: Name) -> ModelSpec:
    """Return the group's task, classes and input size."""
    return hub.model_registry.get_spec(group)


@router.get("/groups/{group}/model", response_class=Response)
def pull_model(hub: HubDependency, group: Name, model: str) -> Response:
    """Return an expert's ONNX file. `model` is the expert's domain or a prefix of its hash."""
    expert_hash = hub.model_registry.find_expert(group, model, ["done"]).expert.hash
    return Response(hub.object_store.get_object(MODELS, expert_hash), media_type="application/octet-stream")

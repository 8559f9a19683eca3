"""Routes for joining, provisioning, revocation, erasure, device settings and observers."""

import json

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from acclimate.config.remote_settings import validate_changes
from cloud_hub.api.dependencies import Actor, HubDependency
from schemas.provisioning import (
    ConfigureRequest,
    Credentials,
    JoinRequest,
    NameList,
    ObserverCredentials,
    ObserverRequest,
    ProvisionRequest,
    ProvisionResponse,
)

join_router = APIRouter(prefix="/v1", tags=["joining"])
router = APIRouter(prefix="/v1", tags=["devices"])


@join_router.get("/ca", response_class=PlainTextResponse)
def get_ca_certificates(hub: HubDependency) -> str:
    """Return the current and all previous CA certificates, because a join token may predate a key rotation."""
    return hub.authority.history_pem


@join_router.post("/join")
def join_device(hub: HubDependency, request: JoinRequest) -> Credentials:
    """Exchange a join token for credentials, or renew a device's certificate."""
    return hub.device_registry.join_device(request)


@router.post("/devices")
def provision_devices(hub: HubDependency, actor: Actor, request: ProvisionRequest) -> ProvisionResponse:
    """Invite devices, or change their tags, hardware and sources."""
    response, changed_names = hub.device_registry.provision_devices(request)
    if changed_names:
        hub.audit_log.record_change(actor, f"provisioned {len(changed_names)}: {', '.join(changed_names)}")
    return response


@router.post("/revocations")
def revoke_access(hub: HubDependency, actor: Actor, request: NameList) -> list[str]:
    """Revoke devices or observers, and return the manual steps that remain on the broker."""
    manual_steps = hub.device_registry.revoke_devices(request.names)
    hub.audit_log.record_change(actor, f"revoked {', '.join(request.names)}")
    for name in request.names:
        hub.state_tracker.remove_device(name)
        hub.ingest_service.remove_device(name, with_frames=True)
    for name in () if manual_steps else request.names:
        if hub.device_registry.rows[name].certificate:
            hub.broker_admin.disconnect_client(name)
    return manual_steps


@router.post("/erasures")
def erase_frames(hub: HubDependency, actor: Actor, request: NameList) -> int:
    """Delete every frame that the named devices have sent, and return the frame count."""
    frame_count = hub.retention_service.erase_device_frames(request.names)
    hub.audit_log.record_change(actor, f"erased the {frame_count:,} frames of {', '.join(request.names)}")
    return frame_count


@router.post("/settings")
def configure_devices(hub: HubDependency, actor: Actor, request: ConfigureRequest) -> list[str]:
    """Change device settings, and return the names of the affected devices."""
    settings = validate_changes(request.settings)
    targets = request.targets
    devices = hub.device_registry.select_devices(targets, None if targets.is_restricted else request.group)
    if not devices:
        hub.model_registry.get_group(request.group)  # This raises if the group does not exist.
    hub.device_registry.settings_overrides.apply_request(request)
    scope = targets if targets.is_restricted else f"the group {request.group}"
    hub.audit_log.record_change(actor, f"set {json.dumps(settings)} for {scope}")
    return [device.name for device in devices]


@router.post("/observers")
def create_observer(hub: HubDependency, actor: Actor, request: ObserverRequest) -> ObserverCredentials:
    """Issue a certificate with read-only access to the broker."""
    credentials = hub.device_registry.create_observer(request)
    if request.name:
        hub.audit_log.record_change(actor, f"created the observer {request.name}")
    return credentials

"""Routes for status, history, diagnostics and metrics."""

import asyncio
import secrets
from typing import Annotated

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST

from acclimate.errors import AcclimateError
from cloud_hub.api.dependencies import HubDependency
from cloud_hub.api.metrics import render_metrics
from cloud_hub.api.status import build_status
from cloud_hub.maintenance import diagnostics
from cloud_hub.settings import LOOPBACK
from schemas.api import AuditEntry, FleetStatus, TimelineEvent
from schemas.base import Name
from schemas.messages import CheckResult, Diagnosis, DiagnosisRequest

router = APIRouter(tags=["monitoring"])
DIAGNOSIS_TIMEOUT_S = 30
POLL_INTERVAL_S = 0.05


@router.get("/v1/status", response_model=FleetStatus)
def get_status(hub: HubDependency) -> Response:
    """Return the status of all devices, groups, rollouts and jobs."""
    return Response(build_status(hub).model_dump_json(), media_type="application/json")


@router.get("/v1/audit")
def list_audit_entries(hub: HubDependency, limit: Annotated[int, Query(ge=1, le=100_000)] = 100) -> list[AuditEntry]:
    """Return the last `limit` entries of the audit log, oldest first."""
    return hub.audit_log.list_changes(limit)


@router.get("/v1/devices/{name}/timeline")
def get_timeline(hub: HubDependency, name: Name) -> list[TimelineEvent]:
    """Return a device's recent events, such as domain shifts and accuracy measurements."""
    if name not in hub.device_registry.rows:
        raise AcclimateError(f"no device is named {name}")
    return hub.audit_log.list_events(name)


@router.post("/v1/devices/{name}/diagnosis")
async def diagnose_device(hub: HubDependency, name: Name) -> Diagnosis:
    """Run the diagnostic checks on an online device, and return the results."""
    if name not in hub.device_registry.joined_devices:
        raise AcclimateError(f"no device has joined as {name}")
    request = DiagnosisRequest(id=secrets.token_hex(8))
    if not hub.state_tracker.get_state(name).is_online:
        raise AcclimateError(f"{name} is not online; run `acclimate doctor` on the device")
    hub.mqtt_client.publish_message(name, request)
    for _ in range(round(DIAGNOSIS_TIMEOUT_S / POLL_INTERVAL_S)):
        if (diagnosis := hub.state_tracker.get_state(name).diagnosis) and diagnosis.id == request.id:
            return diagnosis
        await asyncio.sleep(POLL_INTERVAL_S)
    raise AcclimateError(f"{name} did not respond to the diagnosis request within {DIAGNOSIS_TIMEOUT_S} s")


@router.post("/v1/checks")
def run_checks(hub: HubDependency) -> list[CheckResult]:
    """Check the broker, the object store and the isolation between devices."""
    return diagnostics.run_checks(hub.broker_admin, hub.mqtt_client, hub.object_store)


@router.get("/v1/dashboard")
def get_dashboard_url(hub: HubDependency) -> str:
    """Return the dashboard's URL. The token is in the URL fragment, which browsers do not send to servers."""
    return f"http://{LOOPBACK}:{hub.settings.dashboard_port}/#token={hub.authority.api_token}"


@router.get("/metrics", response_class=Response)
def get_metrics(hub: HubDependency) -> Response:
    """Return the metrics in the Prometheus text format."""
    metrics = render_metrics(build_status(hub), hub.mqtt_client.connected.is_set())
    return Response(metrics, media_type=CONTENT_TYPE_LATEST)

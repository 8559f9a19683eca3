"""Routes for federated jobs."""

from typing import Annotated

from fastapi import APIRouter, Path

from cloud_hub.api.dependencies import Actor, HubDependency
from cloud_hub.labeling.corrections import validate_domain
from schemas.federation import FederatedJob, JobRequest, Learned

router = APIRouter(prefix="/v1/jobs", tags=["federation"])
JobId = Annotated[int, Path(alias="number")]


@router.post("")
def start_job(hub: HubDependency, actor: Actor, request: JobRequest) -> FederatedJob:
    """Start a federated job."""
    config = request.order
    plan = config.plan.model_copy(update={"domain": validate_domain(hub.settings.dimensions, config.plan.domain)})
    return hub.federation_service.start_job(config.model_copy(update={"plan": plan}), request.test, actor)


@router.get("/{number}")
def get_job(hub: HubDependency, job_id: JobId) -> FederatedJob:
    """Return the current state of the job with the ID `number`."""
    return hub.federation_service.get_job(job_id)


@router.post("/{number}/stop")
def stop_job(hub: HubDependency, actor: Actor, job_id: JobId) -> FederatedJob:
    """Stop a job and retain its current model."""
    return hub.federation_service.stop_job(job_id, actor)


@router.get("/{number}/model")
def get_job_model(hub: HubDependency, job_id: JobId) -> Learned:
    """Return the current model of a running or finished job."""
    return hub.federation_service.get_model(job_id)

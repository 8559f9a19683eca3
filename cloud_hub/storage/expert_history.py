"""Determines which experts in a group's history are current. This module does no I/O."""

from collections.abc import Iterable

from cloud_hub.storage.tables import DeviceRow, ExpertRow
from schemas.domain import Domain
from schemas.rollouts import Rollout


def list_deployed_experts(history: Iterable[ExpertRow], device: DeviceRow | None) -> dict[Domain, list[ExpertRow]]:
    """Return, by domain and oldest first, the experts that were deployed to `device`, or to all devices if it is None.

    An expert that the hub trained does not replace a push to selected devices. Only another push does.
    """
    rows_by_domain: dict[Domain, list[ExpertRow]] = {}
    for row in history:
        if _is_deployed(row.rollout, device):
            domain_rows = rows_by_domain.setdefault(row.expert.domain, [])
            if row.rollout.pushed or not (domain_rows and domain_rows[-1].rollout.targets.is_restricted):
                domain_rows.append(row)
    return rows_by_domain


def select_current_experts(history: Iterable[ExpertRow], device: DeviceRow | None = None) -> dict[Domain, ExpertRow]:
    """Return each domain's newest expert that was deployed to `device`, or to all devices if it is None."""
    return {domain: rows[-1] for domain, rows in list_deployed_experts(history, device).items()}


def _is_deployed(rollout: Rollout, device: DeviceRow | None) -> bool:
    if not device:
        return rollout.stage == "done" and not rollout.targets.is_restricted
    if rollout.stage == "done":
        return rollout.targets.matches_device(device.name, device.tags)
    return rollout.is_active and any(device.name in wave for wave in rollout.waves)

"""Resolves a pin request to specific experts."""

from collections.abc import Sequence

from acclimate.errors import AcclimateError
from cloud_hub.devices.state_tracker import DeviceStateTracker
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.tables import DeviceRow
from schemas.manifest import ALL_CAMERAS, Expert
from schemas.rollouts import IN_USE_STAGES, PinRequest


def resolve_pins(
    request: PinRequest,
    group: str,
    devices: Sequence[DeviceRow],
    registry: ModelRegistry,
    state_tracker: DeviceStateTracker,
) -> dict[str, dict[str, Expert]]:
    """Return the experts to pin, by device and then by camera."""
    if request.off or request.model:
        common_pins = {} if request.off else {ALL_CAMERAS: registry.find_expert(group, request.model, ["done"]).expert}
        return {device.name: common_pins for device in devices}
    history = registry.get_history(group)
    experts_by_hash = {row.expert.hash: row.expert for row in history if row.rollout.stage in IN_USE_STAGES}
    pins = {}
    for device in devices:
        cameras = state.cameras if (state := state_tracker.get_state(device.name).state) else {}
        serving_experts = {
            name: experts_by_hash[camera.expert] for name, camera in cameras.items() if camera.expert in experts_by_hash
        }
        if not serving_experts:
            raise AcclimateError(f"cannot pin {device.name}: its current expert is unknown; specify the model to pin")
        pins[device.name] = serving_experts | {ALL_CAMERAS: next(iter(serving_experts.values()))}
    return pins

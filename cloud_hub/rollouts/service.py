"""Drives the state machine of each active rollout with device reports and hub measurements, and persists its state."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from acclimate.errors import AcclimateError, StoreUnavailableError
from acclimate.inference.gate import Gate
from acclimate.inference.model_comparison import ComparisonResult
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.devices.state_tracker import DeviceStateTracker
from cloud_hub.retraining import gate_jobs
from cloud_hub.retraining.approval import find_approval_reason
from cloud_hub.retraining.sampling import select_gate_frames
from cloud_hub.rollouts import jobs
from cloud_hub.rollouts.pins import resolve_pins
from cloud_hub.rollouts.state_machine import RolloutStateMachine, TargetDevice
from cloud_hub.settings import RolloutSettings
from cloud_hub.storage.audit_log import AuditLog
from cloud_hub.storage.expert_history import select_current_experts
from cloud_hub.storage.frame_pool import FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import ObjectStore
from cloud_hub.storage.tables import DeviceRow, ExpertRow
from cloud_hub.workers.base import Worker
from schemas.domain import Domain, format_domain, is_ancestor, sort_by_distance
from schemas.manifest import Expert
from schemas.rollouts import HUB_ACTOR, IN_USE_STAGES, PinRequest, PushRequest, Rollout, RolloutAction

START_DELAY_S = 1  # Rollouts wait for the broker to deliver the retained presence messages.


@dataclass
class RolloutService:
    """Starts, advances and scores rollouts, and pins devices. Any thread may call its methods.

    `_lock` makes each transition atomic with its database write. It is never held during a worker job. An active
    rollout in memory differs from its database row only in `ready`, `total` and `detail`.
    """

    settings: RolloutSettings
    devices: DeviceRegistry
    state_tracker: DeviceStateTracker
    pool: FramePool
    registry: ModelRegistry
    object_store: ObjectStore
    worker: Worker
    audit_log: AuditLog
    _lock: threading.RLock = field(default_factory=threading.RLock)
    _start_s: float = math.inf
    # These are keyed by rollout ID.
    _state_machines: dict[int, RolloutStateMachine] = field(default_factory=dict)
    _checked_pool_revisions: dict[int, int] = field(default_factory=dict)

    def warm_up(self) -> None:
        self.worker.run(jobs.warm_up)

    def get_rollout(self, rollout_id: int) -> Rollout:
        with self._lock:
            if not (row := self.registry.expert_rows.get(rollout_id)):
                raise AcclimateError(f"there is no rollout {rollout_id}")
            return self._get_live_rollout(row)

    def list_rollouts(self, group: str) -> list[Rollout]:
        """Return the rollouts of all retained experts of `group`, oldest first."""
        with self._lock:
            return [self._get_live_rollout(row) for row in self.registry.get_history(group)]

    def list_active_rollouts(self) -> list[Rollout]:
        return [row.rollout for row in self.registry.expert_rows.values() if row.rollout.is_active]

    def list_busy_domains(self) -> set[tuple[str, Domain]]:
        """Return the (group, domain) pairs that must not be retrained, because their baseline is being replaced."""
        blocking_rollouts = (
            rollout
            for rollout in self.list_active_rollouts()
            if rollout.stage != "waiting" or rollout.waves or rollout.pushed
        )
        return {
            (rollout.group, rollout.expert.domain) for rollout in blocking_rollouts if not rollout.targets.is_restricted
        }

    def list_undecided_domains(self) -> set[tuple[str, Domain]]:
        """Return the (group, domain) pairs in which a rollout needs more frames for its accuracy check."""
        with self._lock:
            rollouts = (machine.rollout for machine in self._state_machines.values() if machine.needs_frames)
            return {(rollout.group, rollout.expert.domain) for rollout in rollouts}

    def advance_rollouts(self, now_s: float) -> None:
        """Step each active rollout. Calls within START_DELAY_S of the first call do nothing."""
        with self._lock:
            self._start_s = min(self._start_s, now_s + START_DELAY_S)
            if now_s < self._start_s:
                return
            for rollout in (active_rollouts := self.list_active_rollouts()):
                machine = self._get_state_machine(rollout.id, now_s)
                if successor := _find_successor(rollout, active_rollouts):
                    changes = {"stage": "replaced", "detail": f"by rollout {successor.id}"}
                    machine.rollout = rollout.model_copy(update=changes)
                else:
                    device_rows = self._list_target_devices(rollout)
                    machine.step([self._build_target_device(machine, device) for device in device_rows], now_s)
                self._save_rollout(machine, HUB_ACTOR)

    def score_next_rollout(self) -> bool:
        """Compare one undecided rollout that has enough new frames with its baseline. Return whether there was one."""
        for rollout in self.list_active_rollouts():
            try:
                if (machine := self._claim_for_scoring(rollout)) and self._score_rollout(machine):
                    return True
            except Exception:  # Check the rollout again, for example after an outage of the object store.
                with self._lock:
                    self._checked_pool_revisions.pop(rollout.id, None)
                raise
        return False

    def import_expert(self, group: str, request: PushRequest) -> Expert:
        """Validate the targets and the model of `request`, and store the model."""
        spec = self.registry.find_spec(group)
        if request.targets.is_restricted and not spec:
            raise AcclimateError(f"the group {group} has no expert yet, so this push must target all of its devices")
        self.devices.select_devices(request.targets, group)  # Raises if the targets are invalid.
        bundle = self.worker.run(jobs.import_pushed_model, self.object_store, request.model, request.reading, spec)
        return Expert(domain=request.domain, bundle=bundle)

    def push_expert(self, group: str, expert: Expert, request: PushRequest, actor: str) -> Rollout:
        """Start a rollout of `expert`. Repeating the latest push, as after a lost response, returns its rollout."""
        with self._lock:
            domain_rollouts = (
                row.rollout for row in reversed(self.registry.get_history(group)) if row.expert.domain == expert.domain
            )
            latest = next((rollout for rollout in domain_rollouts if rollout.stage in IN_USE_STAGES), None)
            is_same_push = (
                latest and (latest.expert.hash, latest.targets) == (expert.hash, request.targets) and latest.pushed
            )
            if (
                latest
                and is_same_push
                and (latest.stage == "done" or latest.at_once or not (request.now or request.approve))
            ):
                return self.get_rollout(latest.id)
            for row in self.registry.get_history(group):
                if row.expert.hash == expert.hash and row.rollout.stage == "rolled-back":
                    if not request.force:
                        raise AcclimateError(
                            f"this model was rolled back ({row.rollout.detail}); pass --force to push it again"
                        )
                    self.registry.update_rollout(row.rollout.model_copy(update={"stage": "replaced"}))
            rollout = Rollout(
                group=group,
                expert=expert,
                targets=request.targets,
                by=actor,
                pushed=True,
                at_once=request.now,
                stage="rolling" if request.now else "checking",
                detail="starting" if request.now else "scoring the model on held-out frames",
                accuracy="waived" if request.now else "undecided",
                needs_approval=not (request.approve or request.now),
                started=time.time(),
            )
            if not self.registry.groups[group].spec:
                first_expert_fields = {
                    "stage": "done",
                    "detail": "the group's first expert",
                    "accuracy": "waived",
                    "needs_approval": False,
                }
                rollout = rollout.model_copy(update=first_expert_fields)
            self.registry.record_result(None, row := ExpertRow(rollout=rollout, is_curated=True, has_user_labels=True))
        suffix = ", immediately" * request.now
        self.audit_log.record_change(actor, f"pushed {_describe_rollout(row.rollout)} to {request.targets}{suffix}")
        return row.rollout

    def apply_action(self, rollout_id: int, action: RolloutAction, actor: str) -> Rollout:
        with self._lock:
            rollout = self.get_rollout(rollout_id)
            affected_rollouts = [rollout]
            if action == "rollback":  # A rollback applies to every rollout of the same model.
                history = self.registry.get_history(rollout.group)
                rollouts_in_use = [row.rollout for row in history if row.rollout.stage in IN_USE_STAGES]
                affected_rollouts += [
                    candidate
                    for candidate in rollouts_in_use
                    if candidate.expert.hash == rollout.expert.hash and candidate.id != rollout_id
                ]
                fallbacks = (candidate for candidate in rollouts_in_use if candidate.expert.hash != rollout.expert.hash)
                if not any(fallback.stage == "done" and not fallback.targets.is_restricted for fallback in fallbacks):
                    raise AcclimateError(
                        f"cannot roll back rollout {rollout_id}: "
                        f"the group {rollout.group} has no other expert to fall back on"
                    )
            for affected_rollout in affected_rollouts:
                machine = self._get_state_machine(affected_rollout.id, time.monotonic())
                machine.apply_action(action, actor, time.monotonic())
                self._save_rollout(machine, actor, {"resume": "resumed", "approve": "approved"}.get(action))
            return self.get_rollout(rollout_id)

    def pin_devices(self, group: str, request: PinRequest, actor: str) -> list[str]:
        """Pin or unpin the devices that `request` targets, and return their names."""
        devices = self.devices.select_devices(request.targets, self.registry.get_group(group).name)
        with self._lock:  # Otherwise an expert could be pinned just after its rollback.
            self.devices.set_pins(resolve_pins(request, group, devices, self.registry, self.state_tracker))
        action = "unpinned" if request.off else f"pinned to {request.model or 'their current models'}"
        self.audit_log.record_change(actor, f"{action}: {request.targets} of the group {group}")
        return [device.name for device in devices]

    def _claim_for_scoring(self, rollout: Rollout) -> RolloutStateMachine | None:
        """Return the state machine of `rollout` if it is undecided and its group's frames have changed."""
        with self._lock:
            machine = self._get_state_machine(rollout.id, time.monotonic())
            revision = self.pool.get_group_revision(rollout.group)
            if not machine.is_undecided or self._checked_pool_revisions.get(rollout.id) == revision:
                return None
            self._checked_pool_revisions[rollout.id] = revision
            return machine

    def _score_rollout(self, machine: RolloutStateMachine) -> bool:
        """Compare the new expert with its baseline. Return False if there are too few new frames."""
        rollout = machine.rollout
        expert = rollout.expert
        frames = select_gate_frames(self.pool, rollout.group, expert.domain, expert.bundle.spec, rollout.started)
        if not machine.should_score(frames.labeled_count):
            return False
        baseline = self._find_baseline_expert(rollout)
        try:
            comparison, accuracy = self.worker.run(
                gate_jobs.check_candidate,
                self.object_store,
                rollout.group,
                baseline.expert.bundle,
                expert.bundle,
                frames,
                Gate.check_non_inferiority,
            )
        except StoreUnavailableError:
            raise
        except AcclimateError as error:
            comparison = ComparisonResult("undecided", str(error))
            accuracy = None
        with self._lock:
            if machine.rollout.is_active:
                approval_reason = find_approval_reason(baseline, frames.is_user_labeled, mode=None)
                changes = {
                    "expert": expert.model_copy(update={"validation": accuracy}),
                    "needs_approval": machine.rollout.needs_approval and bool(approval_reason),
                }
                machine.rollout = machine.rollout.model_copy(update=changes)
                machine.handle_comparison(comparison, frames.labeled_count, time.monotonic())
                self._save_rollout(machine, HUB_ACTOR)
        return True

    def _get_live_rollout(self, row: ExpertRow) -> Rollout:
        return machine.rollout if (machine := self._state_machines.get(row.id)) else row.rollout

    def _get_state_machine(self, rollout_id: int, now_s: float) -> RolloutStateMachine:
        machine = self._state_machines.get(rollout_id) or RolloutStateMachine(
            self.registry.expert_rows[rollout_id].rollout, self.settings, now_s
        )
        if machine.rollout.is_active:
            self._state_machines[rollout_id] = machine
        return machine

    def _save_rollout(self, machine: RolloutStateMachine, actor: str, audit_verb: str | None = None) -> None:
        """Persist the rollout of `machine`, audit a change of stage, and unpin a model that was rolled back."""
        rollout = machine.rollout
        stored_rollout = self.registry.expert_rows[rollout.id].rollout
        transient_fields = {
            "detail": stored_rollout.detail,
            "ready": stored_rollout.ready,
            "total": stored_rollout.total,
        }
        if rollout.stage == "rolled-back" != stored_rollout.stage:
            pinned_hashes = {name: [pin.hash for pin in row.pins.values()] for name, row in self.devices.rows.items()}
            self.devices.set_pins({name: {} for name, hashes in pinned_hashes.items() if rollout.expert.hash in hashes})
        if rollout.model_copy(update=transient_fields) != stored_rollout:
            self.registry.update_rollout(rollout)
        if not rollout.is_active:
            self._state_machines.pop(rollout.id, None)
            self._checked_pool_revisions.pop(rollout.id, None)
        if rollout.stage != stored_rollout.stage:
            subject = _describe_rollout(rollout)
            message = f"{audit_verb} {subject}" if audit_verb else f"{subject} is {rollout.stage}: {rollout.detail}"
            self.audit_log.record_change(actor, message)

    def _list_target_devices(self, rollout: Rollout) -> list[DeviceRow]:
        """List the targets, except pinned devices and, for a hub-trained expert, devices with a targeted push."""
        history = self._list_other_experts(rollout)
        domain = rollout.expert.domain
        domain_has_targeted_push = any(
            row.rollout.targets.is_restricted and row.expert.domain == domain for row in history
        )

        def has_targeted_push(device: DeviceRow) -> bool:
            current_row = select_current_experts(history, device).get(domain)
            return bool(current_row and current_row.rollout.targets.is_restricted)

        return [
            device
            for device in self.devices.joined_devices.values()
            if device.group == rollout.group
            and not device.pins
            and rollout.targets.matches_device(device.name, device.tags)
            if rollout.pushed or not domain_has_targeted_push or not has_targeted_push(device)
        ]

    def _list_other_experts(self, rollout: Rollout) -> list[ExpertRow]:
        return [row for row in self.registry.get_history(rollout.group) if row.id != rollout.id]

    def _find_baseline_expert(self, rollout: Rollout) -> ExpertRow:
        """Return the expert that `rollout` replaces on its first target device, or else in the entire group."""
        history = self._list_other_experts(rollout)
        first_device = next(iter(self._list_target_devices(rollout)), None)
        experts = select_current_experts(history, first_device)
        return experts[sort_by_distance(rollout.expert.domain, experts)[0]]

    def _build_target_device(self, machine: RolloutStateMachine, device: DeviceRow) -> TargetDevice:
        rollout = machine.rollout
        device_state = self.state_tracker.get_state(device.name)
        expert_hash = rollout.expert.hash
        is_stopped = bool(device_state.presence and device_state.presence.status == "stopped")
        if not (report := device_state.state):
            return TargetDevice(device.name, device_state.is_online, is_stopped)
        other_latencies_ms = [latency_ms for digest, latency_ms in report.fastest_ms.items() if digest != expert_hash]
        # A device unloads the old model after it loads the new one, so the old latency must be cached in advance.
        old_latencies_ms = machine.old_latencies_ms
        if other_latencies_ms and (expert_hash not in report.fastest_ms or device.name not in old_latencies_ms):
            old_latencies_ms[device.name] = max(other_latencies_ms)
        return TargetDevice(
            device.name,
            device_state.is_online,
            is_stopped,
            is_in_domain=any(is_ancestor(rollout.expert.domain, camera.domain) for camera in report.cameras.values()),
            new_latency_ms=report.fastest_ms.get(expert_hash),
            old_latency_ms=old_latencies_ms.get(device.name),
            rejection_reason=report.refused.get(expert_hash),
            crash_count=sum(timestamp_s > rollout.started for timestamp_s in device_state.crash_timestamps_s),
        )


def _find_successor(rollout: Rollout, active_rollouts: Sequence[Rollout]) -> Rollout | None:
    """Return a newer rollout with the same group, domain and targets."""
    scope = rollout.group, rollout.expert.domain, rollout.targets
    newer_rollouts = (candidate for candidate in active_rollouts if candidate.id > rollout.id)
    return next((newer for newer in newer_rollouts if (newer.group, newer.expert.domain, newer.targets) == scope), None)


def _describe_rollout(rollout: Rollout) -> str:
    expert = rollout.expert
    return f"rollout {rollout.id} ({rollout.group}, the {format_domain(expert.domain)} expert {expert.hash[:8]})"

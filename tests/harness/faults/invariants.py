"""A monitor for each device and a simulated operator that keeps changing the fleet. Both record violated invariants."""

import json
import random
import threading
import time
from collections import defaultdict
from contextlib import suppress
from itertools import count
from pathlib import Path

from acclimate import AcclimateError, Fleet
from acclimate.inference.predictor import Predictor
from acclimate.utils.filesystem import describe_blob
from schemas.api import FleetStatus
from schemas.manifest import ModelSpec
from tests.harness.faults import scene
from tests.harness.faults.machine import SimulatedMachine
from tests.harness.processes import poll_until

RESULT_TIMEOUT_S = 5
STARTUP_TIMEOUT_S = 30
RECOVERY_TIMEOUT_S = 300


class DeviceMonitor:
    """Parses a device's output. `predictions` maps each served expert's hash to one frame index and its top score."""

    def __init__(self, name: str, violations: list[str]) -> None:
        self.name = name
        self.predictions = dict[str, tuple[int, list[float]]]()
        self.latest_expert_hash = ""
        self.log_lines: list[str] = []
        self._last_corruption_s = time.monotonic()
        self._violations = violations
        self._last_result_s = 0.0

    def handle_output_line(self, line: str) -> None:
        if line.startswith("["):
            frame_index, self.latest_expert_hash, scores = json.loads(line)
            self.predictions[self.latest_expert_hash] = frame_index, scores
            self._last_result_s = time.monotonic()
        else:
            self.log_lines.append(f"{time.monotonic():.1f} {line}")

    def record_corruption(self) -> None:
        """Suspend the startup timeout until the next successful start, because corrupt files can require the hub."""
        self._last_corruption_s = time.monotonic()

    def handle_unexpected_exit(self, exit_code: int) -> None:
        self._violations.append(f"{self.name} exited with code {exit_code}: {self.log_lines[-1:]}")

    def check_liveness(self, machine: SimulatedMachine) -> None:
        has_served = self._last_result_s > machine.start_time_s
        now_s = time.monotonic()
        if has_served and machine.start_time_s > self._last_corruption_s:
            self._last_corruption_s = 0.0
        has_timed_out = (
            now_s - self._last_result_s > RESULT_TIMEOUT_S
            if has_served
            else not self._last_corruption_s and now_s - machine.start_time_s > STARTUP_TIMEOUT_S
        )
        if machine.is_running and has_timed_out:
            self._violations.append(
                f"{self.name} {'stopped' if has_served else 'did not start'} serving at {now_s:.1f}"
            )
            self._last_result_s = now_s + STARTUP_TIMEOUT_S


class SimulatedOperator:
    """Makes random changes to the fleet, and retries each request until the hub responds, as a script would."""

    def __init__(
        self, fleet: Fleet, work_directory: Path, graph: bytes, spec: ModelSpec, seed: int, violations: list[str]
    ) -> None:
        self.graphs = {describe_blob(graph).sha256: graph}
        self.status: FleetStatus = fleet.status()
        self.acknowledged_count = 0
        # Requesting an expired token replaces it, so the token check is disabled while the hub's clock is years ahead.
        self.token_check_enabled = threading.Event()
        self.token_check_enabled.set()
        self.token_check_lock = threading.Lock()
        self._fleet = fleet
        self._work_directory = work_directory
        self._base_graph = graph
        self._spec = spec
        self._violations = violations
        self._rng = random.Random(seed)
        self._sequence = count(1)
        self._stop_event = threading.Event()
        self._tokens: dict[str, str] = {}
        self._revoked_names: set[str] = set()
        self._expected_max_rate: int | None = None
        self._last_push: tuple[int, str] | None = None  # The rollout ID and the expert's hash.
        self._rollout_ids_by_hash: dict[str, set[int]] = defaultdict(set)
        self._threads = [
            threading.Thread(target=target, daemon=True) for target in (self._run_random_actions, self._poll_status)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stop_event.set()
        for thread in self._threads:
            thread.join()

    def _poll_status(self) -> None:
        while not self._stop_event.wait(0.3):
            with suppress(AcclimateError):
                self.record_status(self._fleet.status())

    def record_status(self, status: FleetStatus) -> None:
        self.status = status
        for rollout in status.groups[0].rollouts:
            self._rollout_ids_by_hash[rollout.expert.hash].add(rollout.id)
            if rollout.expert.hash not in self.graphs and rollout.stage == "done":
                self.graphs[rollout.expert.hash] = self._fleet.pull_model(rollout.expert.hash)

    def _run_random_actions(self) -> None:
        actions = (
            self.push_model,
            self.push_model,
            self.push_model,
            self._provision_device,
            self._revoke_device,
            self._change_setting,
        )
        while not self._stop_event.wait(self._rng.uniform(0.5, 2.5)):
            try:
                self._rng.choice(actions)()
                self.acknowledged_count += 1
                self.check_durability()
            except TimeoutError:
                self._violations.append(f"the hub accepted no request for {RECOVERY_TIMEOUT_S} s")

    def push_model(self, domain: str | None = None) -> str:
        graph = scene.build_model_variant(self._base_graph, next(self._sequence))
        expert_hash = describe_blob(graph).sha256
        self.graphs[expert_hash] = graph
        (path := self._work_directory / "model.onnx").write_bytes(graph)
        options = {
            "domain": domain or self._rng.choice(("day", "root")),
            "now": bool(domain) or self._rng.random() < 0.5,
        }
        rollout = poll_until(lambda: self._fleet.push(path, approve=True, **options), RECOVERY_TIMEOUT_S, 0.5)
        self._last_push = rollout.id, expert_hash
        self._rollout_ids_by_hash[expert_hash].add(rollout.id)
        return expert_hash

    def _provision_device(self) -> None:
        name = f"spare-{next(self._sequence)}"
        self._tokens |= poll_until(lambda: self._fleet.provision(name), RECOVERY_TIMEOUT_S, 0.5)

    def _revoke_device(self) -> None:
        for name in list(self._tokens)[:1]:
            poll_until(lambda: [self._fleet.revoke_access(name)], RECOVERY_TIMEOUT_S, 0.5)  # noqa: B023
            del self._tokens[name]
            self._revoked_names.add(name)

    def _change_setting(self) -> None:
        max_rate = 1000 + next(self._sequence)
        poll_until(lambda: self._fleet.configure({"results.max_rate": max_rate}), RECOVERY_TIMEOUT_S, 0.5)
        self._expected_max_rate = max_rate

    def _request_tokens(self) -> dict[str, str]:
        with self.token_check_lock:
            return self._fleet.provision(*self._tokens) if self.token_check_enabled.is_set() else {}

    def check_durability(self) -> None:
        """Record a violation for each type of acknowledged change that the hub has lost."""
        status = poll_until(self._fleet.status, RECOVERY_TIMEOUT_S, 0.5)
        devices = {device.name: device for device in status.devices}
        pushes = [(rollout.id, rollout.expert.hash) for rollout in status.groups[0].rollouts]
        tokens = poll_until(self._request_tokens, RECOVERY_TIMEOUT_S, 0.5) if self._tokens else {}
        checks = {
            "a token": tokens == self._tokens,
            "a revocation": all(
                name in devices and devices[name].presence == "revoked" for name in self._revoked_names
            ),
            "a setting": status.devices[0].settings.get("results.max_rate") == self._expected_max_rate,
            "a push": not self._last_push or self._last_push in pushes,
        }
        self._violations += [f"the hub lost {change}" for change, is_stored in checks.items() if not is_stored]

    def check_models(self, monitors: list[DeviceMonitor]) -> int:
        """Recompute the devices' predictions, and return how many were checked.

        A prediction is skipped if its model was trained by the hub and deleted before it could be downloaded.
        """
        self._violations += [
            f"{expert_hash[:8]} was rolled out twice"
            for expert_hash, rollout_ids in self._rollout_ids_by_hash.items()
            if len(rollout_ids) > 1
        ]
        predictions = [
            (monitor.name, expert_hash, *prediction)
            for monitor in monitors
            for expert_hash, prediction in monitor.predictions.items()
        ]
        for name, expert_hash, frame_index, scores in predictions:
            if expert_hash in self.graphs:
                predictor = Predictor(self.graphs[expert_hash], self._spec, 1)
                expected_scores = predictor(scene.load_frames(self._work_directory)[frame_index]).scores
                if abs(max([*expected_scores, 0.3]) - max([*scores, 0.3])) > 0.02:
                    self._violations.append(
                        f"{name} reported scores {scores} for {expert_hash[:8]}: expected {expected_scores[:1]}"
                    )
            elif expert_hash not in self._rollout_ids_by_hash:
                self._violations.append(f"{name} served {expert_hash[:8]}, which the hub never rolled out")
        return sum(expert_hash in self.graphs for _, expert_hash, *_ in predictions)

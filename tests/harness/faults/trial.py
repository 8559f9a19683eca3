"""Runs `acclimate up` and two devices as real processes, and injects a seeded random sequence of faults."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from sys import executable

import psutil

from acclimate import Fleet
from cloud_hub.devices.registry import TOKEN_TTL_S
from cloud_hub.settings import HubSettings
from deploy.services.local_stack import assign_free_ports
from edge_agent.storage.state_store import StateStore
from schemas.taxonomy import Taxonomy
from tests.harness.faults import scene
from tests.harness.faults.invariants import RECOVERY_TIMEOUT_S, DeviceMonitor, SimulatedOperator
from tests.harness.faults.machine import SimulatedMachine, build_shim
from tests.harness.processes import ACCLIMATE_EXECUTABLE, poll_until, write_settings
from tests.harness.tcp_relay import RelayControl, run_relay

DEVICE_NAMES = ("cam-1", "cam-2")
YEAR_S = 365 * 86_400
HUB_SETTINGS_TEMPLATE = """
broker.public_port = {broker}
store.public_port = {store}
teacher = {{detect = "{teacher}", min_score = 0.3}}
pool = {{spacing_s = 0, batch_frames = 8, audit_s = 40}}
training = {{min_frames = 24, min_steps = 30, steps_per_frame = 0.1, drift = 1}}
rollout = {{soak_s = 1, max_slowdown = 50}}
dimensions = [{{name = "time", values = {{day = "a street in the daytime", night = "a street at night"}}, margin = 1}}]
"""


@dataclass
class FaultTrial:
    work_directory: Path
    rng: random.Random
    fleet: Fleet
    hub: SimulatedMachine
    devices: dict[str, SimulatedMachine]
    monitors: dict[str, DeviceMonitor]
    relays: list[RelayControl]  # The broker's relay, then the object store's.
    operator: SimulatedOperator
    violations: list[str]
    injected_counts: Counter[str] = field(default_factory=Counter)
    activity_counts: Counter[str] = field(default_factory=Counter)  # The number of faults during each activity.
    _recovery_timers: dict[str, threading.Timer] = field(default_factory=dict)

    def build_fault_injectors(self) -> dict[str, Callable[[], object]]:
        """Return an injector for each fault type, with random targets. It returns False if it has no effect."""
        device_name = self.rng.choice(DEVICE_NAMES)
        random_relay = self.rng.choice(self.relays)
        device = self.devices[device_name]
        hub_directory = self.hub.state_directory / "hub"
        clock_offset_s = self.rng.choice((-time.time(), -3600, 3600, 10 * YEAR_S))
        return {
            "kill agent": device.kill_process,
            "kill hub": self.hub.kill_process,
            "kill worker": lambda: self._kill_hub_child("rpc_server.py"),
            "kill broker": lambda: self._kill_hub_child("mosquitto"),
            "kill store": lambda: self._kill_hub_child("minio"),
            "disconnect network": lambda: self._inject_temporary_fault(
                "network disconnected",
                lambda is_active: [setattr(relay, "is_disconnected", is_active) for relay in self.relays],
            ),
            "stall network": lambda: self._inject_temporary_fault(
                "network stalled", lambda is_active: setattr(random_relay, "is_stalled", is_active)
            ),
            "throttle network": lambda: self._inject_temporary_fault(
                "network throttled", lambda is_active: setattr(self.relays[1], "bytes_per_s", 1e5 if is_active else 2e6)
            ),
            "fill device's disk": lambda: self._inject_temporary_fault("device's disk", device.set_disk_full),
            "fill hub's disk": lambda: self._inject_temporary_fault("hub's disk", self.hub.set_disk_full),
            "corrupt cache": lambda: self._corrupt_device_files(device_name),
            "cut device's power": lambda: device.simulate_power_loss(
                [device.state_directory / "device", device.state_directory / "device/cache"], self.rng
            ),
            "cut hub's power": lambda: self.hub.simulate_power_loss(
                [hub_directory, *(hub_directory / name for name in ("keys", "access", "tls"))], self.rng
            ),
            "offset device's clock": lambda: self._inject_temporary_fault(
                "device's clock", lambda is_active: device.set_clock_offset(is_active * clock_offset_s)
            ),
            "offset hub's clock": lambda: self._inject_temporary_fault(
                "hub's clock", lambda is_active: self._set_hub_clock_offset(is_active * clock_offset_s)
            ),
        }

    def inject_faults(self, fault_count: int) -> None:
        """Inject `fault_count` faults in rounds. Each round has every fault type once, in a new random order."""
        pending_types: list[str] = []
        while self.injected_counts.total() < fault_count:
            pending_types = pending_types or self.rng.sample(
                list(self.build_fault_injectors()), len(self.build_fault_injectors())
            )
            next_fault_s = time.monotonic() + self.rng.uniform(0.5, 5)
            while time.monotonic() < next_fault_s:
                self._check_device_liveness()
            activities = self._list_current_activities()
            if self.build_fault_injectors()[pending_types[-1]]() is not False:
                self.injected_counts[pending_types.pop()] += 1
                self.activity_counts.update(activities)
            else:
                self.rng.shuffle(pending_types)

    def wait_for_convergence(self) -> None:
        """Wait for all faults to end, and check that a final push reaches both devices without intervention."""
        for timer in self._recovery_timers.values():
            timer.join()
        self.operator.stop()
        (self.work_directory / "steady").touch()
        final_expert_hash = self.operator.push_model("day")

        def has_converged() -> bool:
            self._check_device_liveness()
            self.operator.record_status(status := self.fleet.status())
            devices = [device for device in status.devices if device.name in DEVICE_NAMES]
            unfinished_rollouts = [
                rollout for rollout in status.groups[0].rollouts if rollout.is_active and not rollout.needs_approval
            ]
            are_devices_healthy = all(
                device.presence == "online" and device.in_step and not device.state.problem for device in devices
            )
            return (
                are_devices_healthy
                and not unfinished_rollouts
                and all(monitor.latest_expert_hash == final_expert_hash for monitor in self.monitors.values())
            )

        try:
            poll_until(has_converged, RECOVERY_TIMEOUT_S)
        except TimeoutError:
            status_json = self.operator.status.model_dump_json(exclude={"groups": {0: {"experts"}}})
            self.violations.append(f"the fleet did not converge within {RECOVERY_TIMEOUT_S} s: {status_json}")
        self.operator.check_durability()

    def measure_steady_state_writes(self, duration_s: float) -> dict[Path, int]:
        """Return the size of each file that a device modifies in `duration_s` with no new manifest, model or domain."""
        self.fleet.pin_model(devices=DEVICE_NAMES)

        def load_stored_domains(device_name: str) -> object:
            taxonomy = StateStore(self.devices[device_name].state_directory / "device").load_record(Taxonomy)
            return taxonomy and taxonomy.get_structure()

        def list_steady_states() -> list[tuple[object, ...]]:
            devices = [device for device in self.fleet.status().devices if device.name in DEVICE_NAMES]
            is_steady = all(device.in_step and device.pinned and not device.state.downloading for device in devices)
            return [
                (device.state.serial, device.state.held, load_stored_domains(device.name))
                for device in devices
                if is_steady
            ]

        def snapshot_file_sizes() -> dict[tuple[Path, int], int]:
            paths = (
                path for device in self.devices.values() for path in device.state_directory.rglob("*") if path.is_file()
            )
            return {(path, path.stat().st_mtime_ns): path.stat().st_size for path in paths}

        while True:
            initial_states = poll_until(list_steady_states)
            initial_files = snapshot_file_sizes()
            time.sleep(duration_s)
            written_files = {key[0]: size for key, size in snapshot_file_sizes().items() if key not in initial_files}
            if list_steady_states() == initial_states:
                return written_files

    def _check_device_liveness(self) -> None:
        time.sleep(0.1)
        for name, monitor in self.monitors.items():
            monitor.check_liveness(self.devices[name])

    def _list_current_activities(self) -> list[str]:
        status = self.operator.status
        activities = {
            "download": any(
                path for device in self.devices.values() for path in device.state_directory.glob("device/cache/*.part")
            ),
            "training": status.groups[0].queues.running,
            "rollout": any(rollout.is_active and not rollout.needs_operator for rollout in status.groups[0].rollouts),
        }
        return [activity for activity, is_active in activities.items() if is_active]

    def _set_hub_clock_offset(self, offset_s: float) -> None:
        self.operator.token_check_enabled.clear()
        with self.operator.token_check_lock:
            self.hub.set_clock_offset(offset_s)
        if offset_s < TOKEN_TTL_S:
            self.operator.token_check_enabled.set()

    def _kill_hub_child(self, command_substring: str) -> bool:
        """Kill the matching child processes that are running, or else the first match. Return whether any matched."""
        with suppress(psutil.Error):
            matches = [
                process
                for process in self.hub.list_process_tree()[1:]
                if command_substring in " ".join(process.cmdline())
            ]
            for target in [process for process in matches if process.status() == psutil.STATUS_RUNNING] or matches[:1]:
                target.kill()
            return bool(matches)
        return False

    def _inject_temporary_fault(self, fault_name: str, set_active: Callable[[bool], object]) -> bool:
        """Activate a fault for 2 to 10 s. Return False if `fault_name` is already active."""
        if fault_name in self._recovery_timers and self._recovery_timers[fault_name].is_alive():
            return False
        set_active(True)
        self._recovery_timers[fault_name] = threading.Timer(self.rng.uniform(2, 10), set_active, [False])
        self._recovery_timers[fault_name].start()
        return True

    def _corrupt_device_files(self, device_name: str) -> bool:
        directory = self.devices[device_name].state_directory / "device"
        paths = [*directory.glob("cache/*"), *(path for path in directory.glob("*.json") if path.stem != "credentials")]
        self.monitors[device_name].record_corruption()
        for path in self.rng.sample(paths, min(2, len(paths))):
            with suppress(OSError, ValueError), path.open("r+b") as file:
                file.seek(self.rng.randrange(path.stat().st_size))
                file.truncate() if self.rng.random() < 0.5 else file.write(self.rng.randbytes(64))
        return bool(paths)


@contextmanager
def start_trial(data_directory: Path, work_directory: Path, seed: int) -> Iterator[FaultTrial]:
    """Start the fleet, with the first expert as its teacher. On exit, write each machine's log to `work_directory`."""
    port_settings = assign_free_ports(HubSettings())
    shim_path = build_shim(work_directory)
    violations = list[str]()
    relays = [RelayControl(port_settings.broker.port), RelayControl(port_settings.store.port, 2e6)]
    hub_state_directory = work_directory / "hub"
    teacher_path = work_directory / "teacher.onnx"
    settings = write_settings(
        hub_state_directory,
        HUB_SETTINGS_TEMPLATE.format(broker=relays[0].port, store=relays[1].port, teacher=teacher_path),
    )
    monitors = {name: DeviceMonitor(name, violations) for name in ("hub", *DEVICE_NAMES)}
    all_monitors = dict(monitors)
    hub_monitor = monitors.pop("hub")
    with ExitStack() as stack:
        stack.callback(
            lambda: [
                (work_directory / f"{name}.log").write_text("".join(monitor.log_lines))
                for name, monitor in all_monitors.items()
            ]
        )
        for relay, server in zip(relays, (settings.broker, settings.store), strict=True):
            stack.enter_context(run_relay(server.port, relay))
        # A hub exit is not a violation: startup can fail because a port is still in use or the disk is full.
        hub_command = [ACCLIMATE_EXECUTABLE, "up", "--dir", hub_state_directory]
        hub = SimulatedMachine(
            hub_state_directory, hub_command, shim_path, hub_monitor.handle_output_line, lambda _: None
        )
        stack.callback(hub.close)
        fleet = stack.enter_context(poll_until(lambda: Fleet(hub.state_directory)))
        expert = fleet.train(scene.write_frames(data_directory, work_directory), size=160, steps=80)[-1]
        teacher_path.write_bytes(graph := fleet.pull_model(expert.hash))
        hub.kill_process()  # Force a restart, because the hub retries a missing teacher only once a minute.
        devices = {}
        for name, token in poll_until(lambda: fleet.provision(*DEVICE_NAMES)).items():
            state_directory = work_directory / name
            command = executable, "-m", "tests.harness.faults.device", state_directory, work_directory, token
            devices[name] = SimulatedMachine(
                state_directory,
                command,
                shim_path,
                monitors[name].handle_output_line,
                monitors[name].handle_unexpected_exit,
            )
            stack.callback(devices[name].close)
        poll_until(lambda: all(monitor.latest_expert_hash for monitor in monitors.values()))
        operator = SimulatedOperator(fleet, work_directory, graph, expert.bundle.spec, seed, violations)
        stack.callback(operator.stop)
        yield FaultTrial(
            work_directory, random.Random(seed), fleet, hub, devices, monitors, relays, operator, violations
        )

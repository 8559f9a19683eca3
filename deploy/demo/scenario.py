"""The demo scenario: train on daytime frames, then switch two simulated devices to night, one after the other."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from acclimate import Fleet
from acclimate.errors import AcclimateError
from acclimate.media.images import encode_jpeg
from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import create_tls_context
from cloud_hub.hub import Hub
from cloud_hub.settings import HubSettings
from cloud_hub.storage.object_store import MODELS
from deploy.demo.event_log import LOGGED_MESSAGE_TYPES, EventLog
from deploy.demo.scenario_data import LIGHTING_CONDITIONS, Lighting, ScenarioData
from deploy.demo.simulated_device import SimulatedDevice, run_simulated_device
from deploy.output.formatting import format_expert, show_progress_bars
from deploy.services.local_stack import ServerSupervisor, assign_free_ports, run_local_stack
from schemas.api import GroupStatus
from schemas.domain import ROOT, Domain
from schemas.manifest import Expert
from schemas.messages import RetrainingQueues, StateReport
from schemas.outputs import Annotation
from schemas.provisioning import DEFAULT_GROUP
from schemas.topics import TOPIC_BY_MESSAGE_TYPE

STEP_TIMEOUT_S = 180
TRAINING_TIMEOUT_S = 3600
PHASE_PAUSE_S = 4
POLL_INTERVAL_S = 3.0


@dataclass(frozen=True)
class ScenarioResult:
    devices: list[SimulatedDevice]
    graphs: dict[str, bytes]  # by expert hash
    day_expert: Expert
    night_expert: Expert
    ground_truth: dict[Lighting, list[Annotation]]


def run_scenario(scenario_data: ScenarioData, state_directory: Path, event_log: EventLog) -> ScenarioResult:
    settings = assign_free_ports(HubSettings.load_settings(state_directory))
    scenario_data.apply_demo_settings(settings)
    event_log.print_heading(scenario_data.description)
    with run_local_stack(state_directory, settings) as (supervisor, hub), Fleet(state_directory) as fleet:
        event_log.log_event("hub", "started", "Mosquitto, MinIO and the hub, on loopback with mutual TLS")
        event_log.log_event("hub", "dashboard", fleet.dashboard())
        with show_progress_bars() as update_progress:
            day_expert = fleet.train(
                scenario_data.training_dataset,
                size=scenario_data.input_size,
                steps=scenario_data.training_steps,
                progress=update_progress,
            )[-1]
            ground_truth = _load_ground_truth(scenario_data, hub, day_expert, update_progress)
        event_log.log_event("hub", "trained", format_expert(day_expert))
        tls_context = create_tls_context(supervisor.authority.ca_file, supervisor.authority.observer_file)
        subscriptions = [TOPIC_BY_MESSAGE_TYPE[message_type].build_path("+") for message_type in LOGGED_MESSAGE_TYPES]
        with (
            MqttClient(settings.host, settings.broker.port, tls_context, subscriptions) as mqtt_client,
            ExitStack() as exit_stack,
        ):
            monitor = _ScenarioMonitor(supervisor, hub, fleet, mqtt_client, event_log)
            monitor.wait_until("the broker connection", mqtt_client.connected.is_set)
            monitor.wait_until("the teacher", monitor.has_teacher, TRAINING_TIMEOUT_S)
            devices = [
                exit_stack.enter_context(
                    run_simulated_device(name, state_directory / name, token, scenario_data, 1001 * index)
                )
                for index, (name, token) in enumerate(fleet.provision("cam-1", "cam-2").items())
            ]
            night_expert = _run_phases(monitor, event_log, devices, day_expert, settings.training.target_frames)
    return ScenarioResult(devices, monitor.graphs, day_expert, night_expert, ground_truth)


def _load_ground_truth(
    scenario_data: ScenarioData, hub: Hub, day_expert: Expert, update_progress: Callable[[str, float], None]
) -> dict[Lighting, list[Annotation]]:
    """Return the held-out frames' labels or, for unlabeled footage, the teacher's labels of their daytime versions."""
    if scenario_data.has_labels:
        dataset = scenario_data.training_dataset
        annotations_by_lighting = {
            lighting: [dataset.load_item(item)[1].annotation for item in scenario_data.held_out_items[lighting]]
            for lighting in LIGHTING_CONDITIONS
        }
        return {
            lighting: [annotation for annotation in annotations if annotation]
            for lighting, annotations in annotations_by_lighting.items()
        }
    spec = day_expert.bundle.spec
    teacher_labels = []
    for item in scenario_data.held_out_items["day"]:
        jpeg = encode_jpeg(scenario_data.load_image(item, "day", 0), 95)
        teacher_labels += hub.labeling_service.run_pretrained_teacher([jpeg], spec.task, spec.classes)
        update_progress("labeling held-out frames", len(teacher_labels) / len(scenario_data.held_out_items["day"]))
    return dict.fromkeys(LIGHTING_CONDITIONS, teacher_labels)


class _ScenarioMonitor:
    """Waits for conditions, and meanwhile passes MQTT messages and the group's status to the event log."""

    def __init__(
        self, supervisor: ServerSupervisor, hub: Hub, fleet: Fleet, mqtt_client: MqttClient, event_log: EventLog
    ) -> None:
        self.graphs: dict[str, bytes] = {}
        self._supervisor = supervisor
        self._hub = hub
        self._fleet = fleet
        self._mqtt_client = mqtt_client
        self._event_log = event_log
        self.group = self._poll_group_status()

    def wait_until(self, description: str, condition: Callable[[], object], timeout_s: float = STEP_TIMEOUT_S) -> None:
        deadline_s = time.monotonic() + timeout_s
        last_poll_s = time.monotonic()
        while (received := self._mqtt_client.receive_message(0.2)) or not condition():
            has_status_changed = received and isinstance(received.message, StateReport | RetrainingQueues)
            if has_status_changed or time.monotonic() - last_poll_s > POLL_INTERVAL_S:
                self.group = self._poll_group_status()
                last_poll_s = time.monotonic()
            if received:
                self._event_log.handle_message(received)
            if time.monotonic() > deadline_s:
                raise AcclimateError(f"timed out after {timeout_s} s waiting for {description}")

    def extend_phase(self) -> None:
        """Continue the current phase for PHASE_PAUSE_S."""
        end_time_s = time.monotonic() + PHASE_PAUSE_S
        self.wait_until("the phase to end", lambda: time.monotonic() > end_time_s)

    def has_teacher(self) -> bool:
        """Return whether the hub has fitted its teacher, or needs none. Raise AcclimateError if fitting failed."""
        if (progress := self.group.teacher_progress) and progress.error:
            raise AcclimateError(progress.error)
        return bool(self.group.teacher) or not self._hub.teacher_fitting_service.list_groups()

    def is_served_by(self, device: SimulatedDevice, expert: Expert) -> bool:
        """Return whether `expert` serves `device`, or the root expert, which takes over once it is as accurate."""
        root_experts = (other for other in self.group.experts if other.domain == ROOT != expert.domain)
        return any(device.is_serving(candidate.hash) for candidate in (expert, *root_experts))

    def get_domain(self, device: SimulatedDevice) -> Domain:
        state = self._hub.state_tracker.get_state(device.name).state
        return next((camera.domain for camera in state.cameras.values()), ROOT) if state else ROOT

    def _poll_group_status(self) -> GroupStatus:
        self._supervisor.restart_exited_servers()
        group = next(group for group in self._fleet.status().groups if group.name == DEFAULT_GROUP)
        self._event_log.handle_group_status(group, self._download_graph)
        return group

    def _download_graph(self, expert: Expert) -> None:
        self.graphs[expert.hash] = self._hub.object_store.get_object(MODELS, expert.hash)


def _run_phases(
    monitor: _ScenarioMonitor,
    event_log: EventLog,
    devices: list[SimulatedDevice],
    day_expert: Expert,
    target_frame_count: int,
) -> Expert:
    """Switch each of the two `devices` to night, then the first back to day. Return the night expert."""
    first_device, second_device = devices
    monitor.wait_until("the devices' first results", lambda: first_device.history and second_device.history)
    monitor.extend_phase()

    day_domains = {ROOT, day_expert.domain[:1], monitor.get_domain(first_device)[:1]}
    first_device.lighting = "night"
    event_log.log_event(first_device.name, "scene", "changes to night")
    monitor.wait_until("the night domain assignment", lambda: monitor.get_domain(first_device)[:1] not in day_domains)
    night_domain = monitor.get_domain(first_device)[:1]

    def find_night_expert() -> Expert | None:
        """Return the night expert once a retraining attempt has used at least `target_frame_count` frames."""
        full_attempts = (
            attempt
            for attempt in monitor.group.attempts
            if attempt.domain == night_domain and attempt.frames >= target_frame_count
        )
        if (attempt := next(full_attempts, None)) and not any(rollout.is_active for rollout in monitor.group.rollouts):
            if expert := next((expert for expert in monitor.group.experts if expert.domain == night_domain), None):
                return expert
            if attempt.outcome in ("rejected", "failed"):
                raise AcclimateError(f"retraining did not improve on the day expert for this footage: {attempt.detail}")
        return None

    monitor.wait_until(
        "the night expert",
        lambda: (expert := find_night_expert()) and first_device.is_serving(expert.hash),
        TRAINING_TIMEOUT_S,
    )
    night_expert = find_night_expert()
    assert night_expert
    monitor.extend_phase()

    second_device.lighting = "night"
    event_log.log_event(second_device.name, "scene", "changes to night")
    monitor.wait_until(f"{second_device.name} to switch", lambda: monitor.is_served_by(second_device, night_expert))
    event_log.log_event(
        second_device.name,
        "reuse",
        f"recognized night locally, and serves the expert trained on {first_device.name}'s frames",
    )
    monitor.extend_phase()

    first_device.lighting = "day"
    event_log.log_event(first_device.name, "scene", "changes to day")
    monitor.wait_until(f"{first_device.name} to switch back", lambda: monitor.is_served_by(first_device, day_expert))
    monitor.extend_phase()
    return night_expert

"""Record and print the demo's events, derived from the MQTT traffic and the hub's status."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from acclimate.transport.codec import ReceivedMessage
from schemas.api import GroupStatus
from schemas.domain import format_domain
from schemas.manifest import Expert
from schemas.messages import Alarm, DomainAssignment, FrameLabels, RetrainingJob, RetrainingQueues, StateReport

EVENT_COLORS = {"alarm": "red", "assignment": "yellow", "retraining": "magenta", "download": "cyan", "switch": "green"}
LOGGED_MESSAGE_TYPES = (Alarm, DomainAssignment, FrameLabels, StateReport, RetrainingQueues)
LABELS_PER_EVENT = 24


@dataclass(frozen=True)
class Event:
    timestamp_s: float
    actor: str
    event_type: str
    text: str


class EventLog:
    def __init__(self, to_stderr: bool) -> None:
        self.start_time_s = time.monotonic()
        self.events: list[Event] = []
        self.experts: dict[str, Expert] = {}
        self._console = Console(file=sys.stderr if to_stderr else sys.stdout, highlight=False, soft_wrap=True)
        self._logged_alarm_ids: set[str] = set()
        self._assigned_alarm_ids: set[str] = set()
        self._device_states: dict[str, StateReport] = {}
        self._label_counts: Counter[str] = Counter()
        self._teacher_version: int | None = None
        self._running_job: RetrainingJob | None = None
        self._last_attempt_end_s: float | None = None

    def log_event(self, actor: str, event_type: str, text: str) -> None:
        self.events.append(Event(time.monotonic(), actor, event_type, text))
        minutes, seconds = divmod(time.monotonic() - self.start_time_s, 60)
        prefix = f"{minutes:2.0f}:{seconds:04.1f}  {actor:6}"
        style = EVENT_COLORS.get(event_type, "bold")
        self._console.print(Text.assemble((prefix, "dim"), (f"{event_type:11}", style), text))

    def print_heading(self, text: str) -> None:
        self._console.print(Text(text, "bold"))

    def format_model_name(self, model_hash: str) -> str:
        expert = self.experts.get(model_hash)
        return f"the {format_domain(expert.domain)} expert {model_hash[:8]}" if expert else "the embedding model"

    def handle_group_status(self, group: GroupStatus, on_new_expert: Callable[[Expert], None]) -> None:
        """Call `on_new_expert` once for each expert of `group`, and log its new teacher and retraining attempts."""
        for expert in (rollout.expert for rollout in group.rollouts):
            if expert.hash not in self.experts:
                self.experts[expert.hash] = expert
                on_new_expert(expert)
        if group.teacher and group.teacher.version != self._teacher_version:
            self._teacher_version = group.teacher.version
            self.log_event("hub", "teacher", f"fitted to the {group.teacher.frames} daytime frames and their labels")
        if self._last_attempt_end_s is None:  # The initial training is already logged.
            self._last_attempt_end_s = group.attempts[-1].ended
        for attempt in group.attempts:
            if attempt.ended > self._last_attempt_end_s:
                self._last_attempt_end_s = attempt.ended
                self.log_event("hub", attempt.outcome, f"a {format_domain(attempt.domain)} expert: {attempt.detail}")

    def handle_message(self, received: ReceivedMessage) -> None:
        device = received.owner
        match message := received.message:
            case Alarm() if message.id not in self._logged_alarm_ids:
                self._logged_alarm_ids.add(message.id)
                is_novel = message.reason == "novel"
                text = "no known domain matches" if is_novel else f"suspected shift to {format_domain(message.domain)}"
                self.log_event(device, "alarm", text)
            case DomainAssignment() if message.alarm not in self._assigned_alarm_ids and message.domain is not None:
                self._assigned_alarm_ids.add(message.alarm)
                domain_name = format_domain(message.domain) if message.domain else "an undetermined domain"
                self.log_event("hub", "assignment", f"{device} is in {domain_name}")
            case FrameLabels():
                self._label_counts[device] += 1
                if self._label_counts[device] % LABELS_PER_EVENT == 0:
                    text = f"the teacher has labeled {self._label_counts[device]} frames from {device}"
                    self.log_event("hub", "labels", text)
            case RetrainingQueues():
                if (job := message.running) and job != self._running_job:
                    text = f"{format_domain(job.domain)} on {job.frames} frames, from the {job.queue} queue"
                    self.log_event("hub", "retraining", text)
                self._running_job = job
            case StateReport():
                self._log_state_changes(device, self._device_states.get(device), message)
                self._device_states[device] = message

    def _format_download_size(self, model_hash: str, previous_state: StateReport | None) -> str:
        if model_hash not in self.experts:
            return ""
        bundle = self.experts[model_hash].bundle
        patches = [
            delta.patch for delta in bundle.deltas if previous_state and delta.base.sha256 in previous_state.held
        ]
        return f" (a delta of {patches[0].size / 1e6:.1f} MB)" if patches else f" ({bundle.graph.size / 1e6:.1f} MB)"

    def _log_state_changes(self, device: str, previous_state: StateReport | None, state: StateReport) -> None:
        for model_hash in set(state.held) - set(previous_state.held if previous_state else ()):
            size = self._format_download_size(model_hash, previous_state)
            self.log_event(device, "download", f"{self.format_model_name(model_hash)} is verified and warmed up{size}")
        for name, camera in state.cameras.items():
            previous_expert = (
                previous_state.cameras[name].expert if previous_state and name in previous_state.cameras else None
            )
            if camera.expert and camera.expert != previous_expert:
                event_type = "switch" if previous_expert else "serving"
                self.log_event(device, event_type, self.format_model_name(camera.expert))

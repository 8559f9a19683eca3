"""Count false alarms on looped video clips, and track the domain through slow fades to night and back.

The real selection policy, embedding model, labeler and taxonomy are connected in memory and run on the video's clock.
The experts are stubs, because only the selection among them is measured. Night is simulated.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from acclimate.inference.embeddings import EmbeddingModel
from acclimate.media import images
from acclimate.media.video import VideoReader
from acclimate.utils.filesystem import describe_blob
from benchmarks.data import HUB_SETTINGS, BenchmarkData, filter_by_time, load_embedding_graph
from cloud_hub.labeling.jobs import classify_domain
from cloud_hub.storage.taxonomy import fit_taxonomy, is_outdated
from deploy.demo.night_filter import simulate_night
from edge_agent.models.selection_policy import SelectionPolicy
from edge_agent.pipeline.engine import EMBEDDING_INTERVAL_S
from edge_agent.pipeline.frame_sampler import ALARM_FRAME_COUNT, ALARM_FRAME_INTERVAL_S
from schemas.domain import ROOT, Domain, format_domain
from schemas.manifest import Expert, Manifest, ModelBundle, ModelSpec
from schemas.messages import DomainAssignment
from schemas.taxonomy import Taxonomy

CLIP_FILES = {"car_park": "car-detection.mp4", "highway": "solidWhiteRight.mp4"}
STEADY_DURATION_S = 600
FADE_DURATION_S = 2400
FADE_LEVEL_COUNT = 40
ASSIGNMENT_DELAY_S = 5
KNOWN_FRAME_COUNT = 1000


@dataclass
class PlaybackResult:
    """The events of one playback. Both lists hold pairs of a timestamp in seconds and a domain."""

    alarm_count: int = 0
    switch_count: int = 0
    assignments: list[tuple[float, Domain]] = field(default_factory=list)
    domain_history: list[tuple[float, Domain]] = field(default_factory=list)

    def find_dusk_minute(self) -> float | None:
        """Return the minute at which the camera first entered the night domain."""
        minutes = (round(timestamp_s / 60, 1) for timestamp_s, domain in self.domain_history if domain == ("night",))
        return next(minutes, None)

    def find_dawn_minute(self) -> float | None:
        """Return the minute of the fade back to day from which the camera stayed in the day domain."""
        timestamp_s, domain = self.domain_history[-1]
        if domain == ("day",) and timestamp_s > FADE_DURATION_S:
            return round((timestamp_s - FADE_DURATION_S) / 60, 1)
        return None


class LoopedClip:
    """A video that repeats indefinitely. `darkness` ranges from 0 (unchanged) to 1 (simulated night)."""

    def __init__(self, video: VideoReader, embedding_model: EmbeddingModel) -> None:
        self.fps = video.fps
        self._frames = [images.scale_image(frame, 512 / frame.shape[1]) for _, frame in video.iter_frames()]
        self._embed_frame = cache(lambda index, fade_level: embedding_model(self._render_frame(index, fade_level)))

    def compute_embedding(self, timestamp_s: float, darkness: float) -> np.ndarray:
        return self._embed_frame(*self._locate_frame(timestamp_s, darkness))

    def encode_frame(self, timestamp_s: float, darkness: float) -> bytes:
        return images.encode_jpeg(self._render_frame(*self._locate_frame(timestamp_s, darkness)))

    def _locate_frame(self, timestamp_s: float, darkness: float) -> tuple[int, int]:
        """Return the frame index and the fade level."""
        return round(timestamp_s * self.fps) % len(self._frames), round(darkness * FADE_LEVEL_COUNT)

    def _render_frame(self, index: int, fade_level: int) -> images.Image:
        frame = self._frames[index]
        return simulate_night(frame, fade_level / FADE_LEVEL_COUNT, index) if fade_level else frame


def play_clip(
    clip: LoopedClip,
    embedding_model: EmbeddingModel,
    known_embeddings: dict[Domain, np.ndarray],
    duration_s: float,
    get_darkness: Callable[[float], float],
) -> PlaybackResult:
    """Feed `clip` to a selection policy, and answer each alarm as the hub would, `ASSIGNMENT_DELAY_S` later."""
    embeddings_by_domain = dict(known_embeddings)
    embedding_model_blob = describe_blob(b"embedding model")

    def refit_taxonomy(previous_taxonomy: Taxonomy | None) -> Taxonomy:
        dimension_names = "time", "weather", "location"
        return fit_taxonomy(previous_taxonomy, embeddings_by_domain, 0, dimension_names, embedding_model_blob.sha256)

    spec = ModelSpec(task="detect", classes=("car",), width=640, height=352)
    expert_domains = [*known_embeddings, ROOT] if len(known_embeddings) > 1 else list(known_embeddings)
    experts = tuple(
        Expert(domain=domain, bundle=ModelBundle(graph=describe_blob(repr(domain).encode()), spec=spec))
        for domain in expert_domains
    )
    policy = SelectionPolicy("boot", len(experts), ALARM_FRAME_COUNT, {})
    policy.manifest = Manifest(device="camera", serial=1, probe=embedding_model_blob, experts=experts)
    policy.set_taxonomy(refit_taxonomy(None))
    for expert in experts:
        policy.add_loaded_expert(expert)

    result = PlaybackResult()
    serving_expert = None
    pending_alarm = None  # The unanswered alarm and its timestamp.
    step_s = np.ceil(EMBEDDING_INTERVAL_S * clip.fps) / clip.fps
    for timestamp_s in np.arange(0, duration_s, step_s).tolist():
        embedding = clip.compute_embedding(timestamp_s, get_darkness(timestamp_s))
        if alarm := policy.process_embedding("main", embedding, timestamp_s):
            result.alarm_count += 1
            pending_alarm = alarm, timestamp_s
        if pending_alarm and timestamp_s >= pending_alarm[1] + ASSIGNMENT_DELAY_S:
            alarm, alarm_timestamp_s = pending_alarm
            pending_alarm = None
            jpegs = [
                clip.encode_frame(alarm_timestamp_s - index * ALARM_FRAME_INTERVAL_S, get_darkness(alarm_timestamp_s))
                for index in range(ALARM_FRAME_COUNT)
            ]
            assigned_domain = classify_domain(HUB_SETTINGS.labeller, jpegs, HUB_SETTINGS.dimensions)
            result.assignments.append((round(alarm_timestamp_s), assigned_domain))
            alarm_embeddings = (embedding_model(images.decode_image(jpeg)) for jpeg in jpegs)
            embeddings_by_domain[assigned_domain] = np.array(
                [*embeddings_by_domain.get(assigned_domain, ()), *alarm_embeddings]
            )
            frame_counts = {domain: len(embeddings) for domain, embeddings in embeddings_by_domain.items()}
            if is_outdated(policy.taxonomy, frame_counts):
                policy.set_taxonomy(refit_taxonomy(policy.taxonomy))
            policy.handle_domain_assignment(DomainAssignment(alarm=alarm.id, camera="main", domain=assigned_domain))
        selected_expert = policy.select_expert("main")
        result.switch_count += serving_expert not in (None, selected_expert)
        serving_expert = selected_expert
        time_of_day = policy.get_domain("main")[:1]
        if not result.domain_history or result.domain_history[-1][1] != time_of_day:
            result.domain_history.append((round(timestamp_s, 1), time_of_day))
    for title, events in ("assignments", result.assignments), ("domains", result.domain_history):
        descriptions = (f"{timestamp_s:.0f} s {format_domain(domain[:1])}" for timestamp_s, domain in events)
        print(f"  {title}:", ", ".join(descriptions), flush=True)
    return result


def run(data: BenchmarkData) -> dict[str, object]:
    embedding_model = EmbeddingModel(load_embedding_graph())

    def compute_embeddings(time_of_day: str) -> np.ndarray:
        dataset = filter_by_time(data.train, time_of_day)
        return np.array([embedding_model(dataset.load_item(item)[0]) for item in dataset.items[:KNOWN_FRAME_COUNT]])

    def get_fade_darkness(timestamp_s: float) -> float:
        return 1 - abs(timestamp_s / FADE_DURATION_S - 1)

    day_embeddings = compute_embeddings("daytime")
    night_embeddings = compute_embeddings("night")
    scenarios: dict[str, dict[Domain, np.ndarray]] = {
        "night_new": {("day",): day_embeddings},
        "night_known": {("day",): day_embeddings, ("night",): night_embeddings},
    }
    results: dict[str, object] = {"simulated": "night, the clock and the link"}
    for clip_name, file_name in CLIP_FILES.items():
        clip = LoopedClip(VideoReader(data.directory / "video" / file_name), embedding_model)
        for scenario_name, known_embeddings in scenarios.items():
            print(clip_name, scenario_name)
            steady_result = play_clip(clip, embedding_model, known_embeddings, STEADY_DURATION_S, lambda _: 0)
            fade_result = play_clip(clip, embedding_model, known_embeddings, 2 * FADE_DURATION_S, get_fade_darkness)
            scenario_results = {
                "steady_alarms": steady_result.alarm_count,
                "steady_switches": steady_result.switch_count,
                "dusk_caught_min": fade_result.find_dusk_minute(),
                "dawn_caught_min": fade_result.find_dawn_minute(),
                "fade_alarms": fade_result.alarm_count,
                "fade_domain_changes": len(fade_result.domain_history) - 1,
            }
            results |= {f"{clip_name}_{scenario_name}_{key}": value for key, value in scenario_results.items()}
    return results

"""Metrics that compare adaptation methods, computed from device traces."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from benchmarks.simulation.clock import FPS
from benchmarks.simulation.environment import SimulationEnvironment
from benchmarks.simulation.method import DeviceTrace
from benchmarks.simulation.scenes import DAY
from schemas.domain import Domain

# A device's index in the list of traces, and a range of its frame indices.
FrameSpan = tuple[int, range]


def iter_shift_spans(traces: Sequence[DeviceTrace]) -> Iterator[FrameSpan]:
    """Yield the span from each shift to the next shift, or to the end of the drive."""
    for device_index, trace in enumerate(traces):
        scenes = [frame.image.scene for frame in trace.frames]
        onsets = [index for index in range(1, len(scenes)) if scenes[index] != scenes[index - 1]]
        yield from ((device_index, range(*bounds)) for bounds in pairwise([*onsets, len(scenes)]))


def find_first_switch(trace: DeviceTrace, frame_range: range) -> int | None:
    """Return the first index in `frame_range` whose model differs from the one served just before the range."""
    models = trace.served_models
    return next((index for index in frame_range if models[index] != models[frame_range[0] - 1]), None)


def find_recovery_spans(traces_by_method: Mapping[str, Sequence[DeviceTrace]]) -> list[FrameSpan]:
    """Return the spans from each shift until the slowest method has switched models, or until the next shift."""
    spans = []
    for device_index, frame_range in iter_shift_spans(next(iter(traces_by_method.values()))):
        switch_indices = [
            find_first_switch(traces[device_index], frame_range) or frame_range.stop
            for traces in traces_by_method.values()
        ]
        spans.append((device_index, range(frame_range.start, max(switch_indices))))
    return spans


def compute_accuracy(
    environment: SimulationEnvironment, traces: Sequence[DeviceTrace], spans: Sequence[FrameSpan]
) -> np.ndarray:
    """Return the mean over `spans` of the serving model's test score in the true scene, then its bootstrap means."""
    frame_counts = Counter(
        (traces[device_index].served_models[frame_index], traces[device_index].frames[frame_index].image.scene)
        for device_index, frame_range in spans
        for frame_index in frame_range
    )
    total_scores = sum(
        frame_count * environment.get_test_scores(model, scene) for (model, scene), frame_count in frame_counts.items()
    )
    return total_scores / frame_counts.total()


def compute_median(values: Sequence[float]) -> float | None:
    """Return the median rounded to one decimal, or None if `values` is empty."""
    return round(statistics.median(values), 1) if values else None


def compute_response_delays(traces: Sequence[DeviceTrace]) -> list[float]:
    """Return the MOCHA paper's response delays: seconds from detecting a shift to the first model switch, if any."""
    delays_s = []
    for device_index, frame_range in iter_shift_spans(traces):
        trace = traces[device_index]
        detections_s = (
            timestamp_s
            for timestamp_s in trace.detection_timestamps_s
            if frame_range.start <= round(timestamp_s * FPS) < frame_range.stop
        )
        detection_s = next(detections_s, None)
        if detection_s is not None and (
            switch_index := find_first_switch(trace, range(round(detection_s * FPS), frame_range.stop))
        ):
            delays_s.append(switch_index / FPS - detection_s)
    return delays_s


def compute_time_to_half_gain(
    environment: SimulationEnvironment, traces: Sequence[DeviceTrace], scene: Domain
) -> float:
    """Return the seconds with any device in `scene` until one there gains half as much as the scene's oracle does."""
    day_score = environment.get_test_scores(environment.get_oracle(DAY), scene)[0]
    oracle_score = environment.get_test_scores(environment.get_oracle(scene), scene)[0]
    target_score = (day_score + oracle_score) / 2
    frame_count = 0
    for index in range(len(traces[0].frames)):
        models_in_scene = [trace.served_models[index] for trace in traces if trace.frames[index].image.scene == scene]
        if any(environment.get_test_scores(model, scene)[0] >= target_score for model in models_in_scene):
            break
        frame_count += bool(models_in_scene)
    return frame_count / FPS


def compute_loss_ratio(losses: np.ndarray, baseline_losses: np.ndarray) -> float | None:
    """Return the ratio of the losses, or None unless the baseline's exceeds the width of its 95% bootstrap interval."""
    lower_bound, upper_bound = np.percentile(baseline_losses[1:], [2.5, 97.5])
    return round(float(losses[0] / baseline_losses[0]), 2) if baseline_losses[0] > upper_bound - lower_bound else None

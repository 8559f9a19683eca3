"""The demo's report: accuracy before and after retraining, a plot of accuracy over time, and sample frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure

from acclimate.inference.predictor import Predictor
from acclimate.media.images import Image, scale_image
from acclimate.tasks.detect import get_box_array
from acclimate.tasks.score import Score
from deploy.demo.event_log import EventLog
from deploy.demo.scenario import ScenarioResult
from deploy.demo.scenario_data import LIGHTING_CONDITIONS, Lighting, ScenarioData
from schemas.outputs import Annotation

SAMPLE_COUNT = 4
DISPLAY_GAMMA = 0.55
BOX_COLORS_BGR = (0, 230, 255), (255, 200, 0), (120, 255, 120), (255, 120, 255), (60, 130, 255), (255, 255, 255)
MARKER_COLORS = {"alarm": "#d1495b", "assignment": "#e09f3e", "retraining": "#8f5bb5", "switch": "#2a9d5c"}


@dataclass(frozen=True)
class Report:
    metric: str
    scores: dict[tuple[str, Lighting], Score]  # by expert hash and lighting
    output_paths: list[Path]


def write_report(
    scenario_data: ScenarioData, result: ScenarioResult, event_log: EventLog, output_directory: Path
) -> Report:
    """Score each served expert on the held-out frames, and write accuracy.png and frames.png to `output_directory`."""
    spec = result.day_expert.bundle.spec
    served_pairs = {(record.expert_hash, record.lighting) for device in result.devices for record in device.history}
    predictors = {expert_hash: Predictor(result.graphs[expert_hash], spec) for expert_hash, _ in served_pairs}
    held_out_images = {
        lighting: [
            scenario_data.load_image(item, lighting, 10**6 + index)
            for index, item in enumerate(scenario_data.held_out_items[lighting])
        ]
        for lighting in LIGHTING_CONDITIONS
    }
    scores = {
        (expert_hash, lighting): predictors[expert_hash].task.compute_score(
            predictors[expert_hash].collect_frame_stats(
                zip(held_out_images[lighting], result.ground_truth[lighting], strict=True)
            )
        )
        for expert_hash, lighting in served_pairs
    }
    metric = (
        "mAP50 on the footage's labels"
        if scenario_data.has_labels
        else "mAP50 agreement with the teacher's daylight labels"
    )
    report = Report(metric, scores, [output_directory / "accuracy.png", output_directory / "frames.png"])
    _plot_accuracy(report, scenario_data, result, event_log).savefig(report.output_paths[0], dpi=130)
    before, after = (predictors[expert.hash] for expert in (result.day_expert, result.night_expert))
    night_frames = list(zip(held_out_images["night"], result.ground_truth["night"], strict=True))
    rows = [
        [
            _draw_predictions(image, before, "before: the day expert (image brightened for display)"),
            _draw_predictions(image, after, "after: the night expert (the frames with the largest gain)"),
        ]
        for image in _select_sample_images(night_frames, before, after)
    ]
    report.output_paths[1].write_bytes(cv2.imencode(".png", np.vstack([np.hstack(row) for row in rows]))[1].tobytes())
    return report


def _select_sample_images(
    frames: Sequence[tuple[Image, Annotation]], before: Predictor, after: Predictor
) -> list[Image]:
    """Divide `frames` into SAMPLE_COUNT ranges, and return the image of each on which `after` gains the most."""

    def count_net_hits(predictor: Predictor, index: int) -> int:
        image, ground_truth = frames[index]
        stats = predictor.task.compute_frame_stats(predictor.task.select_confident(predictor(image)), ground_truth)
        return sum(2 * int(is_hit.sum()) - len(is_hit) for _, is_hit, _ in stats.values())

    index_ranges = np.array_split(np.arange(len(frames)), min(SAMPLE_COUNT, len(frames)))
    best_indices = (
        max(indices.tolist(), key=lambda index: count_net_hits(after, index) - count_net_hits(before, index))
        for indices in index_ranges
    )
    return [frames[index][0] for index in best_indices]


def _draw_predictions(image: Image, predictor: Predictor, title: str) -> Image:
    image = scale_image(image, 640 / image.shape[1])
    canvas = (255 * (image / 255) ** DISPLAY_GAMMA).astype(np.uint8)
    output = predictor.task.select_confident(predictor(image))
    for (left, top, right, bottom), name in zip(get_box_array(output).astype(int).tolist(), output.names, strict=True):
        color = BOX_COLORS_BGR[predictor.spec.classes.index(name) % len(BOX_COLORS_BGR)]
        cv2.rectangle(canvas, (left, top), (right, bottom), color, 2)
        cv2.putText(canvas, name, (left, max(10, top - 3)), cv2.FONT_HERSHEY_SIMPLEX, 0.4, color, 1, cv2.LINE_AA)
    canvas = cv2.copyMakeBorder(canvas, 24, 2, 2, 2, cv2.BORDER_CONSTANT, value=(255, 255, 255))
    return cv2.putText(canvas, title, (6, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)


def _plot_accuracy(report: Report, scenario_data: ScenarioData, result: ScenarioResult, event_log: EventLog) -> Figure:
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    subplots = figure.subplots(len(result.devices), sharex=True, sharey=True)
    for axes, device in zip(subplots, result.devices, strict=True):
        transform = axes.get_xaxis_transform()
        times_s = [record.timestamp_s - event_log.start_time_s for record in device.history]
        night_mask = [record.lighting == "night" for record in device.history]
        accuracies = [100 * report.scores[record.expert_hash, record.lighting].overall for record in device.history]
        axes.fill_between(
            times_s, 0, 1, where=night_mask, step="post", color="#dfe3ee", transform=transform, label="night"
        )
        axes.step(times_s, accuracies, "k", where="post", lw=2)
        for event_type, color in MARKER_COLORS.items():
            device_events = (
                event
                for event in event_log.events
                if event.event_type == event_type
                and (device.name in event.actor + event.text or event_type == "retraining")
            )
            event_times_s = [event.timestamp_s - event_log.start_time_s for event in device_events]
            axes.vlines(event_times_s, 0, 1, color, lw=1, transform=transform, label=event_type)
        axes.set_ylabel(device.name)
    figure.axes[0].set_ylim(0, 115 * max(score.overall for score in report.scores.values()) or 1)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), ncols=5, loc="outside lower center", frameon=False)
    figure.axes[-1].set_xlabel("seconds")
    figure.suptitle(
        f"{report.metric}, on held-out frames" + (" (simulated night)" if scenario_data.is_night_simulated else "")
    )
    return figure

"""Selects the frames of one camera to upload, and measures accuracy from the labels that the hub returns."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from acclimate import tasks
from acclimate.media.images import Image, shrink_to_frame_size
from schemas.domain import Domain
from schemas.manifest import Accuracy
from schemas.messages import CameraFault, FrameLabels, FrameRequest
from schemas.outputs import Output

ALARM_FRAME_COUNT = 4
ALARM_FRAME_INTERVAL_S = 0.75
MAX_ALARM_FRAME_AGE_S = 2.6  # Older frames may predate the shift.
MAX_UNLABELED_FRAMES = 256
MAX_SCORED_FRAMES = 32

# The camera's domain and the hash of the expert that serves it.
ServingKey = tuple[Domain, str]


@dataclass(frozen=True)
class Prediction:
    """An expert's output for one frame. Equality ignores the output and compares only how it was produced.

    `decode_output(min_score)` can also return the low-score outputs, which accuracy measurement requires.
    """

    task: tasks.Task
    output: Output = field(compare=False)
    serving_key: ServingKey
    adapter: str | None = None
    fault: CameraFault | None = None
    decode_output: Callable[[float], Output] | None = field(default=None, compare=False)


Sample = tuple[Image, Prediction]


def _downscale_sample(image: Image, prediction: Prediction) -> Sample:
    """Downscale `image` for upload, and rescale the unfiltered output of `prediction` to match."""
    small_image, scale = shrink_to_frame_size(image)
    output = prediction.decode_output(0) if prediction.decode_output else prediction.output
    return small_image, replace(prediction, output=prediction.task.rescale_output(output, scale), decode_output=None)


@dataclass
class _SampleBatch:
    request: FrameRequest
    samples: list[Sample] = field(default_factory=list)
    next_sample_s: float = -float("inf")


class FrameSampler:
    """`make_sample` converts each selected frame for upload. No other code in this class reads the image."""

    def __init__(self, make_sample: Callable[[Image, Prediction], Sample] = _downscale_sample) -> None:
        self._make_sample = make_sample
        self._recent_samples: deque[tuple[float, Sample]] = deque(maxlen=ALARM_FRAME_COUNT)
        self._next_recent_sample_s = -float("inf")
        self._alarm_id = ""
        self._alarm_samples: list[Sample] = []
        self._current_batch: _SampleBatch | None = None
        self._ready_batches: list[_SampleBatch] = []
        self._unlabeled_predictions: dict[tuple[str, int], Prediction] = {}
        # Each entry is (prediction, frame statistics, label source, time at which the labels arrived).
        self._scored_frames: deque[tuple[Prediction, Any, str, float]] = deque(maxlen=MAX_SCORED_FRAMES)

    def add_frame(self, image: Image, prediction: Prediction, timestamp_s: float, is_stable: bool) -> bool:
        """Sample a frame, and return whether a batch is ready. A batch has stable frames of one top-level domain."""
        if prediction.fault:
            return bool(self._ready_batches)
        if timestamp_s >= self._next_recent_sample_s:
            self._recent_samples.append((timestamp_s, self._make_sample(image, prediction)))
            self._next_recent_sample_s = (
                max(self._next_recent_sample_s, timestamp_s - ALARM_FRAME_INTERVAL_S / 2) + ALARM_FRAME_INTERVAL_S
            )
        batch = self._current_batch
        if batch and is_stable and timestamp_s >= batch.next_sample_s:
            if batch.samples and batch.samples[0][1].serving_key[0][:1] != prediction.serving_key[0][:1]:
                batch.samples.clear()
            batch.samples.append(self._make_sample(image, prediction))
            batch.next_sample_s = timestamp_s + batch.request.spacing_s
            if len(batch.samples) == batch.request.count:
                self._ready_batches.append(batch)
                self._current_batch = None
        return bool(self._ready_batches)

    def retain_alarm_frames(self, alarm_id: str, timestamp_s: float) -> None:
        """Retain the frames that raised an alarm, so that the hub labels the scene that its embedding describes."""
        self._alarm_id = alarm_id
        self._scored_frames.clear()  # The scores of the previous scene would hide a loss of accuracy in the new one.
        self._alarm_samples = [
            sample for sampled_s, sample in self._recent_samples if timestamp_s - sampled_s <= MAX_ALARM_FRAME_AGE_S
        ]

    def handle_frame_request(self, request: FrameRequest) -> None:
        if request.alarm is None:
            # A request can expire before a slow camera fills its batch, so the samples move to the next request.
            previous_samples = self._current_batch.samples[: request.count - 1] if self._current_batch else []
            self._current_batch = _SampleBatch(request, previous_samples)
        elif request.alarm == self._alarm_id and self._alarm_samples:
            samples = [self._alarm_samples[index % len(self._alarm_samples)] for index in range(request.count)]
            self._ready_batches.append(_SampleBatch(request, samples))

    def pop_ready_frames(self) -> list[tuple[FrameRequest, int, Domain, Image]]:
        """Remove and return the frames to upload as (request, index in the batch, domain at capture time, image)."""
        frames = []
        for batch in self._ready_batches:
            for index, (image, prediction) in enumerate(batch.samples):
                frames.append((batch.request, index, prediction.serving_key[0], image))
                self._unlabeled_predictions[batch.request.id, index] = prediction
        self._ready_batches.clear()
        self._unlabeled_predictions = dict(list(self._unlabeled_predictions.items())[-MAX_UNLABELED_FRAMES:])
        return frames

    def handle_labels(self, labels: FrameLabels, now_s: float) -> None:
        if prediction := self._unlabeled_predictions.pop((labels.request, labels.index), None):
            frame_stats = prediction.task.compute_frame_stats(prediction.output, labels.annotation)
            self._scored_frames.append((prediction, frame_stats, labels.annotation.source, now_s))

    def measure_accuracy(self, serving_key: ServingKey, now_s: float) -> tuple[Accuracy | None, float | None]:
        """Return the accuracy of the live predictions for `serving_key`, and its age in seconds.

        The predictions were made before the frames were uploaded, so the expert had not been trained on them.
        """
        entries = [entry for entry in self._scored_frames if entry[0].serving_key == serving_key]
        if not entries:
            return None, None
        prediction, _, label_source, last_labeled_s = entries[-1]
        frame_stats = [stats for _, stats, _, _ in entries]
        accuracy = tasks.measure_accuracy(prediction.task, frame_stats, label_source)
        return accuracy, now_s - last_labeled_s if accuracy else None

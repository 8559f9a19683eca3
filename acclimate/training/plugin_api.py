"""The plug-in API for training a user's own architecture."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from acclimate.media import images
from acclimate.media.images import Image
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation

# Each stratum is a sampling weight and a sequence of (JPEG, labels) pairs.
Strata = Sequence[tuple[float, Sequence[tuple[bytes, Annotation]]]]


@dataclass(frozen=True)
class TrainingJob:
    """One training job, which a trainer receives as `work`.

    Attributes:
        spec: The model's task and input size. `spec.classes` is in the order of the model's outputs.
        strata: The labeled frames, in groups with sampling weights.
        steps: The number of optimizer steps to run.
        progress: A callback that takes the completed fraction, from 0 to 1.
        max_duration_s: The time after which the job should end, even with fewer steps. A trainer may ignore it.
    """

    spec: ModelSpec
    strata: Strata
    steps: int
    progress: Callable[[float], None] = lambda fraction: None
    max_duration_s: float = math.inf

    def sample_jpegs(self, rng: np.random.Generator) -> Iterator[tuple[bytes, Annotation]]:
        """Yield (JPEG, labels) pairs indefinitely, choosing each stratum in proportion to its weight."""
        weights = np.array([weight for weight, _ in self.strata], float)
        while True:
            stratum = self.strata[rng.choice(len(self.strata), p=weights / weights.sum())][1]
            yield stratum[int(rng.integers(len(stratum)))]

    def frames(self, random: np.random.Generator | None = None) -> Iterator[tuple[Image, Annotation]]:
        """Sample the domain's frames, mixed with replayed frames from the user's data set.

        Args:
            random: The random generator to sample with. The default has seed 0.

        Returns:
            An infinite iterator of (BGR image, labels) pairs.
        """
        jpegs = self.sample_jpegs(random or np.random.default_rng(0))
        return ((images.decode_image(jpeg), ground_truth) for jpeg, ground_truth in jpegs)


class Trainer(Protocol):
    """The interface of a trainer module or object. The trainer defines the format of its weights."""

    def train(self, weights: bytes, work: TrainingJob) -> bytes:
        """Continue training from `weights`.

        Args:
            weights: The user's file for the first job, and the result of an earlier call afterward.
            work: The frames, step count and progress callback. A class outside a frame's `labels.known` may be present
                but unlabeled, so it must not be treated as absent from that frame.

        Returns:
            The new weights.
        """

    def export(self, weights: bytes) -> bytes:
        """Export `weights` to ONNX.

        Args:
            weights: The user's file, or a result of `train`.

        Returns:
            An ONNX file that `acclimate push` would accept.
        """

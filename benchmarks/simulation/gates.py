"""Builds the hub's gate from cached predictions."""

from collections.abc import Sequence
from functools import cache

from acclimate.inference.gate import Gate, GateFrames
from acclimate.media.photometry import restyle_jpegs
from benchmarks.simulation.environment import LazyModel, SimulationEnvironment
from benchmarks.simulation.scenes import DAY, SceneImage
from cloud_hub.retraining.sampling import MAX_RESTYLED_GATE_FRAMES
from schemas.domain import Domain
from schemas.outputs import Output


def build_gate(
    environment: SimulationEnvironment,
    models: tuple[LazyModel, LazyModel],
    images: Sequence[SceneImage],
    restyled_scene: Domain | None = None,
    is_user_labeled: bool = False,
) -> Gate:
    """Compare `models`, the incumbent and the candidate, on `images` from `stream` or `pool` splits.

    With `restyled_scene`, the user's held-out daytime frames in that scene's lighting are evidence too.
    """
    samples = environment.build_samples(images)
    if not is_user_labeled:
        samples = [(jpeg, labels.model_copy(update={"source": "the teacher"})) for jpeg, labels in samples]
    restyled_images = _restyle_day_images(environment, restyled_scene) if restyled_scene else ()
    restyled_samples = [(image.jpeg, image.ground_truth) for image in restyled_images]

    def predict_outputs(model: LazyModel) -> list[Sequence[Output]]:
        outputs = [environment.predict_image(model, image) for image in images]
        restyled_outputs = list(environment.predict_images(model, restyled_images).values())
        return [outputs, (), restyled_outputs] if is_user_labeled else [(), outputs, restyled_outputs]

    frames = GateFrames(samples, (), restyled_samples) if is_user_labeled else GateFrames((), samples, restyled_samples)
    return Gate.from_outputs(environment.spec, frames, *map(predict_outputs, models))


@cache
def _restyle_day_images(environment: SimulationEnvironment, scene: Domain) -> tuple[SceneImage, ...]:
    images = environment.scenes[DAY].stream[:MAX_RESTYLED_GATE_FRAMES]
    jpegs = restyle_jpegs([image.jpeg for image in images], environment.list_style_jpegs(scene))
    return tuple(SceneImage(scene, jpeg, image.ground_truth) for jpeg, image in zip(jpegs, images, strict=True))

"""Score the decisions of the real gate and rollout logic against true labels, with 100 devices on a virtual clock."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from acclimate.inference.model_comparison import MIN_TEACHER_FRAMES
from acclimate.utils.filesystem import describe_blob
from benchmarks import candidates
from benchmarks.data import HUB_SETTINGS
from benchmarks.simulation.environment import LazyModel, SimulationEnvironment
from benchmarks.simulation.gates import build_gate
from benchmarks.simulation.scenes import DAY, NIGHT, SceneImage
from benchmarks.simulation.teachers import build_fitted_environment
from cloud_hub.retraining.sampling import MAX_HELD_OUT_FRAMES
from cloud_hub.rollouts.state_machine import RolloutStateMachine, TargetDevice
from schemas.manifest import Expert, ModelBundle
from schemas.rollouts import Rollout

DEVICE_COUNT = 100
GOOD_MODEL_COUNT = 20
TEACHER_SEED_COUNT = 3


def shuffle_night_images(environment: SimulationEnvironment, seed: int) -> list[SceneImage]:
    images = [*environment.scenes[NIGHT].stream, *environment.scenes[NIGHT].pool]
    return [images[index] for index in np.random.default_rng(seed).permutation(len(images))[:MAX_HELD_OUT_FRAMES]]


def simulate_rollout(
    environment: SimulationEnvironment, model: LazyModel, labeling_s: float | None, seed: int
) -> tuple[str, float]:
    """Push `model` over the night oracle. Return the final stage, and the fraction of devices that ever received it.

    The teacher labels a frame every `labeling_s`. If that is None, the hub starts with the user's labels of all frames.
    """
    images = shuffle_night_images(environment, seed)
    models = environment.get_oracle(NIGHT), model
    bundle = ModelBundle(graph=describe_blob(model.trained_model.graph), spec=environment.spec)
    rollout = Rollout(group="g", expert=Expert(domain=NIGHT, bundle=bundle), stage="checking", detail="new", started=0)
    state_machine = RolloutStateMachine(rollout, HUB_SETTINGS.rollout, 0)
    batch_size = HUB_SETTINGS.pool.batch_frames
    reached_devices = set()
    now_s = 0
    while state_machine.rollout.is_active and not state_machine.rollout.needs_operator:
        frame_count = min(
            len(images), int(now_s / labeling_s) // batch_size * batch_size if labeling_s else len(images)
        )
        if state_machine.should_score(frame_count, len(images)):
            restyled_scene = NIGHT if labeling_s and frame_count else None
            gate = build_gate(environment, models, images[:frame_count], restyled_scene, not labeling_s)
            state_machine.handle_comparison(gate.check_non_inferiority(), frame_count, now_s)
        devices = [
            TargetDevice(f"d{index}", new_latency_ms=10 if f"d{index}" in reached_devices else None, old_latency_ms=10)
            for index in range(DEVICE_COUNT)
        ]
        state_machine.step(devices, now_s)
        reached_devices = reached_devices.union(*state_machine.rollout.waves)
        now_s += 1
    print(model.key[1:4], seed, state_machine.rollout.stage, state_machine.rollout.evidence, flush=True)
    return state_machine.rollout.stage, len(reached_devices) / DEVICE_COUNT


def measure_published_share(environment: SimulationEnvironment, models: Sequence[LazyModel]) -> float:
    """Return the fraction of `models` that would replace the day oracle unattended, if the hub had trained them."""
    results = [
        build_gate(
            environment,
            (environment.get_oracle(DAY), model),
            shuffle_night_images(environment, seed)[:MIN_TEACHER_FRAMES],
            NIGHT,
        ).check_improvement()
        for model in models
        for seed in range(TEACHER_SEED_COUNT)
    ]
    return round(
        float(np.mean([result.outcome == "published" and not result.approval_reason for result in results])), 2
    )


def measure_rollouts(environment: SimulationEnvironment) -> dict[str, object]:
    day_oracle, night_oracle = map(environment.get_oracle, (DAY, NIGHT))
    harmless_models = candidates.generate_harmless_models(environment)
    good_models = list(
        islice(
            (model for model in harmless_models if candidates.is_good_model(environment, model, night_oracle)),
            GOOD_MODEL_COUNT,
        )
    )
    defective_models = list(candidates.generate_defective_models(environment))
    bad_models = [model for model in defective_models if candidates.is_bad_model(environment, model, night_oracle)]
    teacher_environment, teacher_labeling_s = build_fitted_environment(environment)
    trials = {
        "your_labels": (environment, None, 1),
        "teacher": (teacher_environment, teacher_labeling_s, TEACHER_SEED_COUNT),
    }
    results: dict[str, object] = {"good_models": len(good_models), "bad_models": len(bad_models)}
    for name, (trial_environment, labeling_s, seed_count) in trials.items():
        good_rollouts, bad_rollouts = (
            [
                simulate_rollout(trial_environment, model, labeling_s, seed)
                for model in models
                for seed in range(seed_count)
            ]
            for models in (good_models, bad_models)
        )
        results[f"good_push_share_{name}"] = round(float(np.mean([stage == "done" for stage, _ in good_rollouts])), 2)
        results[f"bad_push_share_{name}"] = round(float(np.mean([stage == "done" for stage, _ in bad_rollouts])), 2)
        results[f"bad_push_reach_{name}"] = max(device_fraction for _, device_fraction in bad_rollouts)
    for kind, is_of_kind, models in (
        ("good", candidates.is_good_model, good_models),
        ("bad", candidates.is_bad_model, defective_models),
    ):
        selected_models = [model for model in models if is_of_kind(environment, model, day_oracle)]
        results[f"{kind}_retraining_models"] = len(selected_models)
        results[f"{kind}_retraining_share"] = measure_published_share(teacher_environment, selected_models)
    return results | {
        "bad_push_reach": max(results[f"bad_push_reach_{name}"] for name in trials),
        "good_push_share": min(results[f"good_push_share_{name}"] for name in trials),
    }

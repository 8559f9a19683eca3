"""Measure the recall of shift detection, and the cost of a drive with no shift. The clock and link are simulated."""

from collections.abc import Callable, Mapping, Sequence
from itertools import permutations

import numpy as np

from acclimate.datasets.dataset import DatasetItem
from acclimate.utils.filesystem import describe_blob
from benchmarks.data import HUB_SETTINGS, BenchmarkData
from benchmarks.simulation.acclimate_method import AcclimateMethod
from benchmarks.simulation.baselines import WINDOW_DURATION_S
from benchmarks.simulation.clock import generate_frames
from benchmarks.simulation.costs import measure_costs
from benchmarks.simulation.environment import SimulationEnvironment
from benchmarks.simulation.method import SimulationConfig
from benchmarks.simulation.mocha import Mocha, compute_novelty_scores
from benchmarks.simulation.scenes import (
    DAY,
    NIGHT,
    SCENE_BY_TIME_OF_DAY,
    TWILIGHT,
    SceneImage,
    flatten_rides,
    group_rides_by_scene,
    load_test_stream_scenes,
)
from cloud_hub.storage.taxonomy import fit_taxonomy
from edge_agent.shift.detector import ShiftDetector
from schemas.domain import Domain

EMBEDDINGS_PER_S = 10
PRE_SHIFT_DURATION_S = 20
DETECTION_DEADLINE_S = 5
TRIAL_COUNT = 300
STEADY_DURATION_S = 3600
STEADY_SEED_COUNT = 2
KNOWN_FRAME_COUNT = 1000
WEATHER_VALUES = {"clear": "dry", "partly cloudy": "dry", "overcast": "dry", "rainy": "rainy", "snowy": "snowy"}
LOCATION_VALUES = {"city street": "city", "highway": "highway", "residential": "residential"}
ImagesByScene = Mapping[Domain, Sequence[SceneImage]]


def measure_detection_delays(
    known_images: ImagesByScene, stream_images: ImagesByScene, shifts: Sequence[tuple[Domain, Domain]]
) -> np.ndarray:
    """Return, for each trial, the seconds until the detector enters the new domain or suspects a novel one."""
    embeddings_by_domain = {
        domain: np.array([image.embedding for image in domain_images[:KNOWN_FRAME_COUNT]])
        for domain, domain_images in known_images.items()
    }
    taxonomy = fit_taxonomy(None, embeddings_by_domain, 0, (), describe_blob(b"embedding model").sha256)
    delays_s = np.full(TRIAL_COUNT, np.inf)
    for trial_index in range(TRIAL_COUNT):
        old_domain, new_domain = shifts[trial_index % len(shifts)]
        segments = [(old_domain, PRE_SHIFT_DURATION_S), (new_domain, WINDOW_DURATION_S)]
        detector = ShiftDetector(taxonomy)
        for frame_index, frame in enumerate(generate_frames(stream_images, segments, trial_index, EMBEDDINGS_PER_S)):
            detector.process_embedding(frame.embedding, frame_index / EMBEDDINGS_PER_S)
            suspected_shift = detector.get_suspected_shift()
            if frame_index < PRE_SHIFT_DURATION_S * EMBEDDINGS_PER_S:
                if suspected_shift:
                    detector.assign_domain(suspected_shift, old_domain)
            elif detector.domain == new_domain or (suspected_shift and suspected_shift.reason == "novel"):
                delays_s[trial_index] = frame_index / EMBEDDINGS_PER_S - PRE_SHIFT_DURATION_S
                break
    return delays_s


def measure_recall(data: BenchmarkData) -> dict[str, float]:
    def group_images(get_scene: Callable[[DatasetItem], Domain | None]) -> tuple[ImagesByScene, ImagesByScene]:
        train_images, test_images = (
            {scene: flatten_rides(rides) for scene, rides in group_rides_by_scene(dataset, get_scene).items()}
            for dataset in (data.train, data.test)
        )
        return train_images, test_images

    def measure_daytime_delays(attribute: str, domain_values: Mapping[str, str]) -> np.ndarray:
        """Measure the shifts of `attribute` by day. `domain_values` maps the dataset's values to the taxonomy's."""

        def get_scene(item: DatasetItem) -> Domain | None:
            value = domain_values.get(item.attributes.get(attribute))
            return (*DAY, value) if value and SCENE_BY_TIME_OF_DAY.get(item.attributes.get("time")) == DAY else None

        train_images, test_images = group_images(get_scene)
        return measure_detection_delays(train_images, test_images, list(permutations(test_images, 2)))

    train_images, test_images = group_images(lambda item: SCENE_BY_TIME_OF_DAY.get(item.attributes.get("time")))
    day_night_images = {DAY: train_images[DAY], NIGHT: train_images[NIGHT]}
    twilight_shifts = [shift for shift in permutations(train_images, 2) if TWILIGHT in shift]
    delays_by_key = {
        "recall": measure_detection_delays(day_night_images, test_images, [(DAY, NIGHT), (NIGHT, DAY)]),
        "recall_first_night": measure_detection_delays({DAY: train_images[DAY]}, test_images, [(DAY, NIGHT)]),
        "recall_twilight": measure_detection_delays(train_images, test_images, twilight_shifts),
        "recall_weather": measure_daytime_delays("weather", WEATHER_VALUES),
        "recall_location": measure_daytime_delays("location", LOCATION_VALUES),
    }
    deadlines_by_suffix = {"": DETECTION_DEADLINE_S, "_in_30_s": WINDOW_DURATION_S}
    return {
        f"{key}{suffix}": round(float(np.mean(delays_s < deadline_s)), 3)
        for key, delays_s in delays_by_key.items()
        for suffix, deadline_s in deadlines_by_suffix.items()
    }


def measure_mocha_recall(environment: SimulationEnvironment) -> float:
    """Return the recall of MOCHA's alarm rule at the end of the first complete window after a shift."""
    stream_images = environment.stream_images
    is_detected = []
    for old_scene, new_scene in (DAY, NIGHT), (NIGHT, DAY):
        scores = compute_novelty_scores(environment, environment.get_oracle(old_scene), tuple(stream_images[new_scene]))
        segments = [(new_scene, WINDOW_DURATION_S)]
        is_detected += [
            sum(scores[frame.image] for frame in generate_frames(stream_images, segments, seed)) > 0
            for seed in range(TRIAL_COUNT // 2)
        ]
    return round(float(np.mean(is_detected)), 3)


def run(data: BenchmarkData) -> dict[str, object]:
    environment = SimulationEnvironment(*load_test_stream_scenes(data))
    costs = measure_costs(data, environment, NIGHT, None)
    config = SimulationConfig(environment, costs, [DAY, NIGHT], len(HUB_SETTINGS.dimensions))
    scene_results = {}
    wrong_expert_fractions = []
    uploaded_bytes_by_method = {"acclimate": [], "mocha": []}
    for scene, other_scene in (DAY, NIGHT), (NIGHT, DAY):
        for seed in range(STEADY_SEED_COUNT):
            drives = [generate_frames(environment.stream_images, [(scene, STEADY_DURATION_S)], seed)]
            (acclimate_trace,) = AcclimateMethod(config, drives, use_tuning=False, use_retraining=False).run()
            mocha = Mocha(config, drives, frames_per_window=10, min_image_count=None, lora=None, initial_scene=scene)
            (mocha_trace,) = mocha.run()
            is_wrong_expert = [model.scene == other_scene for model in acclimate_trace.served_models]
            wrong_expert_fractions.append(np.mean(is_wrong_expert))
            uploaded_bytes_by_method["acclimate"].append(acclimate_trace.uploaded_bytes)
            uploaded_bytes_by_method["mocha"].append(mocha_trace.uploaded_bytes)
        scene_fraction = float(np.mean(wrong_expert_fractions[-STEADY_SEED_COUNT:]))
        scene_results[f"wrong_expert_share_{scene[0]}"] = round(scene_fraction, 4)
    acclimate_mb_per_hour, mocha_mb_per_hour = (
        float(np.mean(byte_counts)) / 1e6 * 3600 / STEADY_DURATION_S
        for byte_counts in uploaded_bytes_by_method.values()
    )
    return (
        measure_recall(data)
        | scene_results
        | {
            "mocha_recall_in_30_s": measure_mocha_recall(environment),
            "wrong_expert_share": round(float(np.mean(wrong_expert_fractions)), 4),
            "false_upload_mb_per_hour": round(acclimate_mb_per_hour, 2),
            "mocha_false_upload_mb_per_hour": round(mocha_mb_per_hour, 2),
            "false_upload_ratio": round(acclimate_mb_per_hour / mocha_mb_per_hour, 3) if mocha_mb_per_hour else None,
            "simulated": "the clock and the link",
        }
    )

"""Re-implementations of the methods that MOCHA is compared with. Every simplification is in their favor."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchmarks.simulation.clock import (
    FPS,
    FifoWorker,
    SimulatedFrame,
    compute_transfer_s,
    count_distinct_images,
    find_most_common_scene,
)
from benchmarks.simulation.environment import INCREMENTAL_JOB_STEPS, LazyModel
from benchmarks.simulation.method import Drives, Method, SimulationConfig
from benchmarks.simulation.scenes import DAY
from schemas.domain import Domain

WINDOW_DURATION_S = 30
RECENT_FRAME_COUNT = 4  # This many frames at the end of a window determine the camera's current domain.


class NoAdaptation(Method):
    def serve_frame(self, device_index: int, frame: SimulatedFrame) -> LazyModel:
        return self.environment.get_oracle(DAY)


class Generalist(Method):
    def serve_frame(self, device_index: int, frame: SimulatedFrame) -> LazyModel:
        return self.environment.get_generalist()


class Oracle(Method):
    """Serves the offline expert with the highest test score in each scene, from the scene's first frame."""

    def __init__(self, config: SimulationConfig, drives: Drives) -> None:
        super().__init__(config, drives)
        environment = self.environment
        experts = [environment.get_oracle(scene) for scene in environment.scenes]
        self._best_experts = {
            scene: max(experts, key=lambda expert: environment.get_test_scores(expert, scene)[0])
            for scene in environment.scenes
        }

    def serve_frame(self, device_index: int, frame: SimulatedFrame) -> LazyModel:
        return self._best_experts[frame.image.scene]


class WindowedMethod(Method):
    """Samples `frames_per_window` frames in each window and acts at the window's end.

    Models are downloaded in full, not as deltas. The devices' windows are staggered.
    """

    def __init__(self, config: SimulationConfig, drives: Drives, frames_per_window: int) -> None:
        super().__init__(config, drives)
        self.labeling_worker = FifoWorker(self.clock)
        self.training_worker = FifoWorker(self.clock)
        self.serving_models = [self.environment.get_oracle(DAY)] * len(drives)
        self.target_models = list(self.serving_models)  # The last model sent to each device, which may be in transit.
        self._sample_stride = round(WINDOW_DURATION_S * FPS / frames_per_window)
        self._window_frames = [[] for _ in drives]

    def serve_frame(self, device_index: int, frame: SimulatedFrame) -> LazyModel:
        window_offset = device_index * WINDOW_DURATION_S * FPS // len(self.traces)
        frame_index = len(self.traces[device_index].served_models) + window_offset
        remaining_count = -(frame_index + 1) % (WINDOW_DURATION_S * FPS)
        if remaining_count % self._sample_stride == 0:
            self._window_frames[device_index].append(frame)
            self.handle_sample(device_index, frame)
        if not remaining_count:
            frames = self._window_frames[device_index]
            self._window_frames[device_index] = []
            self.handle_window(device_index, frames)
        return self.serving_models[device_index]

    def handle_sample(self, device_index: int, frame: SimulatedFrame) -> None:
        """Upload and label `frame` without waiting for the end of the window."""
        self.traces[device_index].uploaded_bytes += frame.image.upload_bytes
        self.labeling_worker.submit_job(self.costs.labeling_s, lambda: None)

    def handle_window(self, device_index: int, frames: list[SimulatedFrame]) -> None:
        raise NotImplementedError

    def deploy_model(
        self, device_index: int, model: LazyModel, is_cached: bool = False, job_start_s: float | None = None
    ) -> None:
        """Serve `model` once it is downloaded and loaded, unless another model is deployed in the meantime."""

        def activate_model() -> None:
            if self.target_models[device_index] == model:
                self.serving_models[device_index] = model
                if job_start_s is not None:
                    self.traces[device_index].retraining_durations_s.append(self.clock.now_s - job_start_s)

        if model != self.target_models[device_index]:
            self.target_models[device_index] = model
            download_s = 0 if is_cached else compute_transfer_s(len(model.trained_model.graph))
            self.clock.call_later(self.costs.model_load_s + download_s, activate_model)

    def submit_training_job(self, steps: int, on_finished: Callable[[float], None]) -> None:
        """Queue a training job. `on_finished` receives the time at which the job started."""
        duration_s = self.config.compute_job_duration_s(steps)
        self.training_worker.submit_job(duration_s, lambda: on_finished(self.clock.now_s - duration_s))


class Ekya(WindowedMethod):
    """Retrains each device's own model on its latest frames, and never reuses a model.

    Its profiling is free and exact here, so it runs no job that would not improve the model. A job on daytime frames
    returns the day oracle.
    """

    def __init__(self, config: SimulationConfig, drives: Drives, frames_per_window: int) -> None:
        super().__init__(config, drives, frames_per_window)
        self._segment_frames: list[list[SimulatedFrame]] = [[] for _ in drives]
        self._training_devices: set[int] = set()

    def handle_window(self, device_index: int, frames: list[SimulatedFrame]) -> None:
        scene = frames[-1].image.scene
        segment_frames = self._segment_frames[device_index]
        if segment_frames and segment_frames[-1].image.scene != scene:
            segment_frames.clear()
            self.traces[device_index].detection_timestamps_s.append(self.clock.now_s)
        segment_frames += [frame for frame in frames if frame.image.scene == scene]
        image_count = count_distinct_images(segment_frames)
        if device_index in self._training_devices or image_count < min(INCREMENTAL_JOB_STEPS) / 2:
            return
        environment = self.environment
        old_model = self.serving_models[device_index]
        new_model = (
            environment.get_oracle(DAY) if scene == DAY else environment.get_incremental_model(scene, image_count)
        )
        if new_model.scene != old_model.scene or new_model.retraining_steps > old_model.retraining_steps:

            def finish_job(job_start_s: float) -> None:
                self._training_devices.remove(device_index)
                self.deploy_model(device_index, new_model, job_start_s=job_start_s)

            self._training_devices.add(device_index)
            completed_steps = old_model.retraining_steps if old_model.scene == scene else 0
            steps = max(min(INCREMENTAL_JOB_STEPS.values()), new_model.retraining_steps - completed_steps)
            self.submit_training_job(steps, finish_job)


class Recl(WindowedMethod):
    """Selects a model from the zoo by each window's labeled frames, and continually retrains on the fleet's frames.

    Its gating network is free here and always proposes the best model, because every model gets the safety check. That
    check switches models only for a relative gain of `switch_margin`. Frames are assigned to jobs by their true scene.
    """

    def __init__(self, config: SimulationConfig, drives: Drives, frames_per_window: int, switch_margin: float) -> None:
        super().__init__(config, drives, frames_per_window)
        self._switch_margin = switch_margin
        self._model_zoo = {scene: self.environment.get_oracle(scene) for scene in config.known_scenes}
        self._pools: dict[Domain, list[SimulatedFrame]] = defaultdict(list)
        self._training_scenes: set[Domain] = set()

    def handle_window(self, device_index: int, frames: list[SimulatedFrame]) -> None:
        self.traces[device_index].detection_timestamps_s.append(self.clock.now_s)
        self.labeling_worker.submit_job(0, partial(self._handle_labeled_window, device_index, frames))

    def _handle_labeled_window(self, device_index: int, frames: list[SimulatedFrame]) -> None:
        recent_images = [frame.image for frame in frames[len(frames) // 2 :]]
        serving_model = self.serving_models[device_index]

        def score_model(model: LazyModel) -> float:
            score = self.environment.task.compute_score(self.environment.get_frame_stats(model, recent_images)).overall
            return score * (1 + self._switch_margin * (model.scene == serving_model.scene))

        self.deploy_model(device_index, max(self._model_zoo.values(), key=score_model))
        for frame in frames:
            self._pools[frame.image.scene].append(frame)
        for scene, pool in self._pools.items():
            is_trainable = scene not in (*self.config.known_scenes, *self._training_scenes)
            if is_trainable and count_distinct_images(pool) >= min(INCREMENTAL_JOB_STEPS) * 0.75:
                new_model = self.environment.get_incremental_model(scene, count_distinct_images(pool))
                completed_steps = self._model_zoo[scene].retraining_steps if scene in self._model_zoo else 0
                if new_model.retraining_steps > completed_steps:
                    self._training_scenes.add(scene)
                    steps = new_model.retraining_steps - completed_steps
                    self.submit_training_job(steps, partial(self._finish_job, scene, new_model))

    def _finish_job(self, scene: Domain, model: LazyModel, job_start_s: float) -> None:
        self._training_scenes.remove(scene)
        self._model_zoo[scene] = model
        for device_index, trace in enumerate(self.traces):
            if trace.frames[len(trace.served_models) - 1].image.scene == scene:
                self.deploy_model(device_index, model, job_start_s=job_start_s)


@dataclass(eq=False)
class Cluster:
    embeddings: list[np.ndarray]
    model: LazyModel | None = None
    frames: list[SimulatedFrame] = field(default_factory=list)
    is_job_submitted: bool = False


class Odin(WindowedMethod):
    """Embeds each window in the cloud and deploys the model of the nearest cluster by L2 distance.

    A window outside the nearest cluster's radius starts a new cluster. The radius is `radius_percentile` of the
    distances within the pretraining splits. Acclimate's embedding model replaces ODIN's autoencoder.
    """

    def __init__(
        self,
        config: SimulationConfig,
        drives: Drives,
        frames_per_window: int,
        min_image_count: int,
        radius_percentile: float,
    ) -> None:
        super().__init__(config, drives, frames_per_window)
        self._min_image_count = min_image_count
        self._clusters = []
        distances = []
        for scene in config.known_scenes:
            embeddings = np.array([image.embedding for image in self.environment.scenes[scene].pretraining[:400]])
            self._clusters.append(Cluster([embeddings.mean(0)], self.environment.get_oracle(scene)))
            usable_count = len(embeddings) // RECENT_FRAME_COUNT * RECENT_FRAME_COUNT
            window_means = embeddings[:usable_count].reshape(-1, RECENT_FRAME_COUNT, embeddings.shape[1]).mean(1)
            distances += np.linalg.norm(window_means - embeddings.mean(0), axis=1).tolist()
        self._cluster_radius = np.percentile(distances, radius_percentile)
        self._device_clusters = [self._clusters[0]] * len(drives)

    def handle_sample(self, device_index: int, frame: SimulatedFrame) -> None:
        self.traces[device_index].uploaded_bytes += frame.image.upload_bytes

    def handle_window(self, device_index: int, frames: list[SimulatedFrame]) -> None:
        window_embedding = np.mean([frame.embedding for frame in frames[-RECENT_FRAME_COUNT:]], 0)

        def compute_distance(cluster: Cluster) -> float:
            return float(np.linalg.norm(np.mean(cluster.embeddings, 0) - window_embedding))

        cluster = min(self._clusters, key=compute_distance)
        if compute_distance(cluster) > self._cluster_radius:
            cluster = Cluster([])
            self._clusters.append(cluster)
        if cluster is not self._device_clusters[device_index]:
            self.traces[device_index].detection_timestamps_s.append(self.clock.now_s)
        self._device_clusters[device_index] = cluster
        if not cluster.model:
            cluster.embeddings.append(window_embedding)
            cluster.frames += frames
            self.labeling_worker.submit_job(self.costs.labeling_s * len(frames), partial(self._train_if_ready, cluster))
        trained_clusters = (candidate for candidate in self._clusters if candidate.model)
        self.deploy_model(device_index, min(trained_clusters, key=compute_distance).model)

    def _train_if_ready(self, cluster: Cluster) -> None:
        if not cluster.is_job_submitted and count_distinct_images(cluster.frames) >= self._min_image_count:
            cluster.is_job_submitted = True
            scene = find_most_common_scene(cluster.frames)
            model = (
                self.environment.get_oracle(scene)
                if scene in self.config.known_scenes
                else self.environment.get_single_job_model(scene, self._min_image_count)
            )

            def finish_job(job_start_s: float) -> None:
                cluster.model = model
                for device_index, device_cluster in enumerate(self._device_clusters):
                    if device_cluster is cluster:
                        self.deploy_model(device_index, model, job_start_s=job_start_s)

            self.submit_training_job(max(model.retraining_steps, min(INCREMENTAL_JOB_STEPS.values())), finish_job)

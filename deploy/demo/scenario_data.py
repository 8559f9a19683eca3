"""The demo's frames: real day and night frames if the footage has both, and otherwise simulated night."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from acclimate.datasets import read_dataset
from acclimate.datasets.dataset import Dataset, DatasetItem
from acclimate.errors import AcclimateError
from acclimate.media.images import Image
from cloud_hub.labeling.service import sample_evenly
from cloud_hub.settings import HubSettings
from deploy.demo.night_filter import add_rain, simulate_night
from deploy.demo.sample_video import VIDEO_CLASSES, VIDEO_NAME, fetch_sample_video

Lighting = Literal["day", "night"]
LIGHTING_CONDITIONS: tuple[Lighting, ...] = ("day", "night")
LIGHTING_BY_ATTRIBUTE: dict[str, Lighting] = {"day": "day", "daytime": "day", "night": "night"}
FPS = 2
MIN_DAY_FRAMES = 100
MIN_FRAMES_FOR_REAL_NIGHT = 300  # for each lighting condition
MAX_HELD_OUT_FRAMES = 100
MAX_TRAINING_FRAMES = 2000
DAY_CAMERA_FRAME_COUNT = 60
GAP_FRAME_COUNT = 5  # Unused frames separate the held-out frames from their near-duplicates.
SEGMENT_COUNT = 5


@dataclass(frozen=True)
class ScenarioData:
    """Devices receive `camera_items`. `held_out_items` are for scoring only: no device or training job gets them."""

    description: str
    training_dataset: Dataset
    camera_items: dict[Lighting, Sequence[DatasetItem]]
    held_out_items: dict[Lighting, Sequence[DatasetItem]]
    is_night_simulated: bool

    @property
    def has_labels(self) -> bool:
        return self.training_dataset.items[0].labels is not None

    @property
    def input_size(self) -> int:
        return 640 if self.has_labels else 352

    @property
    def training_steps(self) -> int:
        return 880 if self.has_labels else 90

    def apply_demo_settings(self, settings: HubSettings) -> None:
        """Reduce the frame and step counts in `settings`, so that the demo finishes in minutes on two cores."""
        settings.rollout.soak_s = 2
        if self.has_labels:
            settings.training.target_frames = 144
            settings.teacher.fit_frames = 250
        else:
            settings.training.min_frames = settings.training.target_frames = 64
            settings.training.min_steps = 60
            settings.training.steps_per_frame = 2
            settings.teacher.side = 480
            settings.teacher.fit_frames = 15
            settings.pool.spacing_s = 0

    def load_image(self, item: DatasetItem, lighting: Lighting, seed: int) -> Image:
        image = self.training_dataset.load_item(item)[0]
        is_darkened = self.is_night_simulated and lighting == "night"
        # Darkness alone would not show the loop, because lighting augmentation prepares the day expert for it.
        return add_rain(simulate_night(image, seed=seed), seed) if is_darkened else image

    def render_frame(self, lighting: Lighting, frame_index: int) -> Image:
        """Return a camera frame: a time-lapse if night is simulated, otherwise one slowly panned image per second."""
        items = self.camera_items[lighting]
        if self.is_night_simulated:
            return self.load_image(items[round(frame_index * len(items) / 11.3) % len(items)], lighting, frame_index)
        image = self.load_image(items[frame_index // FPS % len(items)], lighting, frame_index)
        pan_offset = 2 * (frame_index % FPS)
        return image[:, pan_offset : image.shape[1] - 2 * FPS + pan_offset]


def load_scenario_data(footage: Path | None) -> ScenarioData:
    """Split `footage`, or by default the sample video, into training, camera and held-out frames."""
    name = str(footage or f"{VIDEO_NAME} from OpenCV's samples")
    dataset = read_dataset(footage or fetch_sample_video(), classes=() if footage else VIDEO_CLASSES, max_fps=30)
    items_by_lighting = {
        lighting: [item for item in dataset.items if _get_lighting(item) == lighting]
        for lighting in LIGHTING_CONDITIONS
    }
    if min(map(len, items_by_lighting.values())) >= MIN_FRAMES_FOR_REAL_NIGHT:
        day_items, night_items = (
            items_by_lighting[lighting][: -MAX_HELD_OUT_FRAMES - GAP_FRAME_COUNT] for lighting in LIGHTING_CONDITIONS
        )
        return ScenarioData(
            f"Real day and night frames from {name}. Its time attributes are used only to order the frames.",
            replace(dataset, items=sample_evenly(day_items[:-DAY_CAMERA_FRAME_COUNT], MAX_TRAINING_FRAMES)),
            {"day": day_items[-DAY_CAMERA_FRAME_COUNT:], "night": night_items},
            {lighting: items[-MAX_HELD_OUT_FRAMES:] for lighting, items in items_by_lighting.items()},
            is_night_simulated=False,
        )
    items = items_by_lighting["day"] or dataset.items
    if len(items) < MIN_DAY_FRAMES:
        raise AcclimateError(f"the demo needs at least {MIN_DAY_FRAMES} daytime frames, but {name} has {len(items)}")
    has_labels = items[0].labels is not None
    # Hold out one range in each of SEGMENT_COUNT segments, with a gap on both sides. Positions range from 0 to 1.
    positions = [index * SEGMENT_COUNT / len(items) % 1 for index in range(len(items))]
    camera_items = [item for item, position in zip(items, positions, strict=True) if position < 0.76]
    held_out_items = [item for item, position in zip(items, positions, strict=True) if 0.84 <= position < 0.92]
    return ScenarioData(
        f"The footage is {name}. NIGHT IS SIMULATED by darkening it and adding rain.",
        replace(dataset, items=sample_evenly(camera_items, MAX_TRAINING_FRAMES if has_labels else 30)),
        dict.fromkeys(LIGHTING_CONDITIONS, camera_items),
        dict.fromkeys(LIGHTING_CONDITIONS, sample_evenly(held_out_items, MAX_HELD_OUT_FRAMES if has_labels else 15)),
        is_night_simulated=True,
    )


def _get_lighting(item: DatasetItem) -> Lighting | None:
    time_of_day = item.attributes.get("time", item.attributes.get("timeofday"))
    return LIGHTING_BY_ATTRIBUTE.get(str(time_of_day).strip().casefold())

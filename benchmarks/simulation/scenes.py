"""Dataset images, grouped into scenes (ground-truth domains) by the dataset's own attributes."""

import csv
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, zip_longest

import numpy as np

from acclimate.datasets.dataset import Dataset, DatasetItem
from acclimate.datasets.directory_formats import MaskFile
from acclimate.inference.embeddings import EmbeddingModel
from acclimate.media.images import Image, decode_image, encode_jpeg, resize_image
from acclimate.utils.filesystem import describe_blob
from benchmarks.data import HUB_SETTINGS, BenchmarkData, hash_source, load_embedding_graph, load_or_compute
from schemas.domain import Domain
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Classification

DAY = ("day",)
TWILIGHT = ("twilight",)
NIGHT = ("night",)
SCENE_BY_TIME_OF_DAY = {"daytime": DAY, "twilight": TWILIGHT, "night": NIGHT}
PAN_STEP_COUNT = 5
PAN_WIDTH_FRACTION = 0.03
STREAM_IMAGE_COUNT = 130
POOL_IMAGE_COUNT = 200
TEST_IMAGE_COUNT = 250
CROP_CLASSES = ("car", "person", "traffic light", "traffic sign", "truck")
MIN_BOX_SIDE = 16
CROP_SCALE = 1.4
CAMVID_CLASSES = (
    "sky",
    "building",
    "pole",
    "road",
    "pavement",
    "tree",
    "sign",
    "fence",
    "car",
    "pedestrian",
    "bicyclist",
)


@cache
def load_embedding_model() -> EmbeddingModel:
    return EmbeddingModel(load_embedding_graph())


@cache
def load_siglip_labeler():
    from cloud_hub.labeling.siglip import SiglipLabeler

    return SiglipLabeler(HUB_SETTINGS.labeller.model)


@dataclass(eq=False)
class SceneImage:
    """A dataset image with its scene and its ground truth."""

    scene: Domain
    jpeg: bytes
    ground_truth: Annotation

    @cached_property
    def hash(self) -> str:
        return describe_blob(self.jpeg).sha256

    @property
    def pixels(self) -> Image:
        return decode_image(self.jpeg)

    @cached_property
    def pan_embeddings(self) -> np.ndarray:
        """One embedding for each step of a slow pan."""
        embedding_model = load_embedding_model()
        return np.array(
            [embedding_model(pan_image(self.pixels, step / PAN_STEP_COUNT)) for step in range(PAN_STEP_COUNT)]
        )

    @cached_property
    def embedding(self) -> np.ndarray:
        return load_embedding_model()(self.pixels)

    @cached_property
    def logits(self) -> list[np.ndarray]:
        """The labeler's logits for each taxonomy dimension."""
        source_hash = hash_source("cloud_hub/labeling/siglip.py")
        key = "logits", source_hash, HUB_SETTINGS.labeller, HUB_SETTINGS.dimensions, self.hash
        return load_or_compute(
            key, lambda: load_siglip_labeler().compute_logits([self.pixels], HUB_SETTINGS.dimensions)
        )

    @cached_property
    def upload_bytes(self) -> int:
        return len(encode_jpeg(self.pixels))


def pan_image(image: Image, progress: float) -> Image:
    """Crop `image` to a window that moves from left to right as `progress` goes from 0 to 1."""
    margin = round(PAN_WIDTH_FRACTION * image.shape[1])
    left = round(progress * margin)
    return image[:, left : image.shape[1] - margin + left]


@dataclass(frozen=True)
class SceneSplits:
    """The images of one scene. No BDD100K ride is in two splits."""

    pretraining: Sequence[SceneImage]  # The training data of the scene's initial expert, if it has one.
    pool: Sequence[SceneImage]  # Substitutes for the frames that devices upload, so that runs can share training jobs.
    stream: Sequence[SceneImage]  # The camera input, from which the held-out frames also come.
    test: Sequence[SceneImage]


def group_rides_by_scene(
    dataset: Dataset, get_scene: Callable[[DatasetItem], Domain | None]
) -> dict[Domain, list[list[SceneImage]]]:
    """Return each scene's rides in a fixed pseudorandom order. A file name's first 8 characters identify its ride."""
    rides_by_scene = defaultdict(lambda: defaultdict(list))
    for item in sorted(dataset.items, key=lambda item: zlib.crc32(item.source.name[:8].encode())):
        if scene := get_scene(item):
            example = dataset.load_item(item)[1]
            rides_by_scene[scene][item.source.name[:8]].append(SceneImage(scene, example.jpeg, example.annotation))
    return {scene: list(rides.values()) for scene, rides in sorted(rides_by_scene.items())}


def group_rides_by_time(dataset: Dataset) -> dict[Domain, list[list[SceneImage]]]:
    return group_rides_by_scene(dataset, lambda item: SCENE_BY_TIME_OF_DAY.get(item.attributes.get("time")))


def flatten_rides(rides: Iterable[Sequence[SceneImage]]) -> list[SceneImage]:
    return list(chain(*rides))


def _pop_rides(rides: list[list[SceneImage]], min_image_count: int) -> list[SceneImage]:
    """Remove rides from the front of `rides` until they total `min_image_count` images, and return those images."""
    images = []
    while rides and len(images) < min_image_count:
        images += rides.pop(0)
    return images


def _split_scenes(
    data: BenchmarkData,
    convert_images: Callable[[list[SceneImage], int], list[SceneImage]],
    test_image_count: int = TEST_IMAGE_COUNT,
) -> dict[Domain, SceneSplits]:
    """Split each scene by ride. `convert_images(images, max_count)` produces the final images of a split."""
    test_rides = group_rides_by_time(data.test)
    scenes = {}
    for scene, rides in group_rides_by_time(data.train).items():
        stream_images = _pop_rides(rides, STREAM_IMAGE_COUNT)
        pool_images = _pop_rides(rides, POOL_IMAGE_COUNT)
        pretraining_images = [] if scene == TWILIGHT else flatten_rides(rides)
        splits = (
            (pretraining_images, 10 * POOL_IMAGE_COUNT),
            (pool_images, POOL_IMAGE_COUNT),
            (stream_images, STREAM_IMAGE_COUNT),
            (flatten_rides(test_rides[scene]), test_image_count),
        )
        scenes[scene] = SceneSplits(*(convert_images(images, max_count) for images, max_count in splits))
    return scenes


def load_detection_scenes(data: BenchmarkData) -> tuple[ModelSpec, dict[Domain, SceneSplits]]:
    spec = ModelSpec(task="detect", classes=data.train.classes, width=640, height=352)
    return spec, _split_scenes(data, lambda images, max_count: images[:max_count])


def load_test_stream_scenes(data: BenchmarkData) -> tuple[ModelSpec, dict[Domain, SceneSplits]]:
    """Return the detection scenes with all test images as the `stream` split. Do not train on that split."""
    spec, scenes = load_detection_scenes(data)
    return spec, {
        scene: replace(scenes[scene], stream=flatten_rides(rides))
        for scene, rides in group_rides_by_time(data.test).items()
    }


def load_classification_scenes(data: BenchmarkData) -> tuple[ModelSpec, dict[Domain, SceneSplits]]:
    def extract_crops(images: list[SceneImage], max_count: int) -> list[SceneImage]:
        """Take object crops from the classes in round-robin order, because most would otherwise be cars."""
        objects_by_class = {class_name: [] for class_name in CROP_CLASSES}
        for image in images:
            for class_name, box in zip(image.ground_truth.output.names, image.ground_truth.output.boxes, strict=True):
                if class_name in CROP_CLASSES and max(box[2] - box[0], box[3] - box[1]) >= MIN_BOX_SIDE:
                    objects_by_class[class_name].append((image, class_name, np.reshape(box, (2, 2))))
        interleaved_objects = list(filter(None, chain(*zip_longest(*objects_by_class.values()))))
        return [_crop_object(*arguments) for arguments in interleaved_objects[:max_count]]

    spec = ModelSpec(task="classify", classes=CROP_CLASSES, width=128, height=128)
    return spec, _split_scenes(data, extract_crops, 12 * TEST_IMAGE_COUNT)


def _crop_object(image: SceneImage, class_name: str, box: np.ndarray) -> SceneImage:
    (left, top), (right, bottom) = (box.mean(0) + CROP_SCALE * (box - box.mean(0))).clip(0).astype(int)
    crop = resize_image(image.pixels[top : bottom + 1, left : right + 1], 128, 128)
    ground_truth = Annotation(output=Classification(names=[class_name], scores=[1]), known=CROP_CLASSES)
    return SceneImage(image.scene, encode_jpeg(crop, 92), ground_truth)


def load_segmentation_scenes(data: BenchmarkData) -> tuple[ModelSpec, dict[Domain, SceneSplits]]:
    """Split CamVid. The day splits come from separate drives. The only dusk drive is divided into ranges with gaps."""
    directory = data.directory / "camvid"
    images_by_drive = defaultdict(list)
    dataset = Dataset([], CAMVID_CLASSES, "segment")
    with (directory / "index.csv").open() as index_file:
        for row in csv.DictReader(index_file):
            item = DatasetItem(directory / row["image"], MaskFile(directory / row["mask"], CAMVID_CLASSES))
            example = dataset.load_item(item)[1]
            scene = DAY if row["time"] != "twilight" else TWILIGHT
            images_by_drive[row["drive"]].append(SceneImage(scene, example.jpeg, example.annotation))
    day_images = images_by_drive["0016E5"]
    dusk_images = images_by_drive["0001TP"]
    return ModelSpec(task="segment", classes=CAMVID_CLASSES, width=480, height=352), {
        DAY: SceneSplits(day_images, day_images, images_by_drive["0006R0"], images_by_drive["Seq05VD"][::2]),
        TWILIGHT: SceneSplits(dusk_images[:56], dusk_images[:56], dusk_images[61:85], dusk_images[90:]),
    }

"""Labels frames with a stored fitted teacher."""

from collections.abc import Sequence

import safetensors.torch

from acclimate.media.images import Image
from acclimate.tasks import get_task
from acclimate.training.precision import select_device
from cloud_hub.labeling.fitted.backbone import load_backbone
from cloud_hub.labeling.fitted.combination import PRETRAINED_MIN_SCORE, build_annotation, combine_predictions
from cloud_hub.labeling.fitted.heads import build_head
from cloud_hub.labeling.pretrained_teachers import load_pretrained_teacher
from cloud_hub.settings import TeacherSettings
from cloud_hub.storage.object_store import CHECKPOINTS, ObjectStore
from schemas.outputs import Annotation, Output
from schemas.teachers import FittedTeacher, TeacherComponent


class LoadedTeacher:
    """Loads and runs only the components that some class uses."""

    def __init__(self, record: FittedTeacher, settings: TeacherSettings, object_store: ObjectStore) -> None:
        self._record = record
        self._task = get_task(record.spec.task)
        self._components_by_class = {name: entry.components for name, entry in record.classes.items()}
        self._backbone = load_backbone(record.backbone)
        self._head = build_head(record.spec, self._backbone.channel_count).to(select_device())
        self._head.load_state_dict(safetensors.torch.load(object_store.get_object(CHECKPOINTS, record.checkpoint)))
        components = {component for entry in record.classes.values() for component in entry.components}
        self._pretrained = load_pretrained_teacher(record.spec.task, settings) if "pretrained" in components else None

    def label_images(self, images: Sequence[Image]) -> list[Annotation]:
        record = self._record
        input_images = [self._task.prepare_image(image, record.spec) for image in images]
        features = self._backbone.extract_features(input_images)
        annotations = []
        for image, input_image, tokens in zip(images, input_images, features, strict=True):
            predictions: dict[TeacherComponent, Output] = {
                "head": self._head.predict_output(tokens, input_image, image.shape)
            }
            if self._pretrained:
                predictions["pretrained"] = self._pretrained.label_image(
                    image, record.spec.classes, PRETRAINED_MIN_SCORE
                ).output
            output = combine_predictions(predictions, self._components_by_class)
            annotations.append(build_annotation(self._task, output, record.classes, record.name))
        return annotations

"""Teachers that run Hugging Face models."""

from typing import Any, ClassVar

import torch
from PIL import Image as Pillow
from torch.nn import functional as F
from torchvision.ops import batched_nms
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    AutoModelForObjectDetection,
    AutoModelForSemanticSegmentation,
)

from acclimate.media.images import Image, scale_image
from acclimate.tasks.segment import encode_mask
from acclimate.training.precision import select_device, use_mixed_precision
from cloud_hub.labeling.pretrained import load_pretrained
from cloud_hub.labeling.teacher import Teacher
from cloud_hub.settings import TeacherSettings
from schemas.outputs import Classification, Detections, Output


class _HuggingFaceTeacher(Teacher):
    """A subclass sets `model_class` and implements `_decode_output`."""

    model_class: ClassVar[Any]

    def __init__(self, model_name: str, settings: TeacherSettings) -> None:
        self._device = select_device()
        self._model = load_pretrained(self.model_class, model_name, "teacher").eval()
        self._model.to(self._device, memory_format=torch.channels_last)
        self._processor = load_pretrained(AutoImageProcessor, model_name, "teacher")
        super().__init__(model_name, [name for _, name in sorted(self._model.config.id2label.items())], settings)

    @torch.inference_mode()
    def _predict_output(self, image: Image, mapped_classes: list[str | None], min_score: float) -> Output:
        # A model with a fixed input size keeps that size. Other models use hub.teacher.side.
        has_dynamic_size = getattr(self._processor, "size", {}).get("longest_edge") is not None
        input_image = scale_image(image, self._settings.side / max(image.shape[:2])) if has_dynamic_size else image
        options = {"do_resize": False} if has_dynamic_size else {}
        inputs = self._processor(Pillow.fromarray(input_image[..., ::-1]), return_tensors="pt", **options)
        with use_mixed_precision(self._device):
            raw_output = self._model(**inputs.to(self._device))
        raw_output.logits = raw_output.logits.float()
        return self._decode_output(raw_output, image.shape[:2], mapped_classes, min_score)

    def _decode_output(
        self, raw_output: Any, shape: tuple[int, ...], mapped_classes: list[str | None], min_score: float
    ) -> Output:
        raise NotImplementedError


class DetectionTeacher(_HuggingFaceTeacher):
    model_class = AutoModelForObjectDetection

    def _decode_output(
        self, raw_output: Any, shape: tuple[int, ...], mapped_classes: list[str | None], min_score: float
    ) -> Output:
        raw_output.pred_boxes = raw_output.pred_boxes.float()
        detections = self._processor.post_process_object_detection(raw_output, min_score, [shape])[0]
        nms_indices = batched_nms(detections["boxes"], detections["scores"], detections["labels"], 0.6)
        class_indices = detections["labels"].tolist()
        names = {index: name for index in nms_indices.tolist() if (name := mapped_classes[class_indices[index]])}
        boxes = detections["boxes"][list(names)].cpu().double().numpy().clip(0, shape[::-1] * 2)
        scores = [round(score, 3) for score in detections["scores"][list(names)].tolist()]
        return Detections(boxes=boxes.round(1).tolist(), scores=scores, names=list(names.values()))


class ClassificationTeacher(_HuggingFaceTeacher):
    model_class = AutoModelForImageClassification

    def _decode_output(
        self, raw_output: Any, shape: tuple[int, ...], mapped_classes: list[str | None], min_score: float
    ) -> Output:
        """Return the most probable of the group's classes, or no label if none reaches the minimum score."""
        mapped_indices = [index for index, name in enumerate(mapped_classes) if name]
        mapped_probabilities = raw_output.logits[0, mapped_indices].softmax(0).tolist()
        probabilities: dict[str, float] = {}
        for index, probability in zip(mapped_indices, mapped_probabilities, strict=True):
            class_name = str(mapped_classes[index])
            probabilities[class_name] = probabilities.get(class_name, 0) + probability
        scores = {
            name: min(1, round(probability, 3))
            for name, probability in probabilities.items()
            if probability >= min_score
        }
        top_names = sorted(scores, key=lambda name: -scores[name])[:1]
        return Classification(names=top_names, scores=[scores[name] for name in top_names])


class SegmentationTeacher(_HuggingFaceTeacher):
    model_class = AutoModelForSemanticSegmentation

    def _decode_output(
        self, raw_output: Any, shape: tuple[int, ...], mapped_classes: list[str | None], min_score: float
    ) -> Output:
        logits = F.interpolate(raw_output.logits, [max(1, side // 2) for side in shape], mode="bilinear")
        return encode_mask(logits[0].argmax(0).cpu().numpy(), mapped_classes)


TEACHERS: dict[str, type[_HuggingFaceTeacher]] = {
    "detect": DetectionTeacher,
    "classify": ClassificationTeacher,
    "segment": SegmentationTeacher,
}

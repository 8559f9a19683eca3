"""YOLOv5n pretrained on COCO, run as in its own repository: a 640 by 640 input and one class per box."""

import ast
from pathlib import Path

import cv2
import numpy as np
import onnx

from acclimate.graphs.importer import convert_to_float32
from acclimate.media.images import Image
from acclimate.runtimes import OnnxRuntime
from acclimate.tasks import detect
from schemas.manifest import ModelSpec
from schemas.outputs import Detections

NMS_IOU = 0.45


class YoloDetector:
    def __init__(self, onnx_file: Path, thread_count: int, min_score: float) -> None:
        model = onnx.load(onnx_file)
        class_names = ast.literal_eval(next(entry.value for entry in model.metadata_props if entry.key == "names"))
        self.spec = ModelSpec(task="detect", classes=tuple(class_names.values()), width=640, height=640)
        self.runtime = OnnxRuntime(convert_to_float32(model).SerializeToString(), thread_count)
        self._min_score = min_score

    def __call__(self, image: Image) -> Detections:
        # Each row holds the center, the size, the objectness and the class probabilities of one box.
        rows = self.runtime(detect.prepare_image(image, self.spec))[0][0]
        rows = rows[rows[:, 4] > self._min_score].astype(float)
        class_indices = rows[:, 5:].argmax(1)
        scores = rows[:, 4] * rows[:, 5:].max(1)
        scale = detect.compute_letterbox_scale(image.shape, self.spec)
        xywh_boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]) / scale
        nms_indices = cv2.dnn.NMSBoxesBatched(
            xywh_boxes.tolist(), scores.tolist(), class_indices.tolist(), self._min_score, NMS_IOU
        )
        indices = np.asarray(nms_indices, int)[:300]
        return Detections(
            boxes=np.hstack([xywh_boxes[indices, :2], xywh_boxes[indices, :2] + xywh_boxes[indices, 2:]]).tolist(),
            scores=scores[indices].tolist(),
            names=[self.spec.classes[class_index] for class_index in class_indices[indices]],
        )

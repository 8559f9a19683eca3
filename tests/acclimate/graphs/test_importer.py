"""Importing users' ONNX files as experts."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from acclimate import AcclimateError
from acclimate.graphs.importer import import_model
from acclimate.inference import weight_deltas
from acclimate.inference.predictor import Predictor
from acclimate.media import images
from acclimate.runtimes import OnnxRuntime, conformance
from acclimate.tasks import detect
from acclimate.tasks.segment import decode_mask
from acclimate.training import model_files
from acclimate.training.lora import train_adapter
from schemas.model_options import ModelOptions
from tests.harness.sample_models import YOLO_METADATA, SampleYolo, export_onnx
from tests.harness.support import SPEC, make_annotation, make_box_image

TEST_IMAGE = conformance.make_test_image(64, 48)
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
YOLO_EXPORTERS = {
    "v8": lambda: export_onnx(SampleYolo()),
    "v5": lambda: export_onnx(SampleYolo("yolov5")),
    "old opset": lambda: export_onnx(SampleYolo(), opset=11),
    "nms on sizes": lambda: export_onnx(SampleYolo(nms="sizes")),
    "nms on corners": lambda: export_onnx(SampleYolo(nms="corners")),
    "unremovable nms": lambda: export_onnx(SampleYolo(nms="hidden")),
    "float16": lambda: convert_float_to_float16(export_onnx(SampleYolo())),
    "dynamic": lambda: export_onnx(SampleYolo(), metadata=YOLO_METADATA | {"imgsz": "[128, 128]"}, dynamic=True),
    "grayscale": lambda: export_onnx(SampleYolo(channel_count=1), (1, 1, 128, 128)),
}


def import_predictor(model, group_spec=None, **options):
    imported_model = import_model(model.SerializeToString(), ModelOptions(**options), group_spec)
    return Predictor(imported_model.graph, imported_model.spec, 1)


@pytest.mark.parametrize("export_name", YOLO_EXPORTERS)
def test_yolo_exports_detect_same_box_with_group_classes(export_name):
    predictor = import_predictor(YOLO_EXPORTERS[export_name](), SPEC)
    image, box = make_box_image(3)
    detections = detect.filter_output(predictor(images.scale_image(image, 3)), 0.5, ())
    assert predictor.spec.classes == ("car", "person") and detections.names == ["car"]
    assert np.array(detections.boxes[0]) / 3 == pytest.approx(box, abs=4.5)
    assert predictor.spec.stride == (None if export_name == "unremovable nms" else 32)


def test_external_weights_are_embedded_by_client_and_rejected_by_importer(tmp_path):
    model_bytes = export_onnx(SampleYolo()).SerializeToString()
    model_path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(model_bytes), model_path, save_as_external_data=True, location="weights")
    expected_graph = import_model(model_bytes, ModelOptions()).graph
    assert import_model(model_files.read_onnx(model_path), ModelOptions()).graph == expected_graph
    with pytest.raises(AcclimateError, match="its weights are in another file"):
        import_model(model_path.read_bytes(), ModelOptions())
    (tmp_path / "weights").unlink()
    with pytest.raises(AcclimateError, match="with its weights"):
        model_files.read_onnx(model_path)


def test_import_model_is_idempotent():
    imported_model = import_model(export_onnx(SampleYolo()).SerializeToString(), ModelOptions())
    assert import_model(imported_model.graph, ModelOptions()) == imported_model
    assert imported_model.spec.classes == ("dog", "Car", "pedestrian")


class WrappedNetwork(nn.Module):
    def __init__(self, network, preprocess=lambda x: x, postprocess=lambda x: x):
        super().__init__()
        self.network = network
        self.preprocess = preprocess
        self.postprocess = postprocess

    def forward(self, batch):
        return self.postprocess(self.network(self.preprocess(batch)))


def build_classifier(class_count=3):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, class_count)
    )


def normalize_test_image():
    return (torch.from_numpy(images.to_tensor(TEST_IMAGE)) - MEAN) / STD


@pytest.mark.parametrize(
    ("preprocess", "postprocess", "shape", "dtype", "options"),
    [
        (lambda x: x, lambda x: x, (1, 3, 48, 64), torch.float32, {"normalise": "ImageNet"}),
        (lambda x: x, lambda x: x.softmax(1), (1, 3, 48, 64), torch.float32, {"normalise": "imagenet"}),
        (
            lambda x: (x.flip(1) / 255 - MEAN) / STD,
            lambda x: x,
            (1, 3, 48, 64),
            torch.float32,
            {"normalise": "bytes", "bgr": True},
        ),
        (
            lambda x: (x.permute(0, 3, 1, 2) / 255 - MEAN) / STD,
            lambda x: x.log_softmax(1),
            (1, 48, 64, 3),
            torch.uint8,
            {},
        ),
    ],
)
def test_imported_classifier_matches_torch_network(preprocess, postprocess, shape, dtype, options):
    model = export_onnx(WrappedNetwork(build_classifier(), preprocess, postprocess), shape, {}, dtype=dtype)
    prediction = import_predictor(model, classes=("a", "b", "c"), **options)(TEST_IMAGE)
    expected = dict(zip("abc", build_classifier()(normalize_test_image()).softmax(1)[0].tolist(), strict=True))
    assert dict(zip(prediction.names, prediction.scores, strict=True)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("channel_count", "postprocess"),
    [(3, lambda x: x), (3, lambda x: x.argmax(1)), (3, lambda x: x.permute(0, 2, 3, 1).softmax(3)), (1, torch.sigmoid)],
)
def test_imported_segmenter_matches_torch_network(channel_count, postprocess):
    torch.manual_seed(1)
    network = nn.Conv2d(3, channel_count, 3, padding=1)
    classes = ("a", "b", "c")[: max(2, channel_count)]
    model = export_onnx(WrappedNetwork(network, postprocess=postprocess), (1, 3, 48, 64), {}, dynamic=True)
    mask = import_predictor(model, classes=classes, normalise="imagenet", size=(64, 48))(TEST_IMAGE)
    logits = network(normalize_test_image())[0]
    expected = (logits.argmax(0) if channel_count > 1 else logits[0] > 0).numpy()
    assert len(mask.names) > 1 and (decode_mask(mask, classes) == expected).mean() > 0.999


@pytest.mark.parametrize(
    ("export_model", "options", "expected_error"),
    [
        (lambda: export_onnx(SampleYolo(), metadata={}), {}, "--classes"),
        (lambda: export_onnx(SampleYolo(), metadata={}), {"classes": ("a",)}, "does not fit 1 classes"),
        (lambda: export_onnx(SampleYolo(), dynamic=True), {}, "--size"),
        (lambda: export_onnx(SampleYolo(), (2, 3, 128, 128)), {}, "export it for one"),
        (
            lambda: export_onnx(WrappedNetwork(SampleYolo(), postprocess=lambda x: x[..., :99]), metadata={}),
            {"classes": tuple("abc")},
            "--layout",
        ),
        (lambda: export_onnx(SampleYolo(nms="hidden"), metadata={}), {"classes": tuple("abc")}, "--layout nms"),
        (lambda: export_onnx(SampleYolo(), metadata=YOLO_METADATA | {"task": "pose"}), {}, "--task detect"),
        (lambda: export_onnx(build_classifier(), metadata={}), {"classes": tuple("abc")}, "--normalise"),
        (
            lambda: export_onnx(build_classifier(), metadata={}),
            {"classes": tuple("abc"), "normalise": "1/0"},
            "cannot be '1/0'",
        ),
        (
            lambda: export_onnx(SampleYolo(), metadata={"names": "['dog', 'car', 'cat']"}),
            {"group_spec": SPEC},
            "has no class person",
        ),
        (lambda: export_onnx(build_classifier()), {"group_spec": SPEC}, "the model's task is classify"),
    ],
)
def test_import_model_rejects_ambiguous_or_incompatible_model(export_model, options, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        import_predictor(export_model(), **options)


def test_yolo_adapter_learns_labeled_class_and_preserves_class_outside_known():
    imported_model = import_model(export_onnx(SampleYolo()).SerializeToString(), ModelOptions())
    base_graph = imported_model.graph
    frames = [
        (images.encode_jpeg(image), make_annotation(("dog", box), known_classes=("dog",)))
        for image, box in map(make_box_image, range(16))
    ]
    tuned_graph = weight_deltas.apply_delta(base_graph, train_adapter(base_graph, imported_model.spec, frames, 150))
    base_scores, tuned_scores = (
        OnnxRuntime(graph)(make_box_image(99)[0])[0][0].max(1) for graph in (base_graph, tuned_graph)
    )
    assert tuned_scores[0] > 20 * base_scores[0] and tuned_scores[1] > 0.5

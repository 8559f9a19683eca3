"""A stub embedding model, expert and labeler that use only an image's mean color, for tests of the surrounding code."""

from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from acclimate.graphs.importer import embed_spec
from acclimate.inference import embeddings
from acclimate.media.images import decode_image, encode_jpeg
from cloud_hub.labeling.service import LabelingService
from cloud_hub.retraining import jobs as retraining_jobs
from cloud_hub.retraining.teacher_fitting import TeacherFittingService
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Classification

SPEC = ModelSpec(task="classify", classes=("dark", "light"), width=32, height=32)
ANNOTATION = Annotation(output=Classification(names=["light"], scores=[1]), known=SPEC.classes, source="user")
DAY = ("day",)
NIGHT = ("night",)
BRIGHTNESS_BY_DOMAIN = {DAY: 200, NIGHT: 50}


def build_graph(weights, width, height, activation):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        tiny (float[1, 3, {height}, {width}] image) => (float[1, {weights.shape[1]}] out) {{
            color = ReduceMean <axes = [2, 3], keepdims = 0> (image)
            mixed = MatMul (color, weights)
            out = {activation} (mixed)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(weights.astype("f4"), "weights"))
    return model.SerializeToString()


def build_embedding_model():
    return build_graph(np.random.default_rng(0).random((3, embeddings.EMBEDDING_SIZE)), *embeddings.INPUT_SIZE, "Relu")


def build_expert_graph(seed=0):
    weights = np.random.default_rng(seed).random((3, 2))
    return embed_spec(build_graph(weights, SPEC.width, SPEC.height, "Softmax"), SPEC)


def make_image(domain, seed):
    return (BRIGHTNESS_BY_DOMAIN[domain] + np.random.default_rng(seed).integers(-40, 40, (32, 32, 3))).astype(np.uint8)


def make_jpeg(domain, seed):
    return encode_jpeg(make_image(domain, seed))


def _classify_by_brightness(_, jpegs, *__, **___):
    return DAY if decode_image(jpegs[0]).mean() > 128 else NIGHT


@contextmanager
def use_tiny_models():
    """Patch the hub so that, if it starts in this context, it loads no pretrained network."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(LabelingService, "warm_up", lambda _: None)
        monkeypatch.setattr(LabelingService, "load_teachers", lambda _: None)
        monkeypatch.setattr(LabelingService, "build_embedding_model", lambda _: build_embedding_model())
        monkeypatch.setattr(LabelingService, "classify_domain", _classify_by_brightness)
        monkeypatch.setattr(TeacherFittingService, "list_groups", lambda _: [])
        monkeypatch.setattr(retraining_jobs, "import_torch", int)  # `int` serves as a picklable no-op.
        yield

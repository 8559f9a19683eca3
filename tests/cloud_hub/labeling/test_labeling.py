"""Tests for the SigLIP labeler and the teachers."""

import numpy as np
import pytest
import transformers

from acclimate import AcclimateError
from acclimate.datasets import read_dataset
from acclimate.media.images import encode_jpeg
from acclimate.tasks import detect
from acclimate.tasks.class_mapping import match_classes
from cloud_hub.labeling import jobs
from cloud_hub.labeling.siglip import select_value
from cloud_hub.settings import HubSettings, TeacherSettings
from schemas.domain import Dimension
from tests.harness.support import make_box_image

SETTINGS = HubSettings()


@pytest.fixture(scope="module")
def bdd_dataset(data_directory):
    return read_dataset(data_directory / "bdd/test.json")


@pytest.mark.parametrize(
    ("logits", "expected_value"),
    [
        ([[3, 0]] * 4, "a"),
        ([[1, 0]] * 4, None),
        ([[0, 20], [0, 20], [1, 0], [1, 0]], None),
        ([[0, 4]] * 3 + [[1, 0]], "b"),
    ],
)
def test_select_value_abstains_on_small_margin_or_low_agreement(logits, expected_value):
    assert select_value(np.array(logits), Dimension(name="x", values=["a", "b"])) == expected_value


def test_match_classes_maps_teacher_classes_across_spellings():
    class_mapping = match_classes(
        ["bicycle", "traffic light", "dog", "truck"], ["Bike", "traffic_light", "lorry", "sign"], {"truck": "lorry"}
    )
    assert class_mapping == {"bicycle": "Bike", "traffic light": "traffic_light", "truck": "lorry"}


@pytest.mark.parametrize(("time_of_day", "expected_value"), [("daytime", "day"), ("night", "night")])
def test_siglip_classifies_real_day_and_night(bdd_dataset, time_of_day, expected_value):
    items = [item for item in bdd_dataset.items if item.attributes["time"] == time_of_day][:4]
    jpegs = [bdd_dataset.load_item(item)[1].jpeg for item in items]
    assert jobs.classify_domain(SETTINGS.labeller, jpegs, SETTINGS.dimensions[:1]) == (expected_value,)


def test_detr_detects_real_cars_and_reports_known_classes(bdd_dataset):
    examples = [bdd_dataset.load_item(item)[1] for item in bdd_dataset.items[:4]]
    jpegs = [example.jpeg for example in examples]
    predictions = jobs.label_with_pretrained_teacher(SETTINGS.teacher, "detect", bdd_dataset.classes, jpegs)
    frame_stats = [
        detect.compute_frame_stats(prediction.output, example.annotation)
        for prediction, example in zip(predictions, examples, strict=True)
    ]
    assert detect.compute_score(frame_stats).class_scores["car"] > 0.2
    assert set(bdd_dataset.classes) - set(predictions[0].known) == {"rider", "traffic sign"}


def test_pretrained_teacher_rejects_teacher_directory_without_model(tmp_path):
    with pytest.raises(AcclimateError, match="cannot load the teacher"):
        jobs.label_with_pretrained_teacher(TeacherSettings(detect=str(tmp_path)), "detect", (), [])


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_configured_hugging_face_teacher_labels_with_group_class_names(task, tmp_path):
    options = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "id2label": dict(enumerate(["Car", "pedestrian", "dog"]))}
    if task == "classify":
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**options, layer_type="basic"))
        output_layer = model.classifier[-1]
    else:
        config = transformers.SegformerConfig(**options, num_attention_heads=[1] * 4, decoder_hidden_size=8)
        model = transformers.SegformerForSemanticSegmentation(config)
        output_layer = model.decode_head.classifier
    output_layer.bias.data[1] = 100
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    settings = TeacherSettings(**{task: str(tmp_path)})
    jpeg = encode_jpeg(make_box_image(0)[0])
    (annotation,) = jobs.label_with_pretrained_teacher(settings, task, ("car", "person", "tree"), [jpeg])
    assert (annotation.output.names, annotation.known) == (["person"], ("car", "person"))

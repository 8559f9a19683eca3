"""Tests for LabelingService, with a stub worker."""

from types import SimpleNamespace

from acclimate import AcclimateError
from cloud_hub.labeling.service import LabelingService
from cloud_hub.settings import HubSettings
from tests.harness import support, tiny_models


def test_failing_teacher_is_retried_later_and_does_not_block_other_groups():
    requested_tasks = []

    def list_teacher_classes(_, __, task, classes):
        requested_tasks.append(task)
        if task == "classify":
            raise AcclimateError("cannot load the teacher")
        return classes

    specs = {"failing": tiny_models.SPEC, "working": support.SPEC}
    groups = {name: SimpleNamespace(name=name, spec=spec, dimensions=(), teacher=None) for name, spec in specs.items()}
    service = LabelingService(
        HubSettings(), None, SimpleNamespace(groups=groups), None, SimpleNamespace(run=list_teacher_classes)
    )
    for _ in range(2):
        service.load_teachers()
    assert service.pretrained_classes == {"working": support.SPEC.classes}
    assert requested_tasks == ["classify", "detect"]

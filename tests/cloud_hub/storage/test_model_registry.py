"""The model registry's cache, lock and error messages, on real SQLite."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy.orm import sessionmaker

from acclimate import AcclimateError
from cloud_hub.storage.database import open_engine
from cloud_hub.storage.expert_history import select_current_experts
from cloud_hub.storage.model_registry import RETAINED_EXPERT_COUNT, ModelRegistry
from cloud_hub.storage.tables import DeviceRow, ExpertRow, GroupRow, VariantRow
from schemas.manifest import ModelVariant
from schemas.rollouts import Rollout
from tests.harness.support import EMBEDDING_MODEL_BLOB, make_expert


def make_row(version, group="g", stage="done", **fields):
    rollout = Rollout(group=group, expert=make_expert(version=version), stage=stage, detail="test", started=0, **fields)
    return ExpertRow(rollout=rollout, is_curated=True, has_user_labels=True)


@pytest.fixture
def registry(tmp_path):
    registry = ModelRegistry(sessionmaker(open_engine(tmp_path / "records"), expire_on_commit=False), Mock())
    for group in "g", "other":
        registry.save_group(GroupRow(name=group, dimensions=("time",), embedding_model=EMBEDDING_MODEL_BLOB))
    return registry


@pytest.mark.parametrize(
    ("model", "expected_error"), [(None, "has no expert in use; "), ("night", "has no such expert in use: night; ")]
)
def test_find_expert_error_names_model_only_if_given(registry, model, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        registry.find_expert("g", model, ["done"])


def test_cache_matches_database_after_retirement(registry):
    variant = ModelVariant(accelerator="cpu", detail="not converted")
    for version in range(10):
        registry.record_result(None, row := make_row(version, group=("g", "other")[version % 2]))
        registry.save_variant(
            VariantRow(expert_hash=row.expert.hash, accelerator="cpu", inputs_key="", variant=variant)
        )
    registry.retire_old_experts(())
    for instance in registry, ModelRegistry(registry._session_factory, Mock()):
        assert list(instance.expert_rows) == [5, 6, 7, 8, 9, 10]
        assert [row.id for row in instance.get_history("g")] == [5, 7, 9]
        assert instance.variants.keys() == {row.expert.hash for row in instance.expert_rows.values()}


def test_write_does_not_wait_for_object_deletion(registry):
    for version in range(RETAINED_EXPERT_COUNT + 1):
        registry.record_result(None, make_row(version))

    def set_mode_from_another_thread(*_):
        executor.submit(registry.set_mode, "g", "observe").result(timeout=5)

    registry._object_store.delete_object.side_effect = set_mode_from_another_thread
    with ThreadPoolExecutor() as executor:
        registry.retire_old_experts(())
    assert registry.groups["g"].mode == "observe"


@given(st.lists(st.tuples(st.sampled_from(["done", "rolling", "rolled-back"]), st.booleans(), st.booleans())))
def test_current_expert_of_group_equals_that_of_untargeted_device(rollout_fields):
    history = [
        make_row(version, stage=stage, pushed=is_pushed, targets={"devices": ["a"] * (is_pushed and is_targeted)})
        for version, (stage, is_pushed, is_targeted) in enumerate(rollout_fields)
    ]
    assert select_current_experts(history) == select_current_experts(history, DeviceRow(name="b", tags=()))

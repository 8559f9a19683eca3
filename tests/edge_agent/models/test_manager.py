"""Tests of planning, loading, eviction and fallback in the model manager."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from acclimate.inference.predictor import Predictor
from acclimate.utils import filesystem
from edge_agent.models import manager
from edge_agent.models.variant_loader import VariantLoader
from edge_agent.storage.decision_log import DecisionLog
from edge_agent.storage.state_store import LoadFailureCounts
from tests.edge_agent.offline_device import FakeAccelerator, OfflineDevice, raise_inference_error


@pytest.fixture
def device(tmp_path):
    return OfflineDevice(tmp_path)


@pytest.fixture
def accelerated_device(tmp_path):
    """A device that serves `expert` on an accelerator."""
    device = OfflineDevice(tmp_path, FakeAccelerator())
    device.expert = expert = device.make_expert()
    device.set_manifest(expert, forms={expert.hash: (device.make_variant(expert),)}, trials=(expert.hash,))
    device.load_models()
    assert device.manager.predictors[expert.hash].runtime.name == "npu"
    return device


def list_planned_blobs(plan):
    return [required_blob.blob for required_blob in plan.required_blobs]


def test_plan_is_empty_without_manifest(device):
    assert device.apply_plan() == manager.ModelPlan()
    assert device.process_frame() is None


def test_plan_orders_embedding_model_before_experts_and_best_expert_first(device):
    day_expert = device.make_expert("day", seed=1)
    root_expert = device.make_expert()
    device.set_manifest(day_expert, root_expert)
    expected_blobs = [device.embedding_model_blob, root_expert.bundle.graph, day_expert.bundle.graph]
    assert list_planned_blobs(device.manager.build_plan()) == expected_blobs
    device.load_models()
    assert device.process_frame().serving_key == ((), root_expert.hash)


def test_experts_are_evicted_and_deleted_only_when_plan_is_applied(device):
    root_expert = device.make_expert()
    day_expert = device.make_expert("day", seed=1)
    device.set_manifest(root_expert, day_expert)
    device.load_models()
    device.set_manifest(root_expert)
    plan = device.manager.build_plan()
    assert plan == device.manager.build_plan() and plan.unused_hashes == [day_expert.hash]
    assert day_expert.hash in device.manager.predictors and device.is_cached(day_expert.bundle.graph)
    device.manager.apply_plan(plan)
    assert list(device.manager.predictors) == [root_expert.hash] and not device.is_cached(day_expert.bundle.graph)


def test_expert_that_is_required_again_after_planning_is_not_evicted(device):
    root_expert = device.make_expert()
    day_expert = device.make_expert("day", seed=1)
    device.set_manifest(root_expert, day_expert)
    device.load_models()
    device.set_manifest(root_expert)
    stale_plan = device.manager.build_plan()
    device.set_manifest(root_expert, day_expert)
    device.manager.apply_plan(stale_plan)
    assert day_expert.hash in device.manager.predictors and device.is_cached(day_expert.bundle.graph)


def test_variant_is_built_only_when_plan_is_applied_and_replaced_expert_serves_meanwhile(accelerated_device):
    device = accelerated_device
    new_expert = device.make_expert(seed=1)
    variant = device.make_variant(new_expert)
    device.set_manifest(new_expert, forms={new_expert.hash: (variant,)})
    assert list_planned_blobs(device.apply_plan()) == [variant.whole.front]
    device.blob_cache.write_blob(variant.whole.front, device.contents[variant.whole.front])
    plan = device.manager.build_plan()
    assert plan.unbuilt_variants == [(new_expert, variant)] and len(device.backend.built_paths) == 1
    device.manager.apply_plan(plan)
    assert len(device.backend.built_paths) == 2 and device.process_frame().serving_key[1] == device.expert.hash
    device.load_models()
    assert device.process_frame().serving_key[1] == new_expert.hash


@pytest.mark.parametrize(("max_spare_bytes", "is_retained"), [(manager.MAX_SPARE_BYTES, True), (0, False)])
def test_evicted_expert_stays_on_disk_within_size_limit(device, monkeypatch, max_spare_bytes, is_retained):
    monkeypatch.setattr(manager, "MAX_SPARE_BYTES", max_spare_bytes)
    experts = device.make_expert(), device.make_expert("day", seed=1)
    device.set_manifest(*experts)
    device.load_models()
    device.set_manifest(*experts, settings={"cache_slots": 1})
    device.load_models()
    assert list(device.manager.predictors) == [experts[0].hash]
    assert device.is_cached(experts[1].bundle.graph) == is_retained


def test_restart_loads_cached_models_without_plan(device):
    device.set_manifest(expert := device.make_expert())
    device.load_models()
    device.restart_engine()
    assert device.process_frame().serving_key[1] == expert.hash and not device.manager.build_plan().required_blobs


def test_invalid_graph_is_rejected_while_previous_expert_serves(device):
    device.set_manifest(expert := device.make_expert())
    device.load_models()
    device.set_manifest(invalid_expert := device.make_expert(graph=b"not a graph"))
    device.load_models()
    assert device.engine.policy.rejected_experts[invalid_expert.hash].startswith("the model failed to run")
    assert device.process_frame().serving_key[1] == expert.hash


def test_expert_that_crashed_process_is_rejected_until_next_manifest(device):
    expert = device.make_expert()
    device.state_store.save_record(LoadFailureCounts(models={expert.hash: manager.MAX_LOAD_FAILURES}))
    device.set_manifest(expert)
    device.load_models()
    assert "crashed 2 times" in device.engine.policy.rejected_experts[expert.hash]
    device.set_manifest(expert)
    device.load_models()
    assert device.process_frame().serving_key[1] == expert.hash


def test_accelerator_failure_falls_back_to_base_model_whose_failure_rejects_expert(accelerated_device):
    device = accelerated_device
    device.backend.on_inference = raise_inference_error
    assert device.process_frame().serving_key[1] == device.expert.hash
    device.manager.predictors[device.expert.hash].runtime = raise_inference_error
    assert device.process_frame() is None
    assert device.engine.policy.rejected_experts == {
        device.expert.hash: "inference failed on a frame: the runtime failed"
    }


@pytest.mark.parametrize("second_caller", ["camera", "trial measurement"])
@pytest.mark.parametrize("is_simultaneous", [False, True])
def test_second_failure_on_replaced_predictor_does_not_reject_expert(
    accelerated_device, second_caller, is_simultaneous
):
    device = accelerated_device
    second_call_started = threading.Event()
    may_second_call_fail = threading.Event()

    def fail_inference():
        if threading.current_thread() is not threading.main_thread():
            second_call_started.set()
            assert may_second_call_fail.wait(30)
        elif is_simultaneous:
            may_second_call_fail.set()
        raise_inference_error()

    device.backend.on_inference = fail_inference
    with ThreadPoolExecutor(1) as executor:
        second_call = (
            executor.submit(device.process_frame, "second")
            if second_caller == "camera"
            else executor.submit(device.manager.measure_trial_latencies)
        )
        assert second_call_started.wait(30)
        first_prediction = device.process_frame("first")
        may_second_call_fail.set()
    assert not device.engine.policy.rejected_experts
    assert first_prediction and (second_call.result() or second_caller != "camera")
    assert device.manager.predictors[device.expert.hash].runtime.name == "onnxruntime-cpu"


def test_failure_of_current_adapter_predictor_is_handled(device):
    device.set_manifest(expert := device.make_expert())
    device.load_models()
    device.manager.adapter_store.add_adapter(expert, (), device.make_patch(expert))
    device.manager.adapter_store.find_adapter(expert.hash, ())[1].runtime = raise_inference_error
    assert device.process_frame() is None and expert.hash in device.engine.policy.rejected_experts


def test_delta_base_stays_on_disk_until_successor_is_loaded(device):
    root_expert = device.make_expert(seed=1)
    day_expert = device.make_expert("day")
    device.set_manifest(root_expert, day_expert)
    device.load_models()
    device.set_manifest(root_expert, day_expert, settings={"cache_slots": 1})
    device.load_models()
    device.set_manifest(root_expert, device.make_successor(day_expert))
    device.apply_plan()
    assert device.is_cached(day_expert.bundle.graph)
    device.load_models()
    assert not device.is_cached(day_expert.bundle.graph)


def test_cleanup_spares_patch_of_adapter_that_is_added_concurrently(device, monkeypatch):
    device.set_manifest(expert := device.make_expert())
    device.load_models()
    adapter_store = device.manager.adapter_store
    collect_patch_hashes = adapter_store.collect_patch_hashes
    tuning_thread = threading.Thread(target=adapter_store.add_adapter, args=(expert, (), device.make_patch(expert)))

    def collect_hashes_then_add_adapter():
        hashes = collect_patch_hashes()
        tuning_thread.start()
        tuning_thread.join(1)  # This times out if the cleanup blocks the write.
        return hashes

    monkeypatch.setattr(adapter_store, "collect_patch_hashes", collect_hashes_then_add_adapter)
    device.set_manifest(expert)
    device.apply_plan()
    tuning_thread.join()
    device.restart_engine()
    assert device.process_frame().adapter


def test_cleanup_spares_file_that_is_being_written(device, monkeypatch):
    device.set_manifest(device.make_expert())
    commit_file = filesystem.commit_file

    def clean_cache_and_commit(temporary_path, path):
        monkeypatch.undo()
        device.apply_plan()
        commit_file(temporary_path, path)

    monkeypatch.setattr(filesystem, "commit_file", clean_cache_and_commit)
    assert device.blob_cache.write_blob(blob := device.make_blob(b"data"), b"data") and device.is_cached(blob)
    device.set_manifest(device.make_expert())
    device.apply_plan()
    assert not device.is_cached(blob)


def test_cleanup_spares_variant_that_is_being_loaded(accelerated_device, monkeypatch):
    device = accelerated_device
    variant = device.engine.policy.manifest.find_variant(device.expert.hash, "npu")
    diagnostic_loader = VariantLoader(device.backend, device.blob_cache, DecisionLog())
    base_predictor = Predictor(device.contents[device.expert.bundle.graph], device.expert.bundle.spec)
    load_variant = device.backend.load_variant

    def clean_cache_and_load(*arguments):
        device.manager.variant_loader.remove_expert(device.expert.hash)
        device.set_manifest(device.expert)
        device.apply_plan()
        return load_variant(*arguments)

    monkeypatch.setattr(device.backend, "load_variant", clean_cache_and_load)
    assert diagnostic_loader.load_variant(device.expert, variant, base_predictor).runtime.name == "npu"


@pytest.mark.parametrize("file_type", ["state", "blob"])
def test_unreadable_files_do_not_prevent_startup(device, tmp_path, file_type):
    device.set_manifest(device.make_expert())
    device.load_models()
    for path in list(tmp_path.glob("*.json" if file_type == "state" else "cache/*")):
        path.unlink()
        path.mkdir()  # Reading a directory raises an OSError even for root.
    device.restart_engine()
    assert device.process_frame() is None

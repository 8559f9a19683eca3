"""Tests of the tuning service with a real worker process and engine. The test supplies the hub's messages."""

import time
from itertools import count
from types import SimpleNamespace

import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from acclimate.media.images import decode_image, encode_jpeg
from acclimate.runtimes.backend import Backend
from acclimate.tasks import detect
from acclimate.training.loop import train_expert
from acclimate.transport import crypto
from acclimate.utils.filesystem import describe_blob
from cloud_hub.storage.taxonomy import create_empty_taxonomy
from edge_agent.pipeline.engine import InferenceEngine
from edge_agent.settings import AgentSettings
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.state_store import StateStore
from edge_agent.tuning.jobs import train_device_adapter
from edge_agent.tuning.service import TuningService
from schemas.manifest import Accuracy, Expert, Manifest, ModelBundle
from schemas.messages import DesiredState, FrameLabels
from tests.harness.support import SPEC, make_annotation, make_box_image, wait_until

SIGNING_KEY = Ed25519PrivateKey.generate()
LOW_ACCURACY = Accuracy(metric="mAP50", score=0.1, frames=12, source="teacher")


@pytest.fixture(scope="module")
def expert_graph():
    """A detector that classifies the boxes as "car". The test's labels are "person"."""
    frames = [(encode_jpeg(image), make_annotation(("car", box))) for image, box in map(make_box_image, range(40))]
    return train_expert(SPEC, detect.DEFAULT_BACKBONE, [(1, frames)], 40).graph


def test_adapter_is_trained_during_inference_serves_similar_frames_survives_restart_and_is_evicted_with_expert(
    expert_graph, embedding_model_graph, tmp_path
):
    settings = AgentSettings(threads=1)
    blob_cache = BlobCache(tmp_path / "cache", None)
    credentials = SimpleNamespace(name="cam", signing_keys=[SIGNING_KEY.public_key().public_bytes_raw()])
    identity = SimpleNamespace(credentials=credentials)
    replacement_graph = expert_graph + b"\x32\x01x"  # The same graph with a doc_string field, so its hash differs.
    original_expert, replacement_expert = (
        Expert(
            domain=(),
            bundle=ModelBundle(graph=describe_blob(graph), spec=SPEC),
            validation=LOW_ACCURACY.model_copy(update={"score": 1}),
        )
        for graph in (expert_graph, replacement_graph)
    )

    def start_engine(expert, graph, serial):
        engine = InferenceEngine(settings, identity, "boot", StateStore(tmp_path), blob_cache, Backend(1), lambda: None)
        manifest = Manifest(device="cam", serial=serial, probe=describe_blob(embedding_model_graph), experts=(expert,))
        engine.apply_desired_state(DesiredState(manifest=crypto.sign_manifest(manifest, SIGNING_KEY)))
        engine.set_taxonomy(create_empty_taxonomy((), manifest.probe.sha256))
        blob_cache.write_blob(expert.bundle.graph, graph)
        while True:
            engine.model_manager.apply_plan(plan := engine.model_manager.build_plan())
            if not (required_blobs := plan.required_blobs):
                return engine
            is_expert_graph = required_blobs[0].blob == expert.bundle.graph
            required_blobs[0].on_available(graph if is_expert_graph else embedding_model_graph)

    timestamps_s = count(step=10)

    def run_inference(engine, brightness_divisor=1):
        image = decode_image(encode_jpeg(make_box_image(99)[0]))  # Compression changes the embedding of pure noise.
        return engine.process_frame("main", image // brightness_divisor, next(timestamps_s))[0]

    engine = start_engine(original_expert, expert_graph, 1)
    assert run_inference(engine).output.names[0] == "car"
    engine._cameras["main"].sampler.measure_accuracy = lambda *_: (LOW_ACCURACY, 0)
    service = TuningService(settings.tuning, engine, engine.model_manager.adapter_store, blob_cache, lambda: None)
    for frame_number in range(36):
        image, box = make_box_image(100 + frame_number)
        request_id = f"batch{frame_number // 12}"
        index = frame_number % 12
        service.record_uploaded_frame(request_id, index, (), encode_jpeg(image))
        labels = FrameLabels(request=request_id, index=index, annotation=make_annotation(("person", box)))
        service.handle_labels(labels, 0)
    service.run_periodic_tasks(0)
    wait_until(lambda: psutil.Process(service._worker_process.process.pid).nice() > psutil.Process().nice())
    wait_until(lambda: time.sleep(0.1) or run_inference(engine).adapter or not service.status.startswith("tuning"), 240)
    service.stop()
    tuned_prediction = run_inference(engine)
    assert service.status.startswith("kept an adapter") and tuned_prediction.output.names[0] == "person"
    assert run_inference(engine, brightness_divisor=3).adapter is None

    assert run_inference(start_engine(original_expert, expert_graph, 1)).adapter == tuned_prediction.adapter
    assert run_inference(start_engine(replacement_expert, replacement_graph, 2)).adapter is None
    assert not (tmp_path / "cache" / tuned_prediction.adapter).exists()


@pytest.mark.parametrize(("class_name", "expected_strength"), [("car", 0.5), ("person", 1)])
def test_adapter_has_full_strength_only_if_expert_is_useless(expert_graph, monkeypatch, class_name, expected_strength):
    monkeypatch.setattr("acclimate.training.lora.train_adapter", lambda *_, strength: strength)
    samples = [(encode_jpeg(image), make_annotation((class_name, box))) for image, box in map(make_box_image, range(8))]
    assert train_device_adapter(expert_graph, SPEC, samples) == expected_strength

"""A user's YOLO on each backend, through a real hub and converter. The accelerators are test doubles."""

import ast
import inspect
import logging
import os
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnxruntime
import pytest

from acclimate.graphs.importer import import_model
from acclimate.media import images
from acclimate.runtimes import ChainedRuntime, OnnxRuntime, conformance, nvidia, rknn
from acclimate.runtimes.backend import Backend
from acclimate.runtimes.selection import select_backend
from acclimate.training.lora import train_adapter
from acclimate.utils.filesystem import describe_blob
from cloud_hub.conversion import rknn_simulator
from cloud_hub.conversion.jobs import VariantBuilder
from cloud_hub.settings import HubSettings
from deploy.services import rknn_toolkit
from edge_agent.models.variant_loader import VariantLoader
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.decision_log import DecisionLog
from schemas.manifest import Expert, ModelBundle
from schemas.model_options import ModelOptions
from tests.doubles import rknn_lite, sitecustomize
from tests.harness.sample_models import SampleYolo, export_onnx
from tests.harness.stacks import run_empty_stack
from tests.harness.support import make_annotation, make_box_image, run_command, wait_until

NO_UPLOADS = {"never_upload": True}
FRAMES = [
    (images.encode_jpeg(image), make_annotation(("Car", box), known_classes=("Car",)))
    for image, box in map(make_box_image, range(40))
]


@pytest.fixture(scope="module")
def rknn_python():
    """The interpreter of the RKNN toolkit's environment."""
    if not (python_path := HubSettings().rknn_python).exists() and not os.environ.get("CI"):
        pytest.skip("run `acclimate install rknn`")
    rknn_toolkit.install_toolkit()
    return python_path


@pytest.fixture(scope="module")
def stack(state_directory):
    with run_empty_stack(state_directory) as stack:
        yield stack


def write_model(directory, x_offset=0.0):
    """Write a YOLO whose boxes are shifted right by `x_offset` pixels. The offset also changes its trunk's weights."""
    network = SampleYolo()
    network.heads[0].bias.data[0] += x_offset
    network.stem.bias.data[1] += x_offset
    model_path = directory / f"yolo{x_offset}.onnx"
    onnx.save(export_onnx(network), model_path)
    return model_path


def import_model_file(model_path):
    return import_model(model_path.read_bytes(), ModelOptions())


def train_suppressing_adapter(model):
    """Train an adapter on frames that are labeled as empty, so that it lowers the score of the Car class."""
    frames = [(jpeg, make_annotation(known_classes=("Car",))) for jpeg, _ in FRAMES[:4]]
    return train_adapter(model.graph, model.spec, frames, 60)


def get_top_score(agent):
    return max(agent.latest_result.output.scores, default=0)


@pytest.fixture
def jetson_directory(monkeypatch, tmp_path):
    """Install the NVIDIA test double, and return its control directory."""
    monkeypatch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("NVIDIA_DOUBLE", str(tmp_path))
    monkeypatch.setattr(onnxruntime, "InferenceSession", sitecustomize.FakeInferenceSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: list(sitecustomize.PROVIDER_OPTIONS))
    monkeypatch.setattr(nvidia, "detect_gpu", lambda: "Orin 12060")
    monkeypatch.setattr(nvidia, "get_tensorrt_version", lambda: 100300)
    return tmp_path


@pytest.fixture
def rockchip_library_path(monkeypatch, tmp_path):
    """Install the Rockchip test double, and return the path of its runtime library."""
    device_tree_path = tmp_path / "compatible"
    device_tree_path.write_bytes(b"radxa,rock-5b\0rockchip,rk3588\0")
    library_path = tmp_path / "librknnrt.so"
    library_path.write_bytes(b"\x7fELF\0librknnrt version: 2.5.0 (429f97ae6b@2025-04-09)\0")
    monkeypatch.setattr(rknn, "DEVICE_TREE_PATH", device_tree_path)
    monkeypatch.setattr(rknn, "LIBRARY_PATH", library_path)
    monkeypatch.setitem(sys.modules, "rknnlite.api", rknn_lite.FakeApiModule())
    return library_path


def test_tensorrt_builds_in_background_once_per_model_and_not_for_adapters(stack, jetson_directory):
    first_path, second_path, third_path = (write_model(jetson_directory, x_offset) for x_offset in (0, 20, 30))
    push_result = run_command("push", first_path, "--group", "jetsons", "--wait", "--dir", stack.state_directory)
    assert push_result.returncode == 0 and "the group's first" in push_result.stdout

    def get_state():
        return stack.get_device_status("orin").state

    (jetson_directory / "hold").touch()
    stack.fleet.provision("orin", group="jetsons")
    with stack.run_agent("orin", privacy=NO_UPLOADS) as agent:
        wait_until(
            lambda: (
                get_state() and get_state().runtime == "onnxruntime-cuda" and "not ready yet" in get_state().fallback
            )
        )
        (jetson_directory / "hold").unlink()
        wait_until(lambda: (get_state().runtime, get_state().fallback) == ("tensorrt", None))
        first_expert_hash = agent.latest_result.expert
        first_box_left = agent.latest_result.output.boxes[0][0]

        (jetson_directory / "hold").touch()
        rollout = stack.fleet.push(second_path, group="jetsons", now=True)
        wait_until(lambda: len((jetson_directory / "builds").read_text().split()) == 2)
        sequence = agent.latest_result.sequence
        wait_until(lambda: agent.latest_result.sequence > sequence + 3)
        assert agent.latest_result.expert == first_expert_hash
        (jetson_directory / "hold").unlink()
        wait_until(lambda: agent.latest_result.expert == rollout.expert.hash)
        assert agent.latest_result.output.boxes[0][0] == pytest.approx(first_box_left + 20, abs=1)

        base_score = get_top_score(agent)
        patch = train_suppressing_adapter(import_model_file(second_path))
        agent._engine.model_manager.adapter_store.add_adapter(rollout.expert, (), patch)
        wait_until(lambda: agent.latest_result.adapter and get_top_score(agent) < base_score - 0.2)
    with stack.run_agent("orin", privacy=NO_UPLOADS) as agent:
        wait_until(lambda: get_state().boot == agent.latest_result.boot and get_state().runtime == "tensorrt")
        builder_pids = (jetson_directory / "builds").read_text().split()
        assert len(builder_pids) == 2 and str(os.getpid()) not in builder_pids
        assert "tensorrt conforms" in stack.fleet.diagnose("orin").checks[-1].detail

        (jetson_directory / "fail").touch()
        stack.fleet.push(third_path, group="jetsons", now=True)
        wait_until(lambda: "no memory for the builder" in (get_state().fallback or ""))
        assert "FALLBACK: expert" in run_command("status", "--dir", stack.state_directory).stdout


def test_rockchip_device_serves_converted_variant_and_reports_fallbacks(
    stack, rockchip_library_path, rknn_python, tmp_path, monkeypatch
):
    model_path = write_model(tmp_path, 1)
    model = import_model_file(model_path)
    builder = VariantBuilder(model.graph, model.spec, [], describe_blob)
    original_log_levels = dict(logging._nameToLevel)
    stack.fleet.provision("rock", group="rocks")
    stack.fleet.push(model_path, group="rocks")
    expert_hash = describe_blob(model.graph).sha256

    def load_source_runtime(rknn_bytes):
        (variant,) = next(group for group in stack.fleet.status().groups if group.name == "rocks").forms[expert_hash]
        assert variant.detail == "float16, agrees with ONNX in the simulator"
        is_full_graph = describe_blob(rknn_bytes) == variant.whole.front
        return OnnxRuntime((builder.partition_full_graph() if is_full_graph else builder.partition_tunable_graph())[0])

    def get_state():
        return stack.get_device_status("rock").state

    monkeypatch.setattr(rknn_lite.RKNNLite, "load_source_runtime", staticmethod(load_source_runtime))
    with stack.run_agent("rock", privacy=NO_UPLOADS) as agent:
        wait_until(lambda: get_state() and (get_state().runtime, get_state().fallback) == ("rknn-rk3588", None), 120)
        assert agent.latest_result.output.names == ["Car"] and logging._nameToLevel == original_log_levels
        base_score = get_top_score(agent)
        adapter_store = agent._engine.model_manager.adapter_store
        expert = agent._engine.policy.loaded_experts[expert_hash]
        adapter_store.add_adapter(expert, (), train_suppressing_adapter(model))
        wait_until(lambda: agent.latest_result.adapter and get_top_score(agent) < base_score - 0.2)
        assert adapter_store.find_adapter(expert_hash, ())[1].runtime.name == "rknn-rk3588"

        monkeypatch.setattr(rknn_lite.RKNNLite, "is_failing", True)
        wait_until(lambda: "onnxruntime-cpu: the NPU failed on a frame" in (get_state().fallback or ""))
        assert agent.latest_result.expert == expert_hash
    rockchip_library_path.write_bytes(b"librknnrt version: 1.4.0 (a10f100eb@2022-09-09)")
    with stack.run_agent("rock", privacy=NO_UPLOADS):
        wait_until(lambda: "is version 1.4.0; replace it with 2.5.0" in (get_state().fallback or ""))


@contextmanager
def open_runtime(runtime_type, model, request, directory):
    cache = BlobCache(directory / "cache", None)

    def store_blob(data):
        blob = describe_blob(data)
        cache.write_blob(blob, data)
        return blob

    builder = VariantBuilder(model.graph, model.spec, FRAMES, store_blob)
    if runtime_type == "int8":
        variant = builder.build_int8_variant()
        yield Backend(1).load_variant(variant, cache.get_path(variant.whole.front))
    elif runtime_type == "rknn simulator":
        accelerator_graph, host_graph = builder.partition_full_graph()
        python_path = request.getfixturevalue("rknn_python")
        calibration_images = [images.scale_image(conformance.make_test_image(64, 64), 2)]
        with rknn_simulator.convert_and_simulate(
            python_path, "rk3588", accelerator_graph, calibration_images
        ) as simulator:
            yield ChainedRuntime(simulator, OnnxRuntime(host_graph))
    elif runtime_type == "tensorrt":
        request.getfixturevalue("jetson_directory")
        variant_loader = VariantLoader(select_backend("auto", 1, directory / "engines"), cache, DecisionLog())
        variant = builder.build_tensorrt_variant()
        expert = Expert(domain=(), bundle=ModelBundle(graph=store_blob(model.graph), spec=model.spec))
        wait_until(lambda: variant_loader.build_variant(expert, variant) or variant_loader.is_variant_ready(variant))
        yield variant_loader._load_runtime(variant, variant.whole)
    else:
        if runtime_type == "cuda":
            request.getfixturevalue("jetson_directory")
        yield select_backend(runtime_type, 1, directory).load_onnx(model.graph)


@pytest.mark.parametrize("runtime_type", ["cpu", "int8", "cuda", "tensorrt", "rknn simulator"])
def test_runtime_passes_conformance_checks(runtime_type, request, tmp_path):
    model = import_model_file(write_model(tmp_path))
    with open_runtime(runtime_type, model, request, tmp_path) as runtime:
        assert runtime_type.split()[0] in runtime.name
        conformance.run_all_checks(runtime, OnnxRuntime(model.graph), 128, 128)


def test_select_backend_reports_missing_accelerator(tmp_path):
    assert select_backend("auto", 1, tmp_path).fallback_reason is None or nvidia.detect_gpu()
    assert "no CUDA provider" in select_backend("tensorrt", 1, tmp_path).fallback_reason
    assert "none of the chips" in select_backend("rknn", 1, tmp_path).fallback_reason


def test_rknn_lite_double_matches_vendor_signatures(rknn_python, tmp_path):
    options = "--platform", "manylinux2014_aarch64", "--python-version", "3.10", "--no-deps", "--dest", tmp_path
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *options, "rknn-toolkit-lite2==2.5.0"], check=True)
    vendor_source = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).read("rknnlite/api/rknn_lite.py")
    vendor_signatures = {
        node.name: [parameter.arg for parameter in node.args.args]
        for node in ast.walk(ast.parse(vendor_source))
        if isinstance(node, ast.FunctionDef)
    }
    double_signatures = {
        name: list(inspect.signature(member).parameters)
        for name, member in vars(rknn_lite.RKNNLite).items()
        if inspect.isfunction(member)
    }
    assert len(double_signatures) == 5 and double_signatures.items() <= vendor_signatures.items()

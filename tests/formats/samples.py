"""`python -m tests.formats.samples` writes this version's samples of every file that a hub and a device store.

Run it for each release. The samples of a released version never change. Their keys are generated for the samples only,
and protect nothing.
"""

import lzma
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

from acclimate.inference import embeddings
from acclimate.inference.weight_deltas import apply_delta, create_delta
from acclimate.training.export import find_weight_spans
from acclimate.version import VERSION
from cloud_hub.storage.object_store import CHECKPOINTS, MODELS
from cloud_hub.storage.tables import ExpertRow, VariantRow
from schemas.api import DomainScores
from schemas.manifest import Accuracy, Expert, GraphPartition, ModelBundle, ModelVariant, WeightDelta
from schemas.model_options import TrainingConfig
from schemas.rollouts import Rollout
from tests.harness.deployment import GROUP, Deployment
from tests.harness.processes import write_settings
from tests.harness.support import wait_until
from tests.harness.tiny_models import DAY, NIGHT, SPEC, build_expert_graph, use_tiny_models

SAMPLES_DIRECTORY = Path(__file__).parent
SAMPLE_FILE_PATTERNS = (
    "acclimate.toml",
    "hub.tar",
    "join-token",
    "learned.json",
    "hub/records.sqlite",
    "hub/keys/authority.json",
    "hub/keys/store.key",
    "hub/tls/private.key",
    "hub/access/token",
    "hub/access/ca.pem",
    "hub/broker/crl.pem",
    "camera/device/*.json",
    "camera/device/*.pem",
    "camera/device/cache/*",
)
MAX_UNCOMPRESSED_BYTES = 2**14  # Larger files are stored as xz.


def unpack_sample(sample_directory, output_directory):
    shutil.copytree(sample_directory, output_directory)
    for path in list(output_directory.rglob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    return output_directory


def _pack_sample(state_directory, sample_directory):
    shutil.rmtree(sample_directory, ignore_errors=True)
    local_directories = state_directory, SAMPLES_DIRECTORY.parents[1]
    for pattern in SAMPLE_FILE_PATTERNS:
        paths = list(state_directory.glob(pattern))
        assert paths, pattern
        for path in paths:
            data = path.read_bytes()
            output_path = sample_directory / path.relative_to(state_directory)
            assert not any(str(directory).encode() in data for directory in local_directories), path
            output_path.parent.mkdir(parents=True, exist_ok=True)
            if len(data) > MAX_UNCOMPRESSED_BYTES:
                data = lzma.compress(data)
                output_path = output_path.with_name(f"{output_path.name}.xz")
            output_path.write_bytes(data)


def _record_night_expert(hub):
    """Record a night expert with a delta, a checkpoint, a variant, domain scores and an attempt, as retraining does."""
    object_store = hub.object_store
    registry = hub.model_registry
    base_graph = build_expert_graph(0)
    delta_bytes = create_delta(base_graph, build_expert_graph(1), find_weight_spans(base_graph))
    delta = WeightDelta(
        base=object_store.put_object(MODELS, base_graph), patch=object_store.put_object(MODELS, delta_bytes)
    )
    graph_blob = object_store.put_object(MODELS, apply_delta(base_graph, delta_bytes))
    bundle = ModelBundle(graph=graph_blob, spec=SPEC, deltas=(delta,))
    accuracy = Accuracy(metric="accuracy", score=0.5, frames=8, source="user", measured=0)
    expert = Expert(domain=NIGHT, bundle=bundle, validation=accuracy)
    expert_row = ExpertRow(
        rollout=Rollout(group=GROUP, expert=expert, stage="done", detail="the domain's first expert", started=0),
        is_curated=False,
        has_user_labels=False,
        training_config=TrainingConfig(trainer="own"),
        checkpoint=object_store.put_object(CHECKPOINTS, b"weights").sha256,
    )
    registry.record_result(None, expert_row)
    variant = ModelVariant(accelerator="tensorrt", detail="unmodified graph", whole=GraphPartition(front=bundle.graph))
    registry.save_variant(
        VariantRow(expert_hash=expert.hash, accelerator=variant.accelerator, inputs_key="none", variant=variant)
    )
    registry.save_domain_scores(GROUP, DomainScores(domain=DAY, pooled=8, scores={expert.hash: accuracy}))
    hub._retraining_service.record_root_as_expert(GROUP, DAY)
    return expert


def _populate_state(deployment):
    """Create at least one record of every type in the hub's database and on a device."""
    hub = deployment.hub
    fleet = deployment.fleet
    state_directory = deployment.state_directory
    table_path = state_directory / "table.csv"
    csv_rows = "".join(f"{index % 2 + index / 99},{index % 7},{'ab'[index % 2]}\n" for index in range(40))
    table_path.write_text("x,y,kind\n" + csv_rows)
    deployment.push_expert(0)
    fleet.set_mode("observe")
    deployment.upload_frames(DAY, range(2))
    deployment.send_alarm_frames("revoked", DAY, range(10, 14))
    fleet.revoke_access("revoked")
    expert = _record_night_expert(hub)
    (state_directory / "join-token").write_text(fleet.provision("invited", tags="north")["invited"])
    fleet.configure({"results.min_score": 0.2})
    fleet.pin_model("root", devices="invited")
    with deployment.stack.run_agent("camera", tables={"main": table_path}) as agent:
        wait_until(lambda: (agent.latest_result.domain, agent.latest_result.expert) == (NIGHT, expert.hash))
        graph = hub.object_store.get_object(MODELS, expert.hash)
        adapter_patch = create_delta(graph, build_expert_graph(2), find_weight_spans(graph))
        agent._engine.model_manager.adapter_store.add_adapter(expert, NIGHT, adapter_patch)
        job_options = {"devices": "camera", "unit": "bytes", "label": "kind", "test": table_path}
        finished_job = fleet.follow(fleet.federate("svm", 2e4, **job_options))
        (state_directory / "learned.json").write_text(fleet.learned(finished_job).model_dump_json())
        running_job = fleet.federate("svm", 1e9, **job_options)
        wait_until(lambda: fleet.job(running_job.id).version > 2)
    with hub.federation_service._lock:
        hub.federation_service._save_job(running_job.id)


def write_sample(sample_directory):
    # A fitted whitening matrix is 40 kB of incompressible data and is stored three times, so use the identity.
    identity_whitening = patch.object(
        embeddings, "fit_whitening", lambda _: np.eye(embeddings.EMBEDDING_SIZE, dtype="<f4")
    )
    with tempfile.TemporaryDirectory() as directory_name, use_tiny_models(), identity_whitening:
        write_settings(state_directory := Path(directory_name))
        deployment = Deployment(state_directory)
        try:
            deployment.start()
            deployment.stop()
            deployment.run_command("rotate")
            deployment.start()
            _populate_state(deployment)
        finally:
            deployment.stop()
        deployment.run_command("backup", state_directory / "hub.tar")
        _pack_sample(state_directory, sample_directory)


if __name__ == "__main__":
    write_sample(SAMPLES_DIRECTORY / VERSION)

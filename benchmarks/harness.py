"""A real broker, object store and hub, with a root, a day and a night expert in the model registry."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from acclimate import Fleet
from acclimate.inference.weight_deltas import apply_delta, create_delta
from acclimate.training.export import find_weight_spans
from benchmarks.data import HUB_SETTINGS, BenchmarkData, filter_by_time
from benchmarks.simulation.environment import SimulationEnvironment
from benchmarks.simulation.scenes import DAY, NIGHT
from cloud_hub.hub import Hub
from cloud_hub.server import serve_hub
from cloud_hub.storage.object_store import CHECKPOINTS, MODELS
from cloud_hub.storage.tables import AttemptRow, ExpertRow
from deploy.services.local_stack import ServerSupervisor, assign_free_ports, run_local_servers
from schemas.domain import Domain
from schemas.manifest import Expert, ModelBundle, WeightDelta
from schemas.model_options import TrainingConfig
from schemas.provisioning import DEFAULT_GROUP
from schemas.rollouts import Rollout

KNOWN_FRAME_COUNT = 400


@dataclass(frozen=True)
class Harness:
    state_directory: Path
    servers: ServerSupervisor
    hub: Hub
    fleet: Fleet
    experts: dict[Domain, Expert]
    hub_exit_stack: ExitStack  # Closing it stops the hub and leaves the broker and the object store running.


@contextmanager
def run_harness(data: BenchmarkData, environment: SimulationEnvironment) -> Iterator[Harness]:
    """Start the stack, run a one-step `train` to assign domains and fit the taxonomy, then install oracle experts."""
    with (
        tempfile.TemporaryDirectory() as state_directory,
        run_local_servers(Path(state_directory), assign_free_ports(HUB_SETTINGS)) as servers,
        ExitStack() as hub_exit_stack,
    ):
        hub = hub_exit_stack.enter_context(serve_hub(servers.hub_directory, servers.settings, servers.authority))
        with Fleet(state_directory) as fleet:
            items = [
                item
                for time_of_day in ("daytime", "night")
                for item in filter_by_time(data.train, time_of_day).items[:KNOWN_FRAME_COUNT]
            ]
            fleet.train(replace(data.train, items=items), steps=1)
            day_graph = environment.get_oracle(DAY).trained_model.graph
            night_graph = environment.get_oracle(NIGHT).trained_model.graph
            patch = create_delta(day_graph, night_graph, find_weight_spans(night_graph))
            object_store = hub.object_store
            delta = WeightDelta(
                base=object_store.put_object(MODELS, day_graph), patch=object_store.put_object(MODELS, patch)
            )
            night_blob = object_store.put_object(MODELS, apply_delta(day_graph, patch))
            bundles = {
                DAY: ModelBundle(graph=delta.base, spec=environment.spec),
                NIGHT: ModelBundle(graph=night_blob, spec=environment.spec, deltas=(delta,)),
            }
            experts = {
                scene: _install_expert(hub, environment, Expert(domain=scene, bundle=bundles[scene]))
                for scene in bundles
            }
            yield Harness(Path(state_directory), servers, hub, fleet, experts, hub_exit_stack)


def _install_expert(hub: Hub, environment: SimulationEnvironment, expert: Expert) -> Expert:
    """Record `expert` in the model registry as trained and completely rolled out."""
    now_s = time.time()
    checkpoint = environment.get_oracle(expert.domain).trained_model.checkpoint
    checkpoint_hash = hub.object_store.put_object(CHECKPOINTS, checkpoint).sha256
    rollout = Rollout(group=DEFAULT_GROUP, expert=expert, stage="done", detail="installed", started=now_s)
    hub.model_registry.record_result(
        AttemptRow(
            group=DEFAULT_GROUP,
            domain=expert.domain,
            frame_count=KNOWN_FRAME_COUNT,
            branch_count=0,
            newest_frame_id=2 * KNOWN_FRAME_COUNT,
            outcome="published",
            detail="installed",
            end_timestamp_s=now_s,
        ),
        ExpertRow(
            rollout=rollout,
            training_config=TrainingConfig(backbone=environment.task.DEFAULT_BACKBONE),
            checkpoint=checkpoint_hash,
            is_curated=True,
            has_user_labels=True,
        ),
    )
    return expert

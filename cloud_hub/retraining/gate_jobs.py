"""Jobs that run stored experts on held-out frames, and pass the results to the gate."""

import time
from collections.abc import Callable, Sequence

from acclimate.inference.gate import Gate, GateFrames
from acclimate.inference.model_comparison import ComparisonResult
from acclimate.tasks import measure_accuracy
from cloud_hub.retraining.jobs import GateFrameReferences
from cloud_hub.storage.model_loader import load_predictor
from cloud_hub.storage.object_store import ObjectStore
from schemas.domain import is_ancestor
from schemas.manifest import Accuracy, Expert, ModelBundle
from schemas.outputs import Output


def check_candidate(
    object_store: ObjectStore,
    group: str,
    incumbent: ModelBundle | None,
    candidate: ModelBundle,
    references: GateFrameReferences,
    decide: Callable[[Gate], ComparisonResult],
) -> tuple[ComparisonResult, Accuracy | None]:
    """Return the result of `decide`, and the accuracy of `candidate`. The exact graph that devices run is scored."""
    frames = references.fetch_frames(object_store, group)
    outputs = _predict_outputs(object_store, candidate, frames)
    baseline_outputs = _predict_outputs(object_store, incumbent, frames) if incumbent else outputs
    gate = Gate.from_outputs(candidate.spec, frames, baseline_outputs, outputs)
    first_result = ComparisonResult("published", "there was no previous expert to compare with")
    return decide(gate) if incumbent else first_result, _measure_candidate(gate)


def compare_experts(
    object_store: ObjectStore, group: str, experts: Sequence[Expert], references: GateFrameReferences
) -> tuple[dict[str, Accuracy | None], str | None]:
    """Return each expert's accuracy, and the hash of the best one that should serve instead of `experts[0]`.

    That takes a significant gain. An expert of an enclosing domain only needs to be as good, because it serves more.
    """
    frames = references.fetch_frames(object_store, group)
    outputs = [_predict_outputs(object_store, expert.bundle, frames) for expert in experts]
    gates = [Gate.from_outputs(experts[0].bundle.spec, frames, outputs[0], candidate) for candidate in outputs]
    gains = {}
    for expert, gate in zip(experts[1:], gates[1:], strict=True):
        gain = gate.primary.scores.gain
        is_general = is_ancestor(expert.domain, experts[0].domain)
        results = [gate.check_improvement(), *([gate.check_non_inferiority()] if is_general and gain >= 0 else ())]
        if any(result.outcome == "published" and not result.approval_reason for result in results):
            gains[expert.hash] = gain
    accuracies = {expert.hash: _measure_candidate(gate) for expert, gate in zip(experts, gates, strict=True)}
    return accuracies, max(gains, key=gains.__getitem__, default=None)


def _predict_outputs(object_store: ObjectStore, bundle: ModelBundle, frames: GateFrames) -> list[list[Output]]:
    return frames.predict_outputs(load_predictor(object_store, bundle))


def _measure_candidate(gate: Gate) -> Accuracy | None:
    evidence = gate.primary
    return measure_accuracy(evidence.task, evidence.scores.candidate_stats, evidence.source, time.time())

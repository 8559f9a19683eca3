"""The tuning job, which runs in the worker process."""

from dataclasses import dataclass

from acclimate.inference.gate import Gate, GateFrames, LabeledJpegs
from acclimate.inference.label_completion import cache_predictions, complete_labels, refine_labels
from acclimate.inference.model_comparison import ComparisonResult
from acclimate.inference.predictor import Predictor
from acclimate.inference.training_strength import StrengthRule
from acclimate.inference.weight_deltas import apply_delta
from schemas.manifest import ModelSpec

LORA_MODULE = "acclimate.training.lora"  # The worker process preloads this module, because it imports torch.
# A device has few frames and none of the user's labels to replay. At full strength, an adapter forgets the classes that
# those frames lack, and the gate's frames, which are as few, do not show that.
ADAPTER_STRENGTH_RULE = StrengthRule(strength=0.5, min_score=0.1)


@dataclass(frozen=True)
class TuningJob:
    graph: bytes
    spec: ModelSpec
    serving_patch: bytes | None  # The current adapter, which is the baseline for the new one.
    training_samples: LabeledJpegs
    held_out_samples: LabeledJpegs


def train_device_adapter(graph: bytes, spec: ModelSpec, samples: LabeledJpegs) -> bytes:
    from acclimate.training.lora import train_adapter

    expert = cache_predictions(Predictor(graph, spec, threads=1))
    strength = ADAPTER_STRENGTH_RULE.select_strength(expert, spec.task, samples)
    samples = complete_labels(refine_labels(samples, expert), expert, spec.classes)
    return train_adapter(graph, spec, samples, strength=strength)


def run_tuning_job(job: TuningJob) -> tuple[ComparisonResult, bytes]:
    """Train an adapter, and return its comparison with the baseline on the held-out samples, and its patch."""
    new_patch = train_device_adapter(job.graph, job.spec, job.training_samples)
    frames = GateFrames(teacher=job.held_out_samples)
    graphs = (apply_delta(job.graph, patch) if patch else job.graph for patch in (job.serving_patch, new_patch))
    baseline_outputs, candidate_outputs = (
        frames.predict_outputs(Predictor(graph, job.spec, threads=1)) for graph in graphs
    )
    comparison = Gate.from_outputs(job.spec, frames, baseline_outputs, candidate_outputs).check_improvement()
    if comparison.approval_reason:  # No operator can approve an adapter.
        comparison = ComparisonResult("undecided", f"{comparison.detail}, but {comparison.approval_reason}")
    return comparison, new_patch

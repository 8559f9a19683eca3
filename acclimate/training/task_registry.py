"""Maps each task to the module that holds its torch training code."""

from types import ModuleType

from acclimate.training import classify, detect, segment, yolo_loss
from schemas.manifest import ModelSpec

# Each task module defines:
# - `Network`, whose `forward_raw` returns the graph's `OUTPUT_NAMES` before any final sigmoid or softmax. The names of
#   its submodules are checkpoint keys, so they must not change.
# - `make_example`, which returns an input image and its targets, and `compute_loss` of raw outputs and those targets.
# - For training: `BATCH_SCHEDULE`, the (batch size, crop size) pairs to cycle through; `VIEWS_PER_FRAME`, the examples
#   made from each decoded frame; `INITIAL_LEARNING_RATE` and `RETRAINING_LEARNING_RATE`.
# - For tuning: `TUNED_LAYER_COUNT`, the number of layers in the tail, and `TUNING_BATCH_SIZE`.
TASK_MODULES: dict[str, ModuleType] = {"detect": detect, "classify": classify, "segment": segment}


def get_task_module(spec: ModelSpec) -> ModuleType:
    """Return the task module for `spec`. The one for box-list detectors has no `Network`: the user supplies it."""
    return yolo_loss if spec.listed else TASK_MODULES[spec.task]

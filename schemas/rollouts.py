"""HTTP API bodies for changing the models that devices serve."""

from typing import Literal

from schemas.base import Count, Model, Name, Text
from schemas.domain import Domain
from schemas.manifest import Expert
from schemas.model_options import ModelOptions
from schemas.provisioning import DeviceSelector

RolloutMode = Literal["observe", "approve", "automatic"]
RolloutStage = Literal["checking", "waiting", "rolling", "paused", "done", "rolled-back", "replaced"]
RolloutAction = Literal["pause", "resume", "approve", "rollback"]
HUB_ACTOR = "hub"
ACTIVE_STAGES = "checking", "waiting", "rolling", "paused"
IN_USE_STAGES = *ACTIVE_STAGES, "done"


class Rollout(Model):
    """The deployment of one expert to its target devices. Every expert has a rollout.

    `by` is the actor that started it, at the Unix time `started`. `at_once` means that it skips the waves. `accuracy`
    is the result of the accuracy check, and `evidence` describes the scores. `waves` lists the devices that have been
    assigned the expert so far. `ready` counts those that have loaded it, out of `total` target devices.
    """

    id: Count = 0
    group: Name
    expert: Expert
    targets: DeviceSelector = DeviceSelector()
    by: Text = HUB_ACTOR
    pushed: bool = False
    at_once: bool = False
    stage: RolloutStage
    detail: Text
    accuracy: Literal["undecided", "passed", "failed", "waived"] = "undecided"
    evidence: Text | None = None
    needs_approval: bool = False
    waves: tuple[tuple[Name, ...], ...] = ()
    ready: Count = 0
    total: Count = 0
    started: float

    @property
    def is_active(self) -> bool:
        return self.stage in ACTIVE_STAGES

    @property
    def needs_operator(self) -> bool:
        """Whether the rollout cannot advance until an operator approves or resumes it."""
        return self.stage in ("waiting", "paused")


class PushRequest(Model):
    """A request to roll out the ONNX file `model`, imported with the options in `reading`.

    `now` skips the accuracy check and the waves. `approve` gives approval in advance. `force` accepts a model that was
    rolled back.
    """

    model: bytes
    reading: ModelOptions = ModelOptions()
    domain: Domain = ()
    targets: DeviceSelector = DeviceSelector()
    now: bool = False
    approve: bool = False
    force: bool = False


class RollbackRequest(Model):
    """A request to roll back an expert.

    `model` is a hash prefix, or a domain for that domain's newest expert. Null selects the group's newest expert.
    """

    model: Text | None = None


class PinRequest(Model):
    """A request to pin `targets` to one expert, which they then use in every domain.

    `model` is a domain or a hash prefix. Null pins each camera to its current expert. `off` removes the pins.
    """

    targets: DeviceSelector = DeviceSelector()
    model: Text | None = None
    off: bool = False


class SetModeRequest(Model):
    """A group's new `mode`.

    "observe" only reports, "approve" requires approval for each new expert, and "automatic" adapts without approval.
    """

    mode: RolloutMode

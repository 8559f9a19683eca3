"""HTTP API bodies for training, the frame pool and the fleet status."""

from typing import Annotated, Literal

from pydantic import Field

from schemas.base import ClassNames, Count, Model, Name, SettingsMap, Sha256, Text, UnitInterval
from schemas.domain import Domain
from schemas.federation import FederatedJob
from schemas.manifest import Accuracy, Expert, ModelSpec, ModelVariant
from schemas.messages import MAX_BATCH_FRAMES, CameraReport, RetrainingQueues, StateReport, Telemetry
from schemas.model_options import TrainingConfig
from schemas.outputs import Annotation
from schemas.rollouts import Rollout, RolloutMode
from schemas.teachers import FittedTeacher

MAX_BODY_BYTES = 360 * 2**20
RetrainingOutcome = Literal["published", "rejected", "undecided", "failed", "kept"]


class TrainingExample(Model):
    jpeg: bytes
    annotation: Annotation | None = None


class UploadBatch(Model):
    """Consecutive frames. Either all of them are used for training, or all are held out."""

    examples: Annotated[list[TrainingExample], Field(min_length=1, max_length=MAX_BATCH_FRAMES)]
    held_out: bool


class TrainingRequest(Model):
    """A request to train a group's initial experts on uploaded frames.

    If `classes` is empty, the classes that the teacher finds are used. If `weights` is set, that model becomes the
    root expert without further training. `recipe` is the training configuration.
    """

    task: Name = "detect"
    classes: ClassNames = ()
    size: Annotated[int, Field(ge=64, le=1920)] | None = None
    recipe: TrainingConfig = TrainingConfig()
    weights: bytes | None = Field(None, repr=False)
    steps: Annotated[int, Field(ge=1, le=10_000_000)] | None = None


class TrainingProgress(Model):
    """The progress of a training run. `share` is the completed fraction. `experts` or `error` is set at the end."""

    stage: str
    share: UnitInterval = 0
    experts: tuple[Expert, ...] | None = None
    error: str | None = None


class RetrainingAttempt(Model):
    """The result of one retraining job, which ended at the Unix time `ended`.

    The outcome "kept" marks a domain that the user's own model was trained on.
    """

    domain: Domain
    frames: Count
    outcome: RetrainingOutcome
    detail: str
    ended: float


class DomainScores(Model):
    """The scores of the nearest experts on one domain, by expert hash.

    All experts are scored on the same subset of the domain's `pooled` held-out frames. `best` is set if an expert
    scores significantly higher than the nearest expert.
    """

    domain: Domain
    pooled: Count
    scores: dict[Sha256, Accuracy | None]
    best: Sha256 | None = None


class DeviceStatus(Model):
    """The status of one device.

    The presence "invited" means that it has not joined, and "unheard" that the hub has no presence message from it.
    `cloned` means that several agents use its identity, `muted` that the hub has muted it for flooding, and `in_step`
    that it has its latest manifest.
    """

    name: Name
    group: Name
    presence: Literal["invited", "unheard", "online", "stopped", "lost", "revoked"]
    tags: tuple[Name, ...] = ()
    hardware: Text | None = None
    settings: SettingsMap = {}
    pinned: bool = False
    cloned: bool = False
    muted: bool = False
    in_step: bool = False
    state: StateReport | None = None
    telemetry: Telemetry | None = None
    reports: tuple[CameraReport, ...] = ()


class DomainStatus(Model):
    """A domain and the number of its labeled `frames`."""

    domain: Domain
    frames: Count


class GroupStatus(Model):
    """The status of one group.

    `untaught` lists the classes that the teacher cannot label, and is null until the teacher has been queried. `forms`
    maps expert hashes to accelerator variants. `standings` has the experts' scores on each domain. Rollouts that have
    ended omit their `waves`.

    `teacher` is the fitted teacher, unless `hub.teacher` names another. `teacher_progress` is set while one is being
    fitted, and after that has failed. `drifting` lists the domains in which a camera has lost much of its accuracy.
    """

    name: Name
    mode: RolloutMode
    spec: ModelSpec | None
    rollouts: tuple[Rollout, ...]
    dimensions: tuple[Text, ...]
    domains: tuple[DomainStatus, ...]
    experts: tuple[Expert, ...]
    untaught: ClassNames | None
    teacher: FittedTeacher | None = None
    teacher_progress: TrainingProgress | None = None
    drifting: tuple[Domain, ...] = ()
    forms: dict[Sha256, tuple[ModelVariant, ...]]
    standings: tuple[DomainScores, ...]
    queues: RetrainingQueues
    attempts: tuple[RetrainingAttempt, ...]


class FleetStatus(Model):
    """The status of all devices, groups and federated jobs at the hub's Unix time `time`."""

    time: float
    observers: tuple[Name, ...]
    devices: tuple[DeviceStatus, ...]
    groups: tuple[GroupStatus, ...]
    jobs: tuple[FederatedJob, ...]


class AuditEntry(Model):
    """An entry in the audit log. `at` is its Unix time."""

    id: Count
    at: float
    actor: Text
    text: str


class TimelineEvent(Model):
    """An event on a device's timeline. `at` is its Unix time, and `kind` is its type."""

    at: float
    kind: Literal["presence", "alarm", "domain", "model", "accuracy", "problem"]
    camera: Name | None = None
    text: Text
    accuracy: Accuracy | None = None


class PooledFrame(Model):
    """The metadata of a frame in the pool. `device` is null for a frame that a user uploaded."""

    sha256: Sha256
    width: Count
    height: Count
    device: Name | None
    domain: Domain
    annotation: Annotation | None


class Correction(Model):
    """A new domain or annotation for a frame in the pool. A null field leaves the stored value unchanged."""

    sha256: Sha256
    domain: Domain | None = None
    annotation: Annotation | None = None

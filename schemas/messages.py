"""The MQTT messages. `schemas.topics` maps each message type to its topic."""

from typing import Annotated, Literal

from pydantic import Field

from schemas.base import Count, Model, Name, Sha256, StoredModel, Text
from schemas.domain import Domain
from schemas.manifest import Accuracy, SignedManifest
from schemas.outputs import Annotation, Output
from schemas.taxonomy import Embedding

MAX_CAMERAS = 64
MAX_BATCH_FRAMES = 64
Seconds = Annotated[float, Field(ge=0)]
CameraFault = Literal["black", "covered", "frozen"]
QueueName = Literal["high", "middle", "low"]


class Presence(Model):
    """The device's connection status. The broker publishes "lost" as its last will. `boot` identifies the agent run."""

    status: Literal["online", "stopped", "lost"]
    boot: Name


class CameraState(Model):
    """A camera's current domain, and the hashes of the `expert` and `adapter` that serve it."""

    domain: Domain
    expert: Sha256 | None
    adapter: Sha256 | None = None
    fault: CameraFault | None = None


class StateReport(Model):
    """The models that the device has loaded and is serving.

    `serial` is the serial number of its manifest. `held` lists the loaded experts, `fastest_ms` has the minimum latency
    of each, and `refused` has the reason for each rejected expert. `accelerator` is the target that the device needs
    variants for, and `fallback` explains why an expert uses a slower runtime. `tuning` is the result of the latest
    adapter training, or the reason that it was skipped. `version` is the agent's Acclimate version; 0.1.0 reports none.
    """

    boot: Name
    version: Text | None = None
    runtime: Text | None
    accelerator: Name | None = None
    fallback: Text | None = None
    serial: Count | None
    cameras: Annotated[dict[Name, CameraState], Field(max_length=MAX_CAMERAS)]
    held: tuple[Sha256, ...]
    fastest_ms: dict[Sha256, float] = {}
    refused: dict[Sha256, Text] = {}
    downloading: Sha256 | None = None
    tuning: Text | None = None
    problem: Text | None = None


class Telemetry(Model):
    """`fps` and `latency_ms` over the last reporting window, and totals since the agent started."""

    boot: Name
    uptime_s: Seconds
    fps: float
    latency_ms: float | None
    frames: Count
    switches: Count
    results_dropped: Count
    traffic_bytes: Count


class InferenceResult(Model):
    """The prediction for one frame, which was captured at the Unix time `captured`.

    `missed` counts the immediately preceding results that the device dropped. `fault` is set if the camera's image is
    blank or frozen.
    """

    camera: Name
    boot: Name
    sequence: Count
    captured: float
    clock_trusted: bool
    width: Count
    height: Count
    domain: Domain
    expert: Sha256
    adapter: Sha256 | None = None
    fault: CameraFault | None = None
    output: Output
    missed: Count = 0


class Alarm(Model):
    """A suspected domain shift, repeated until the hub replies with a domain assignment.

    `reason` is "novel" for an unknown domain, or "recognised" for a known domain that the hub should confirm.
    `signature` is the frames' embedding, and `probe` is the embedding model's hash. `frames` is the maximum number of
    frames that the device will upload.
    """

    id: Name
    camera: Name
    reason: Literal["novel", "recognised"]
    domain: Domain
    signature: Embedding
    probe: Sha256
    frames: Annotated[int, Field(ge=0, le=MAX_BATCH_FRAMES)]


class FrameRequest(Model):
    """A request to upload one batch of `count` frames: those retained for `alarm`, or new frames `spacing_s` apart."""

    id: Name
    camera: Name
    count: Annotated[int, Field(ge=1, le=MAX_BATCH_FRAMES)]
    alarm: Name | None = None
    spacing_s: Seconds = 0


class Frame(Model):
    """One frame of a requested batch. The payload is the JPEG; the other fields are JSON in the `header` property."""

    request: Name
    index: Annotated[int, Field(ge=0, lt=MAX_BATCH_FRAMES)]
    jpeg: bytes = Field(default=b"", exclude=True, repr=False)


class CameraReport(Model):
    """A camera's current domain and its expert's latest accuracy in that domain, measured `age_s` seconds ago.

    It is sent once per reporting window. `uploads` is false if the device never uploads frames.
    """

    camera: Name
    domain: Domain
    accuracy: Accuracy | None = None
    age_s: Seconds | None = None
    uploads: bool = True


class DomainAssignment(Model):
    """The response to an alarm. `domain` is the root if the labeler abstained, and null if the hub is overloaded."""

    alarm: Name
    camera: Name
    domain: Domain | None
    labeller: Text | None = None


class FrameLabels(Model):
    """The teacher's labels for one uploaded frame, in that frame's pixel coordinates."""

    request: Name
    index: Count
    annotation: Annotation


class DesiredState(StoredModel):
    """The signed manifest that the device should apply."""

    file_name = "desired.json"

    manifest: SignedManifest


class BlobUrlRequest(Model):
    """A request for the download URL of a file in the device's manifest."""

    sha256: Sha256


class BlobUrl(Model):
    """A presigned download URL for a file. It expires after a few minutes."""

    sha256: Sha256
    url: Annotated[str, Field(pattern=r"^https://", max_length=4000, repr=False)]


class ClockSync(Model):
    """The hub's Unix time, which the device uses to validate its own clock.

    `member` is false if the hub was restored from a backup that predates the device's join, until the device renews its
    certificate. `repeat` asks a device that was muted to resend its presence and state.
    """

    time: float
    member: bool = True
    repeat: bool = False


class DiagnosisRequest(Model):
    """A request that the device run its diagnostic checks."""

    id: Name


class CheckResult(Model):
    """The result of one diagnostic check. `ok` is null if the check could not run. `advice` suggests a remedy."""

    name: Name
    ok: bool | None
    detail: Text
    advice: Text | None = None


class DecisionRecord(Model):
    """An entry in the device's decision log, written `age_s` seconds ago."""

    age_s: Seconds
    text: Text


class Diagnosis(Model):
    """The results of the device's diagnostic checks, and its recent decisions."""

    id: Name
    checks: tuple[CheckResult, ...]
    decisions: tuple[DecisionRecord, ...] = ()


class RetrainingJob(Model):
    """A job for a domain with `frames` labeled frames. `accuracy` is the lowest that its cameras report."""

    domain: Domain
    queue: QueueName
    frames: Count
    accuracy: float | None = None


class RetrainingQueues(Model):
    """The running retraining job, and the pending jobs of each priority in execution order."""

    running: RetrainingJob | None = None
    high: tuple[RetrainingJob, ...] = ()
    middle: tuple[RetrainingJob, ...] = ()
    low: tuple[RetrainingJob, ...] = ()

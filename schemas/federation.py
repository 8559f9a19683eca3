"""The configuration, MQTT messages, status and exported model of a federated job."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from schemas.base import Count, Model, Name, SettingsMap, Sha256, Text, UnitInterval
from schemas.domain import Domain
from schemas.manifest import Blob
from schemas.messages import BlobUrl
from schemas.provisioning import DEFAULT_GROUP, DeviceSelector

DEFAULT_TABLE = "main"
MAX_FEATURES = 500
MAX_DEVICE_CLASSES = 100
MAX_JOB_CLASSES = 500
MAX_MODEL_VALUES = 2**20  # This is 4 MiB as float32, and 5.6 MB as JSON.
MAX_UPDATE_VALUES = 380_000  # An update of this size fits in one MQTT message.
MAX_VALUE = 1e30
MAX_CURVE_POINTS = 200
COST_SAFETY_FACTOR = 1.5  # The next measured cost may exceed the estimate from earlier rounds.

PackedFloats = Annotated[bytes, Field(max_length=4 * MAX_MODEL_VALUES, repr=False)]  # little-endian float32
NonNegativeValue = Annotated[float, Field(ge=0, le=MAX_VALUE)]
FeatureNames = Annotated[tuple[Text, ...], Field(max_length=MAX_FEATURES)]
JobStage = Literal["gathering", "learning", "scoring", "done", "stopped", "failed"]
ParticipantStatus = Literal["asked", "ready", "working", "silent", "finished", "excluded"]
RoundOutcome = Literal["summary", "trained", "unaffordable", "no-data", "interrupted"]


class CostModel(Model):
    """A device's costs in the job's unit: `step` for each local step, and `round` as the overhead of each round."""

    step: NonNegativeValue
    round: Annotated[float, Field(ge=1e-9, le=MAX_VALUE)]

    def compute_cost(self, step_count: int) -> float:
        return self.round + step_count * self.step


class JobPlan(Model):
    """The part of a job's configuration that is sent to devices. `budget` applies to each device separately.

    A device trains on its table named `table`. For an adapter, it trains on its frames of `domain`, and `expert` is
    the hash of the expert to adapt. Devices key their budget state by `nonce`, because a hub that was restored from a
    backup reuses job IDs.
    """

    learner: Name
    options: SettingsMap = {}
    budget: Annotated[float, Field(gt=0, le=MAX_VALUE)]
    unit: Literal["seconds", "bytes"] = "seconds"
    costs: Literal["fixed", "measured"] = "measured"
    table: Name = DEFAULT_TABLE
    domain: Domain = ()
    expert: Sha256 | None = None
    nonce: Name = "0"

    def can_afford(self, budget_used: float, cost: float) -> bool:
        safety_factor = COST_SAFETY_FACTOR if (self.costs, self.unit) == ("measured", "seconds") else 1
        return budget_used + cost * safety_factor <= self.budget


class JobConfig(Model):
    """The configuration of a federated job.

    `longest_interval` is the maximum number of local steps in a round, and `max_rounds` applies to each device.
    `patience_s` is the response timeout, which starts after the time allowed for the round's training.
    """

    plan: JobPlan
    group: Name = DEFAULT_GROUP
    targets: DeviceSelector = DeviceSelector()
    mode: Literal["sync", "async"] = "async"
    longest_interval: Annotated[int, Field(ge=1, le=2**16)] = 1024
    max_rounds: Annotated[int, Field(ge=1, le=10**6)] = 10_000
    patience_s: Annotated[float, Field(gt=0)] = 30


class FeatureStats(Model):
    """The name (`features`), mean (`means`) and standard deviation (`spreads`) of each feature."""

    features: FeatureNames = ()
    means: tuple[Annotated[float, Field(ge=-MAX_VALUE, le=MAX_VALUE)], ...] = ()
    spreads: tuple[NonNegativeValue, ...] = ()

    @model_validator(mode="after")
    def _validate_lengths(self) -> "FeatureStats":
        if not len(self.features) == len(set(self.features)) == len(self.means) == len(self.spreads):
            raise ValueError("features must be unique, and means and spreads must have one value per feature")
        return self


class DataSummary(FeatureStats):
    """Everything that a device discloses about its data.

    `rows` is the row count, and `spreads` are standard deviations. For an adapter, only `rows` is set.
    """

    rows: Annotated[int, Field(ge=1, le=10**12)]
    classes: Annotated[tuple[Text, ...], Field(max_length=MAX_DEVICE_CLASSES)] = ()


class FeatureSchema(FeatureStats):
    """The feature standardization and class list that all devices of a job use. `spreads` are standard deviations."""

    classes: Annotated[tuple[Text, ...], Field(max_length=MAX_JOB_CLASSES)] = ()


class RoundRequest(Model):
    """Hub to device: train for `steps` local steps from `parameters`, or send a data summary if `steps` is 0.

    `number` is a sequence number that increases for each device, and `version` is the version of `parameters`.
    `terms` is the feature schema, which is included until the device has trained with it. `spent` is the device's
    budget use as recorded by the hub. Parameters that are too large for the broker are replaced by the blob `stored`,
    which can be downloaded from `address`.
    """

    job: Count
    number: Count
    plan: JobPlan
    spent: NonNegativeValue = 0
    steps: Count = 0
    version: Count = 0
    parameters: PackedFloats = b""
    stored: Blob | None = None
    address: BlobUrl | None = None
    terms: FeatureSchema | None = None


class RoundResponse(Model):
    """Device to hub: the response to a round request, whose `number`, `version` and `steps` it echoes.

    `spent` is the cumulative budget use for the job, so a lost or duplicate response does not affect the total.
    `tariff` is the device's current cost model, and `change` is its model update.
    """

    job: Count
    number: Annotated[int, Field(ge=0, lt=2**62)]
    version: Count = 0
    steps: Count = 0
    outcome: RoundOutcome
    spent: NonNegativeValue
    tariff: CostModel
    summary: DataSummary | None = None
    change: PackedFloats = b""
    reason: Text | None = None


class TestSet(Model):
    """A table on which the hub evaluates the model. `values` holds little-endian float64 values in row-major order."""

    features: FeatureNames
    values: Annotated[bytes, Field(max_length=2**26, repr=False)]
    labels: tuple[Text, ...] = ()

    @model_validator(mode="after")
    def _validate_shape(self) -> "TestSet":
        row_count, remainder = divmod(len(self.values), 8 * len(self.features) or 1)
        if remainder or not row_count or not self.features or len(self.labels) not in (0, row_count):
            raise ValueError("values must hold complete rows of float64 features, and labels one entry per row or none")
        return self


class JobRequest(Model):
    """A request to start a federated job. `order` is its configuration, and `test` is an optional test set."""

    order: JobConfig
    test: TestSet | None = None


class ParticipantProgress(Model):
    """The progress of one device in a job.

    `standing` is its status, and `spent` is its budget use. `rounds` counts the updates that the hub accepted, and
    `interval` is the number of local steps in its latest round.
    """

    standing: ParticipantStatus
    spent: NonNegativeValue
    rounds: Count
    interval: Count
    detail: Text | None = None


class CurvePoint(Model):
    """`spent` is the highest budget use of any device at a merge. `value` is the job's `measure` after that merge."""

    spent: NonNegativeValue
    value: float


class FederatedJob(Model):
    """The status of a federated job.

    `order` is its configuration, `version` counts the merges, and `measure` names the metric that `curve` records.
    """

    id: Count
    order: JobConfig
    stage: JobStage
    detail: Text
    version: Count
    devices: dict[Name, ParticipantProgress]
    measure: Text
    curve: Annotated[tuple[CurvePoint, ...], Field(max_length=MAX_CURVE_POINTS)]

    @property
    def is_active(self) -> bool:
        return self.stage in ("gathering", "learning", "scoring")


class Cluster(Model):
    """A K-means cluster. `share` is the fraction of the fleet's rows that are in it.

    `devices` maps each device that has rows in the cluster to the fraction of that device's rows. For the
    `environments` learner, `domain` is the known domain that is nearest to `centre`.
    """

    centre: tuple[float, ...]
    share: UnitInterval
    devices: dict[Name, UnitInterval]
    domain: Domain | None = None


class Layer(Model):
    """An adapted layer. `shape` is the weight shape, output dimension first. `bias` is true if the layer has a bias."""

    shape: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=2, max_length=5)]
    bias: bool = True


class Learned(FeatureSchema):
    """The exported model of a job: the feature schema, and only those other fields that its learner uses.

    A row is standardized as `(x - means) / spreads` and limited to ±`clip`. An SVM has `weights` and `biases`, and
    K-means has `clusters`. An adapter has `layers`, and their weight and bias deltas as `change`.
    """

    format: Literal[1] = 1
    learner: Name
    clip: float | None = None
    weights: tuple[tuple[float, ...], ...] = ()
    biases: tuple[float, ...] = ()
    clusters: tuple[Cluster, ...] = ()
    layers: tuple[Layer, ...] = ()
    change: PackedFloats = b""

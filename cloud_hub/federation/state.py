"""The persistent state of a coordinator, in dataclasses because every update mutates it. Aliases are stored keys."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import ConfigDict, Field

from cloud_hub.federation.aggregation import WeightedAverage
from cloud_hub.federation.bandit import BanditStats
from schemas.base import Model
from schemas.federation import (
    MAX_CURVE_POINTS,
    CostModel,
    CurvePoint,
    DataSummary,
    FeatureSchema,
    JobConfig,
    JobStage,
    ParticipantStatus,
)


@dataclass
class PendingRound:
    """A round that awaits its response. A `step_count` of 0 requests a summary.

    `version` and `age` are those of the model that the round started from.
    """

    step_count: Annotated[int, Field(alias="steps")]
    version: int
    age: float
    deadline_s: Annotated[float, Field(alias="due")] = 0
    last_sent_s: Annotated[float, Field(alias="sent")] = 0


@dataclass
class ParticipantState:
    """The hub's record of one device.

    `summary` is retained until the feature schema exists. `has_feature_schema` is set once the device has trained with
    that schema. `failure_count` counts consecutive unusable responses.
    """

    status: Annotated[ParticipantStatus, Field(alias="standing")] = "asked"
    detail: str | None = None
    round_number: Annotated[int, Field(alias="number")] = 0
    pending_round: Annotated[PendingRound | None, Field(alias="task")] = None
    summary: DataSummary | None = None
    row_count: Annotated[int, Field(alias="rows")] = 0
    has_feature_schema: Annotated[bool, Field(alias="briefed")] = False
    cost_model: Annotated[CostModel | None, Field(alias="tariff")] = None
    budget_used: Annotated[float, Field(alias="spent")] = 0
    update_count: Annotated[int, Field(alias="rounds")] = 0
    interval: int = 0
    failure_count: Annotated[int, Field(alias="strikes")] = 0
    part_fractions: Annotated[tuple[float, ...], Field(alias="shares")] = ()
    bandit_stats: Annotated[BanditStats, Field(alias="evidence")] = field(default_factory=BanditStats)


@dataclass
class LearningCurve:
    """Retains every `stride`-th point and the newest one. `stride` doubles whenever `points` is full."""

    points: list[CurvePoint] = field(default_factory=list)
    stride: int = 1
    added_count: Annotated[int, Field(alias="seen")] = 0

    def add_point(self, point: CurvePoint) -> None:
        if (self.added_count - 1) % self.stride:
            self.points.pop()
        if len(self.points) == MAX_CURVE_POINTS:
            self.points = self.points[::2]
            self.stride = 2 * self.stride
        self.points.append(point)
        self.added_count += 1


@dataclass
class JobState:
    job_id: Annotated[int, Field(alias="job")]
    config: Annotated[JobConfig, Field(alias="order")]
    last_response_s: Annotated[float, Field(alias="heard")]
    stage: JobStage = "gathering"
    detail: str = "collecting data summaries from the devices"
    participants: Annotated[dict[str, ParticipantState], Field(alias="members")] = field(default_factory=dict)
    feature_schema: Annotated[FeatureSchema, Field(alias="terms")] = field(default_factory=FeatureSchema)
    row_limit: int = 0
    version: int = 0
    global_average: Annotated[WeightedAverage, Field(alias="blend")] = field(
        default_factory=lambda: WeightedAverage(b"")
    )
    # The models that pending rounds started from, by version.
    start_models: Annotated[dict[int, bytes], Field(alias="bases")] = field(default_factory=dict)
    # The average of the updates received so far in the current synchronous round.
    round_average: Annotated[WeightedAverage | None, Field(alias="pending")] = None
    # The average of the global models at the times when devices finished, weighted by those devices' row counts.
    finished_average: Annotated[WeightedAverage | None, Field(alias="legacy")] = None
    # The interval and the bandit of a synchronous job. In an asynchronous job, each participant has its own.
    interval: int = 0
    bandit_stats: Annotated[BanditStats, Field(alias="evidence")] = field(default_factory=BanditStats)
    update_norms: Annotated[dict[str, float], Field(alias="strides")] = field(default_factory=dict)
    score: float = 0
    best_score: Annotated[float, Field(alias="best")] = 0
    max_budget_used: Annotated[float, Field(alias="spent")] = 0
    curve: LearningCurve = field(default_factory=LearningCurve)


class Snapshot(Model):
    """The stored form of `JobState`.

    The nested dataclasses inherit `model_config`. Do not give them their own, since it would replace this one,
    including the base64 encoding of bytes.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    state: JobState

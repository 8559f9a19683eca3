"""The state machine of a device in one job: it tracks the budget and turns requests into responses, without I/O."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from schemas.base import Model, to_single_line
from schemas.federation import CostModel, DataSummary, FeatureSchema, RoundOutcome, RoundRequest, RoundResponse

COST_SMOOTHING_FACTOR = 0.3  # The weight of the newest measurement in the moving average of a cost.


class BudgetState(Model):
    """The state of a `Participant`. Save it between `begin_round` and training.

    The aliases are the stored JSON keys.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    cost_model: Annotated[CostModel, Field(alias="tariff")]
    budget_used: Annotated[float, Field(alias="spent")] = 0
    feature_schema: Annotated[FeatureSchema | None, Field(alias="terms")] = None
    last_response: Annotated[RoundResponse | None, Field(alias="answer")] = None

    def strip_payloads(self) -> "BudgetState":
        """Return a copy that is small enough to save in every round. It reports its last round as interrupted."""
        stripped_fields = {"outcome": "interrupted", "summary": None, "change": b"", "reason": None}
        last_response = self.last_response and self.last_response.model_copy(update=stripped_fields)
        return self.model_copy(update={"feature_schema": None, "last_response": last_response})


class Participant:
    """Call `begin_round` for each request.

    If it returns None, end the round with `report_summary` when `is_summary_required`, and otherwise with
    `finish_round`. Call `decline_round` instead if the device has no usable data.
    """

    def __init__(self, budget_state: BudgetState) -> None:
        self.feature_schema = budget_state.feature_schema
        self._cost_model = budget_state.cost_model
        self._budget_used = budget_state.budget_used
        self._budget_used_before_round = budget_state.budget_used
        self._last_response = budget_state.last_response

    @property
    def budget_state(self) -> BudgetState:
        return BudgetState(
            cost_model=self._cost_model,
            budget_used=self._budget_used,
            feature_schema=self.feature_schema,
            last_response=self._last_response,
        )

    def is_summary_required(self, request: RoundRequest) -> bool:
        """Return whether to respond with a summary. A summary also makes the hub resend a lost feature schema."""
        return not request.steps or self.feature_schema is None

    def begin_round(self, request: RoundRequest) -> RoundResponse | None:
        """Return the response to a duplicate or unaffordable `request`.

        Otherwise return None, and charge the round's cost in advance so that a crash cannot lose the charge.
        """
        if self._last_response and request.number <= self._last_response.number:
            return self._last_response
        self.feature_schema = request.terms or self.feature_schema
        self._budget_used_before_round = self._budget_used = max(self._budget_used, request.spent)
        cost = self._cost_model.compute_cost(0 if self.is_summary_required(request) else request.steps)
        if not request.plan.can_afford(self._budget_used, cost):
            return self._record_response(request, "unaffordable")
        self._budget_used += cost
        self._record_response(request, "interrupted")
        return None

    def report_summary(self, request: RoundRequest, summary: DataSummary, cost: float | None = None) -> RoundResponse:
        """Respond with `summary`, and charge `cost`. If `cost` is None, charge a round of zero steps."""
        if cost is not None:
            self._budget_used = self._budget_used_before_round + cost
        return self._record_response(request, "summary", summary=summary)

    def finish_round(
        self, request: RoundRequest, update: bytes, measured_costs: CostModel | None = None
    ) -> RoundResponse:
        """Respond with `update`. Unless the job has fixed costs, charge `measured_costs` and update the cost model."""
        if measured_costs and request.plan.costs == "measured":
            self._budget_used = self._budget_used_before_round + measured_costs.compute_cost(request.steps)
            estimate = self._cost_model
            self._cost_model = CostModel(
                step=estimate.step + COST_SMOOTHING_FACTOR * (measured_costs.step - estimate.step),
                round=estimate.round + COST_SMOOTHING_FACTOR * (measured_costs.round - estimate.round),
            )
        return self._record_response(request, "trained", change=update)

    def decline_round(self, request: RoundRequest, reason: object) -> RoundResponse:
        """Respond that the device has no usable data, and charge only the round overhead."""
        self._budget_used = self._budget_used_before_round + self._cost_model.round
        return self._record_response(request, "no-data", reason=to_single_line(reason))

    def _record_response(self, request: RoundRequest, outcome: RoundOutcome, **payload: Any) -> RoundResponse:
        self._last_response = RoundResponse(
            job=request.job,
            number=request.number,
            version=request.version,
            steps=request.steps,
            outcome=outcome,
            spent=self._budget_used,
            tariff=self._cost_model,
            **payload,
        )
        return self._last_response

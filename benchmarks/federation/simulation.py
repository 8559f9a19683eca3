"""Simulates one job on a virtual clock, with the production coordinator and participants."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from acclimate.learners.base import pack_floats, unpack_floats
from benchmarks.data import load_or_compute
from benchmarks.federation.problems import Problem
from benchmarks.simulation.clock import VirtualClock
from cloud_hub.federation.bandit import IntervalPolicy
from cloud_hub.federation.coordinator import Coordinator, Outbox
from edge_agent.federation.participant import BudgetState, Participant
from schemas.federation import CostModel, JobConfig, RoundRequest

SEEDS = range(5)  # The method was developed on seeds of 100 and above.
SCORE_TOLERANCE = 0.03  # The target score is this much below the centralized score.


class SimulatedFleet:
    """The tables and trainers of the simulated devices."""

    def __init__(self, problem: Problem, device_count: int, is_skewed: bool, seed: int) -> None:
        learner = problem.learner
        self.problem = problem
        self.seed = seed
        self.hub_table, self.tables = problem.partition_rows(device_count, is_skewed, seed)
        self.summaries = [learner.summarize_table(table) for table in self.tables]
        self.feature_schema = learner.build_feature_schema(self.summaries)
        self.score_model = problem.create_test_scorer(self.feature_schema)
        self._trainers = [learner.create_trainer(table, self.feature_schema) for table in self.tables]
        self.train_round = lru_cache(4096)(self._train_round)  # Many runs have the same first rounds.

    def _train_round(self, device_index: int, round_number: int, step_count: int, parameters: bytes) -> bytes:
        rng = np.random.default_rng([self.seed, device_index, round_number])
        return pack_floats(self._trainers[device_index](unpack_floats(parameters), step_count, rng))


get_fleet = lru_cache(10)(SimulatedFleet)


@dataclass(frozen=True)
class Scenario:
    """The devices' step costs are evenly spaced from 1 to `heterogeneity`.

    If `jitter` is nonzero, each cost varies by up to that fraction, and the job uses measured costs.
    """

    problem: Problem
    device_count: int
    is_skewed: bool
    heterogeneity: float
    round_cost: float
    budget: float
    jitter: float = 0
    seed: int = 0

    @property
    def fleet(self) -> SimulatedFleet:
        return get_fleet(self.problem, self.device_count, self.is_skewed, self.seed)


@dataclass(frozen=True)
class Method:
    """Without `create_policy`, the coordinator uses its default bandit. `name` can appear in metric keys."""

    name: str
    mode: str
    create_policy: Callable[[Scenario], IntervalPolicy] | None = None
    has_test_set: bool = False


@dataclass(frozen=True)
class RunResult:
    """`budget_used` is the time until the target score was reached, or the full budget if it was not."""

    budget_used: float
    has_reached_target: bool
    score: float
    merge_count: int
    over_budget_count: int


class JobSimulation:
    """The budget is elapsed time, so waiting for a slower device consumes it. No method is charged for summaries."""

    def __init__(self, scenario: Scenario, method: Method, stop_at_target: bool) -> None:
        self._scenario = scenario
        self._fleet = scenario.fleet
        self._clock = VirtualClock()
        self._target_score = scenario.problem.centralized_score - SCORE_TOLERANCE if stop_at_target else np.inf
        self._policy = method.create_policy and method.create_policy(scenario)
        self._rng = np.random.default_rng(scenario.seed)
        self._target_reached_s = None
        cost_mode = "measured" if scenario.jitter else "fixed"
        plan = scenario.problem.plan.model_copy(update={"budget": scenario.budget, "costs": cost_mode})
        config = JobConfig(plan=plan, mode=method.mode)
        test_table = self._fleet.hub_table if method.has_test_set else None
        self._coordinator = Coordinator.start(scenario.seed, config, 0, test_table, self._policy)
        step_costs = np.linspace(1, scenario.heterogeneity, scenario.device_count)
        self._cost_models = [CostModel(step=step_cost, round=scenario.round_cost) for step_cost in step_costs]
        self._participants = [Participant(BudgetState(cost_model=cost_model)) for cost_model in self._cost_models]
        # The costs are summed independently of the participants' own accounting, in order to verify it.
        self._total_costs = np.zeros(scenario.device_count)

    def run(self) -> RunResult:
        self._deliver_requests(self._coordinator.add_devices(map(str, range(len(self._participants))), 0))
        self._clock.advance_to(self._scenario.budget)
        return RunResult(
            budget_used=self._target_reached_s or self._scenario.budget,
            has_reached_target=self._target_reached_s is not None,
            score=self._fleet.score_model(self._coordinator.model),
            merge_count=self._coordinator.version,
            over_budget_count=int((self._total_costs > self._scenario.budget * (1 + 1e-12)).sum()),
        )

    def _deliver_requests(self, outbox: Outbox) -> None:
        for device, request in outbox.items():
            device_index = int(device)
            participant = self._participants[device_index]
            costs = self._cost_models[device_index]
            if response := participant.begin_round(request):
                self._deliver_requests(self._coordinator.handle_response(device, response, self._clock.now_s))
            elif participant.is_summary_required(request):
                response = participant.report_summary(request, self._fleet.summaries[device_index], 0)
                self._deliver_requests(self._coordinator.handle_response(device, response, 0))
            else:
                if jitter := self._scenario.jitter:
                    step_factor, round_factor = self._rng.uniform(1 - jitter, 1 + jitter, 2)
                    costs = CostModel(step=costs.step * step_factor, round=costs.round * round_factor)
                duration_s = costs.compute_cost(request.steps)
                self._total_costs[device_index] += duration_s
                self._clock.call_later(duration_s, partial(self._finish_round, device_index, request, costs))

    def _finish_round(self, device_index: int, request: RoundRequest, costs: CostModel) -> None:
        if self._target_reached_s:
            return
        update = self._fleet.train_round(device_index, request.number, request.steps, request.parameters)
        previous_version = self._coordinator.version
        if observe_update := getattr(self._policy, "observe_update", None):
            observe_update(device_index, unpack_floats(request.parameters), unpack_floats(update))
        response = self._participants[device_index].finish_round(request, update, costs)
        outbox = self._coordinator.handle_response(str(device_index), response, self._clock.now_s)
        if (
            self._coordinator.version > previous_version
            and self._target_score <= 1
            and self._fleet.score_model(self._coordinator.model) >= self._target_score
        ):
            self._target_reached_s = self._clock.now_s
        self._deliver_requests(outbox)


def simulate_all_seeds(scenario: Scenario, method: Method, stop_at_target: bool) -> list[RunResult]:
    """Return one result for each of SEEDS. The results are cached on disk."""
    cache_key = "federation", replace(scenario, problem=scenario.problem.cache_key), method.name, stop_at_target
    return load_or_compute(
        cache_key, lambda: [JobSimulation(replace(scenario, seed=seed), method, stop_at_target).run() for seed in SEEDS]
    )

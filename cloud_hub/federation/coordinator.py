"""The state machine of one federated job: it turns device responses and the time into round requests, without I/O."""

from collections.abc import Iterable
from copy import deepcopy

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.learners import create_learner
from acclimate.learners.base import Contribution, Scorer, TableLearner, pack_floats, unpack_floats
from acclimate.learners.standardization import compute_row_limit
from acclimate.learners.tables import Table
from cloud_hub.federation.aggregation import WeightedAverage, record_update_norm, validate_update
from cloud_hub.federation.bandit import Bandit, BanditStats, IntervalPolicy, list_intervals
from cloud_hub.federation.state import JobState, ParticipantState, PendingRound, Snapshot
from schemas.base import to_single_line
from schemas.federation import (
    CostModel,
    CurvePoint,
    DataSummary,
    FederatedJob,
    JobConfig,
    JobStage,
    Learned,
    ParticipantProgress,
    ParticipantStatus,
    RoundRequest,
    RoundResponse,
)

MAX_CONSECUTIVE_FAILURES = 3  # A device is excluded after this many consecutive unusable responses.
MAX_SCORE_DROP = 0.1  # A merge is discarded if its score is more than this below the best score.
DURATION_SAFETY_FACTOR = 3  # A round may take this multiple of its expected duration before its timeout starts.
SENDS_PER_TIMEOUT = 3  # A pending request is sent this many times in each period of `JobConfig.patience_s`.
Outbox = dict[str, RoundRequest]  # keyed by device name


class Coordinator:
    """Schedules the rounds of one job.

    Call `add_devices` when devices come online, `handle_response` for each response, and `run_periodic_tasks` about
    once a second. Each returns the requests that the caller must send.
    """

    def __init__(
        self, snapshot: Snapshot, now_s: float, test_table: Table | None = None, policy: IntervalPolicy | None = None
    ) -> None:
        """Resume from `snapshot`. `now_s` may come from a different clock than the snapshot's timestamps."""
        self._state = state = deepcopy(snapshot.state)
        self._config = config = state.config
        self._learner = create_learner(config.plan)
        if test_table and not isinstance(self._learner, TableLearner):
            raise AcclimateError(f"the {config.plan.learner} learner takes no test table")
        self._test_table = test_table
        self._policy = policy or Bandit(self._learner.half_gain_steps)
        self._arms = list_intervals(config.longest_interval)
        self._is_synchronous = config.mode == "sync"
        self._scorer = self._create_scorer() if state.stage == "learning" else None
        self._total_row_count = sum(participant.row_count for participant in state.participants.values())
        self._outbox: Outbox = {}
        state.last_response_s = now_s
        for participant in state.participants.values():
            if pending_round := participant.pending_round:
                pending_round.deadline_s = self._compute_deadline(participant, pending_round.step_count, now_s)
                pending_round.last_sent_s = now_s - config.patience_s  # This makes a resend due immediately.

    @classmethod
    def start(
        cls,
        job_id: int,
        config: JobConfig,
        now_s: float,
        test_table: Table | None = None,
        policy: IntervalPolicy | None = None,
    ) -> "Coordinator":
        """Start a job. Utility is the score gain on `test_table`, or without one, the norm of the model's change."""
        return cls(Snapshot(state=JobState(job_id, config, now_s)), now_s, test_table, policy)

    @property
    def is_active(self) -> bool:
        return self._state.stage in ("gathering", "learning")

    @property
    def version(self) -> int:
        """The number of merges into the global model."""
        return self._state.version

    @property
    def model(self) -> np.ndarray:
        return unpack_floats(self._state.global_average.model)

    def create_snapshot(self) -> Snapshot:
        self._prune_start_models()
        return Snapshot(state=deepcopy(self._state))

    def get_status(self) -> FederatedJob:
        state = self._state
        return FederatedJob(
            id=state.job_id,
            order=state.config,
            stage=state.stage,
            detail=state.detail,
            version=state.version,
            devices={device: _build_progress(participant) for device, participant in state.participants.items()},
            measure=self._learner.metric if self._test_table and isinstance(self._learner, TableLearner) else "change",
            curve=tuple(state.curve.points),
        )

    def export_model(self) -> Learned:
        state = self._state
        if not self.version:
            raise AcclimateError(f"job {state.job_id} has learned nothing: {state.detail}")
        contributions = {
            device: Contribution(participant.row_count, participant.part_fractions)
            for device, participant in state.participants.items()
            if participant.part_fractions
        }
        return self._learner.export_model(self.model, state.feature_schema, contributions)

    def add_devices(self, devices: Iterable[str], now_s: float) -> Outbox:
        """Handle `devices` that are online when the job starts, join it later, or reconnect."""
        for device in devices if self.is_active else ():
            participant = self._state.participants.setdefault(device, ParticipantState())
            if pending_round := participant.pending_round:
                participant.status = "working" if pending_round.step_count else "asked"
                participant.detail = None
                pending_round.deadline_s = self._compute_deadline(participant, pending_round.step_count, now_s)
                self._queue_request(device, pending_round, now_s)
            elif participant.status in ("asked", "silent"):
                self._schedule_device(device, now_s)
        return self._advance_job(now_s)

    def handle_response(self, device: str, response: RoundResponse, now_s: float) -> Outbox:
        state = self._state
        participant = state.participants.get(device)
        if (
            not self.is_active
            or not participant
            or response.job != state.job_id
            or response.number < participant.round_number
        ):
            return {}
        participant.budget_used = max(participant.budget_used, response.spent)
        pending_round = participant.pending_round
        if not pending_round and participant.status != "silent":
            return {}
        state.last_response_s = now_s
        state.max_budget_used = min(max(state.max_budget_used, participant.budget_used), self._config.plan.budget)
        # A response does not match if it missed its synchronous round, or if the hub resumed from an older snapshot.
        matches_pending_round = pending_round and (
            (response.number, response.version, response.steps)
            == (participant.round_number, pending_round.version, pending_round.step_count)
        )
        participant.round_number = response.number
        participant.pending_round = None
        participant.cost_model = response.tariff
        participant.detail = None
        participant.failure_count += 1  # A usable response resets the count.
        try:
            if response.outcome == "no-data":
                _set_status(participant, "excluded", response.reason or "the device has no usable data")
            elif response.summary:
                self._handle_summary(participant, response.summary)
            elif pending_round and matches_pending_round and pending_round.step_count and response.outcome == "trained":
                self._handle_update(device, pending_round, response.change)
        except AcclimateError as error:
            participant.detail = to_single_line(error)
        if participant.status != "excluded":
            self._schedule_device(device, now_s)
        return self._advance_job(now_s)

    def run_periodic_tasks(self, now_s: float) -> Outbox:
        """Resend pending requests, and mark the devices that missed their deadline as silent."""
        for device, participant in self._state.participants.items():
            if (pending_round := participant.pending_round) and participant.status != "silent":
                if now_s >= pending_round.deadline_s:
                    participant.status = "silent"
                    participant.detail = "the device did not answer before the round's deadline"
                elif now_s - pending_round.last_sent_s >= self._config.patience_s / SENDS_PER_TIMEOUT:
                    self._queue_request(device, pending_round, now_s)
        self._prune_start_models()
        return self._advance_job(now_s)

    def stop(self, actor: str) -> None:
        if not self.is_active:
            raise AcclimateError(f"cannot stop job {self._state.job_id}: its stage is {self._state.stage}")
        self._end_job("stopped", f"by {actor}")

    def _handle_summary(self, participant: ParticipantState, summary: DataSummary) -> None:
        participant.has_feature_schema = False
        if self._state.stage == "gathering":
            participant.summary = summary
            participant.failure_count = 0
            return
        try:
            self._learner.validate_summary(summary, self._state.feature_schema)
        except AcclimateError as error:
            _set_status(participant, "excluded", error)
            return
        row_count = min(summary.rows, self._state.row_limit)
        self._total_row_count = self._total_row_count - participant.row_count + row_count
        participant.row_count = row_count

    def _handle_update(self, device: str, pending_round: PendingRound, packed_update: bytes) -> None:
        state = self._state
        participant = state.participants[device]
        step_count = pending_round.step_count
        delta, fractions, update_norm = validate_update(self._learner, state.feature_schema, packed_update, step_count)
        start_model = unpack_floats(state.start_models[pending_round.version])
        model = start_model + delta * record_update_norm(state.update_norms, device, update_norm)
        if state.finished_average:
            finished_fraction = min(1, state.finished_average.total_weights[0] / self._total_row_count)
            model += (unpack_floats(state.finished_average.model) - model) * finished_fraction
        age = pending_round.age + step_count
        weight = participant.row_count / self._total_row_count
        participant.has_feature_schema = True
        participant.failure_count = 0
        participant.part_fractions = tuple(fractions.tolist())
        participant.update_count += 1
        if self._is_synchronous:
            round_average = state.round_average or WeightedAverage(state.global_average.model)
            state.round_average = round_average.merge_model(model, age, weight * fractions, 0)
        else:
            candidate = state.global_average.merge_model(model, age, weight * fractions, weight)
            if not self._commit_average(candidate, participant.bandit_stats, step_count):
                participant.detail = "the device's last update was discarded because it lowered the test score"

    def _commit_average(self, candidate: WeightedAverage, bandit_stats: BanditStats, interval: int) -> bool:
        """Record the utility of `candidate` and make it the global model, or return False if its score is too low."""
        state = self._state
        model = unpack_floats(candidate.model)
        if self._scorer:
            metric_value = self._scorer(model)
            self._policy.record_utility(bandit_stats, interval, metric_value - state.score)
            if metric_value < state.best_score - MAX_SCORE_DROP:
                return False
            state.score = metric_value
            state.best_score = max(state.best_score, metric_value)
        else:
            metric_value = float(np.linalg.norm(model - self.model))
            self._policy.record_utility(bandit_stats, interval, metric_value)
        state.global_average = candidate
        state.version = state.version + 1
        state.curve.add_point(CurvePoint(spent=state.max_budget_used, value=metric_value))
        return True

    def _schedule_device(self, device: str, now_s: float) -> None:
        """Assign the next round or status to a device that has no pending round."""
        participant = self._state.participants[device]
        cost_model = participant.cost_model
        if cost_model and not self._config.plan.can_afford(participant.budget_used, cost_model.compute_cost(1)):
            self._finish_participant(participant, "the device cannot afford another round")
        elif participant.failure_count >= MAX_CONSECUTIVE_FAILURES:
            reason = participant.detail or f"{MAX_CONSECUTIVE_FAILURES} consecutive responses were unusable"
            _set_status(participant, "excluded", reason)
        elif participant.update_count >= self._config.max_rounds:
            self._finish_participant(participant, f"the device reached max_rounds ({self._config.max_rounds})")
        elif not participant.row_count and not participant.summary:
            self._assign_round(device, 0, now_s)
        elif self._is_synchronous or self._state.stage == "gathering":
            participant.status = "ready"
        else:
            self._assign_round(device, self._select_interval([participant], participant.bandit_stats), now_s)

    def _finish_participant(self, participant: ParticipantState, reason: str) -> None:
        """Mark `participant` as finished, and add the current global model to `finished_average`.

        Later updates are interpolated toward that average. Otherwise the model would fit only the remaining devices.
        """
        state = self._state
        if participant.status != "finished" and participant.update_count and state.version:
            finished_average = state.finished_average or WeightedAverage(state.global_average.model)
            state.finished_average = finished_average.merge_model(self.model, 1, np.array([participant.row_count]), 0)
        _set_status(participant, "finished", reason)

    def _advance_job(self, now_s: float) -> Outbox:
        """Apply the job-level transitions that are possible, then return and clear the outbox."""
        state = self._state
        if state.stage == "gathering" and not self._has_participant_in("asked"):
            self._start_learning(now_s)
        if state.stage == "learning" and self._is_synchronous and not self._has_participant_in("working"):
            self._advance_synchronous_round(now_s)
        if self.is_active and not self._has_participant_in("working", "asked", "ready"):
            self._end_idle_job(now_s)
        outbox, self._outbox = self._outbox, {}
        return outbox

    def _start_learning(self, now_s: float) -> None:
        """Build the feature schema from the collected summaries, and initialize the model."""
        state = self._state
        summaries = {
            device: participant.summary for device, participant in state.participants.items() if participant.summary
        }
        if not summaries:
            return
        try:
            state.feature_schema = self._learner.build_feature_schema(list(summaries.values()))
            self._scorer = self._create_scorer()
        except AcclimateError as error:
            self._end_job("failed", error)
            return
        state.stage = "learning"
        state.detail = "learning"
        state.row_limit = compute_row_limit([summary.rows for summary in summaries.values()])
        initial_model = self._learner.initialize_model(state.feature_schema, np.random.default_rng(state.job_id))
        state.global_average = WeightedAverage(pack_floats(initial_model))
        if self._scorer:
            state.score = state.best_score = self._scorer(self.model)
        for device, summary in summaries.items():
            participant = state.participants[device]
            participant.summary = None
            self._handle_summary(participant, summary)
            if participant.status == "ready":
                self._schedule_device(device, now_s)

    def _advance_synchronous_round(self, now_s: float) -> None:
        """Commit the current synchronous round, and start the next one."""
        state = self._state
        if state.round_average:
            self._commit_average(state.round_average, state.bandit_stats, state.interval)
        state.round_average = None
        for participant in state.participants.values():
            if participant.pending_round and participant.pending_round.step_count:
                participant.pending_round = None
            if state.finished_average and participant.status == "ready":
                _set_status(participant, "finished", "another device has finished, which ends a synchronous job")
        ready_participants = {
            device: participant for device, participant in state.participants.items() if participant.status == "ready"
        }
        if ready_participants:
            state.interval = self._select_interval(list(ready_participants.values()), state.bandit_stats)
            for device in ready_participants:
                self._assign_round(device, state.interval, now_s)

    def _end_idle_job(self, now_s: float) -> None:
        """End a job with no active device. If devices are silent or none has joined, first wait for two timeouts."""
        state = self._state
        is_awaiting_devices = self._has_participant_in("silent") or not state.participants
        if is_awaiting_devices and now_s - state.last_response_s < 2 * self._config.patience_s:
            return
        if state.version:
            self._end_job("done", "every device has finished, timed out or been excluded")
        else:
            reasons = (f"{device}: {participant.detail}" for device, participant in state.participants.items())
            self._end_job("failed", f"no update was merged; {next(reasons, 'no device joined')}")

    def _select_interval(self, participants: list[ParticipantState], bandit_stats: BanditStats) -> int:
        """Select an interval that all `participants` can afford, using their highest costs and budget use."""
        plan = self._config.plan
        budgets = [
            (participant.budget_used, participant.cost_model) for participant in participants if participant.cost_model
        ]
        affordable_arms = [
            arm
            for arm in self._arms
            if all(plan.can_afford(budget_used, cost_model.compute_cost(arm)) for budget_used, cost_model in budgets)
        ]
        max_costs = CostModel(
            step=max(cost_model.step for _, cost_model in budgets),
            round=max(cost_model.round for _, cost_model in budgets),
        )
        remaining_budget = plan.budget - max(budget_used for budget_used, _ in budgets)
        return self._policy.select_interval(bandit_stats, affordable_arms, max_costs, remaining_budget)

    def _assign_round(self, device: str, step_count: int, now_s: float) -> None:
        state = self._state
        participant = state.participants[device]
        participant.round_number += 1
        participant.status = "working" if step_count else "asked"
        participant.interval = step_count
        deadline_s = self._compute_deadline(participant, step_count, now_s)
        participant.pending_round = PendingRound(step_count, state.version, state.global_average.age, deadline_s)
        state.start_models[state.version] = state.global_average.model
        self._queue_request(device, participant.pending_round, now_s)

    def _compute_deadline(self, participant: ParticipantState, step_count: int, now_s: float) -> float:
        cost_model = participant.cost_model
        duration_s = cost_model.compute_cost(step_count) if cost_model and self._config.plan.unit == "seconds" else 0
        return now_s + DURATION_SAFETY_FACTOR * duration_s + self._config.patience_s

    def _queue_request(self, device: str, pending_round: PendingRound, now_s: float) -> None:
        state = self._state
        participant = state.participants[device]
        pending_round.last_sent_s = now_s
        self._outbox[device] = RoundRequest(
            job=state.job_id,
            number=participant.round_number,
            plan=self._config.plan,
            spent=participant.budget_used,
            steps=pending_round.step_count,
            version=pending_round.version,
            parameters=state.start_models[pending_round.version] if pending_round.step_count else b"",
            terms=state.feature_schema if pending_round.step_count and not participant.has_feature_schema else None,
        )

    def _create_scorer(self) -> Scorer | None:
        if not self._test_table or not isinstance(self._learner, TableLearner):
            return None
        try:
            return self._learner.create_scorer(self._test_table, self._state.feature_schema)
        except AcclimateError as error:
            raise AcclimateError(f"the test set does not fit the feature schema: {error}") from None

    def _has_participant_in(self, *statuses: ParticipantStatus) -> bool:
        return any(participant.status in statuses for participant in reversed(self._state.participants.values()))

    def _prune_start_models(self) -> None:
        state = self._state
        required_versions = {
            participant.pending_round.version
            for participant in state.participants.values()
            if participant.pending_round
        }
        state.start_models = {
            version: model for version, model in state.start_models.items() if version in required_versions
        }

    def _end_job(self, stage: JobStage, detail: object) -> None:
        self._state.stage = stage
        self._state.detail = to_single_line(detail)
        for participant in self._state.participants.values():
            participant.pending_round = None
            if participant.status in ("asked", "ready", "working"):
                participant.status = "finished"


def _set_status(participant: ParticipantState, status: ParticipantStatus, reason: object) -> None:
    participant.status = status
    participant.detail = to_single_line(reason)


def _build_progress(participant: ParticipantState) -> ParticipantProgress:
    return ParticipantProgress(
        standing=participant.status,
        spent=participant.budget_used,
        rounds=participant.update_count,
        interval=participant.interval,
        detail=participant.detail,
    )

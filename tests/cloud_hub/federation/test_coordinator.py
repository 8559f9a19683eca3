"""Tests of a coordinator and its participants, connected in memory on a virtual clock."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acclimate.errors import AcclimateError
from acclimate.learners import create_learner, predict
from acclimate.learners.base import pack_floats, unpack_floats
from acclimate.learners.tables import Table, build_embedding_table
from cloud_hub.federation.aggregation import WeightedAverage
from cloud_hub.federation.coordinator import Coordinator
from cloud_hub.federation.state import LearningCurve, Snapshot
from edge_agent.federation.participant import BudgetState, Participant
from schemas.federation import MAX_CURVE_POINTS, CostModel, CurvePoint, DataSummary, JobConfig, JobPlan

BOTH_MODES = pytest.mark.parametrize("mode", ["sync", "async"])
SVM_PLAN = JobPlan(learner="svm", options={"label": "kind"}, budget=300, costs="fixed")
# "step" is repeated so that about half of the sampled events inject no fault.
FAULT_EVENTS = ["step"] * 4 + ["drop", "reorder", "restore", "snapshot", "reset_device"]


def make_table(seed, class_indices=(0, 1, 2)):
    """Return 120 rows from well-separated Gaussian clusters, one for each class."""
    rng = np.random.default_rng(seed)
    ground_truth = rng.choice(class_indices, 120)
    values = np.eye(3)[ground_truth] * 5 + rng.normal(size=(120, 3)) + 100
    return Table(("x", "y", "z"), values, [str(class_index) for class_index in ground_truth])


def make_participant(step_cost, round_cost):
    return Participant(BudgetState(cost_model=CostModel(step=step_cost, round=round_cost)))


class InMemoryFleet:
    """A coordinator with one participant for each of `tables`.

    `corruptions` maps a device to a function that returns the fields to override in each of its responses. Requests
    to `offline_devices` are dropped.
    """

    def __init__(self, mode, plan=SVM_PLAN, tables=None, test_table=None, corruptions=None, offline_devices=()):
        self.tables = tables or {device: make_table(index) for index, device in enumerate("abc")}
        self.learner = create_learner(plan)
        self.test_table = test_table
        self.corruptions = corruptions or {}
        self.offline_devices = set(offline_devices)
        self.coordinator = Coordinator.start(1, JobConfig(plan=plan, mode=mode, longest_interval=16), 0, test_table)
        self.participants = {}
        self.now_s = 0
        self.pending_requests = []
        self.sent_responses = []
        self.add_devices(*self.tables)

    def add_devices(self, *devices):
        self.pending_requests += self.coordinator.add_devices(devices, self.now_s).items()

    def build_response(self, device, request):
        participant = self.participants.setdefault(device, make_participant(1, 10))
        if response := participant.begin_round(request):
            return response
        if self.tables[device] is None:
            return participant.decline_round(request, "rows.csv is missing")
        if participant.is_summary_required(request):
            return participant.report_summary(request, self.learner.summarize_table(self.tables[device]))
        train_model = self.learner.create_trainer(self.tables[device], participant.feature_schema)
        update = train_model(unpack_floats(request.parameters), request.steps, np.random.default_rng(request.number))
        return participant.finish_round(request, pack_floats(update))

    def step(self, step_count=1):
        """In each step, deliver one pending request, or advance the clock if there is none."""
        for _ in range(step_count):
            if not self.pending_requests:
                self.advance_clock(5)
                continue
            device, request = self.pending_requests.pop(0)
            if device not in self.offline_devices:
                response = self.build_response(device, request)
                overrides = self.corruptions.get(device, lambda _: {})(response)
                self.send_response(device, response.model_copy(update=overrides))

    def advance_clock(self, duration_s):
        self.now_s += duration_s
        self.pending_requests += self.coordinator.run_periodic_tasks(self.now_s).items()

    def send_response(self, device, response):
        self.sent_responses.append((device, response))
        self.pending_requests += self.coordinator.handle_response(device, response, self.now_s).items()

    def restore_snapshot(self, snapshot_json):
        self.now_s = 0
        self.pending_requests = []
        self.coordinator = Coordinator(Snapshot.model_validate_json(snapshot_json), self.now_s, self.test_table)

    def run_to_completion(self):
        for _ in range(2000):
            if not self.coordinator.is_active:
                return self.coordinator.get_status()
            self.step()
        raise AssertionError("the job did not end within 2000 steps")

    @property
    def accuracy(self):
        return np.mean(np.array(predict(self.coordinator.export_model(), make_table(99))) == make_table(99).labels)


@BOTH_MODES
@pytest.mark.parametrize("test_table", [None, make_table(50)])
def test_job_learns_all_classes_within_budget_when_each_device_lacks_one(mode, test_table):
    tables = {"a": make_table(0, (0, 1)), "b": make_table(1, (1, 2)), "c": make_table(2, (0, 2))}
    fleet = InMemoryFleet(mode, tables=tables, test_table=test_table)
    job = fleet.run_to_completion()
    assert (job.stage, job.measure) == ("done", "accuracy" if test_table else "change")
    assert fleet.accuracy > 0.95
    assert all(289 < progress.spent <= 300 and progress.standing == "finished" for progress in job.devices.values())
    assert len(job.curve) == job.version
    assert job.curve[-1].spent == max(progress.spent for progress in job.devices.values())


@BOTH_MODES
def test_duplicate_responses_have_no_effect(mode):
    reference_fleet = InMemoryFleet(mode)
    fleet = InMemoryFleet(mode)
    while fleet.coordinator.is_active:
        fleet.step()
        for device, response in fleet.sent_responses[-5:]:
            assert fleet.coordinator.handle_response(device, response, fleet.now_s) == {}
    assert fleet.coordinator.get_status() == reference_fleet.run_to_completion()
    assert fleet.coordinator.export_model() == reference_fleet.coordinator.export_model()


@BOTH_MODES
@pytest.mark.parametrize("step_count", [1, 4, 14])
def test_restored_coordinator_produces_same_model(mode, step_count):
    reference_fleet = InMemoryFleet(mode)
    fleet = InMemoryFleet(mode)
    fleet.step(step_count)
    pending_requests = fleet.pending_requests
    fleet.restore_snapshot(fleet.coordinator.create_snapshot().model_dump_json())
    assert fleet.coordinator.run_periodic_tasks(0) == dict(pending_requests)
    fleet.pending_requests = pending_requests
    assert fleet.run_to_completion() == reference_fleet.run_to_completion()
    assert fleet.coordinator.export_model() == reference_fleet.coordinator.export_model()


@settings(max_examples=30)
@given(st.sampled_from(["sync", "async"]), st.lists(st.sampled_from(FAULT_EVENTS), max_size=40))
def test_job_tolerates_lost_requests_stale_snapshots_and_device_resets(mode, events):
    fleet = InMemoryFleet(mode, SVM_PLAN.model_copy(update={"budget": 600}))
    snapshot_json = fleet.coordinator.create_snapshot().model_dump_json()
    for event in events:
        fleet.step()
        if event == "drop":
            fleet.pending_requests = fleet.pending_requests[1:]
        elif event == "reorder":
            fleet.pending_requests.reverse()
        elif event == "snapshot":
            snapshot_json = fleet.coordinator.create_snapshot().model_dump_json()
        elif event == "restore":
            fleet.restore_snapshot(snapshot_json)
        elif event == "reset_device":
            fleet.participants.pop("a", None)
    job = fleet.run_to_completion()
    assert job.stage == "done"
    assert job.devices["b"].spent == fleet.participants["b"].budget_state.budget_used <= 600
    assert fleet.accuracy > 0.95


@BOTH_MODES
def test_offline_device_does_not_block_job_and_can_rejoin(mode):
    fleet = InMemoryFleet(mode)
    fleet.step(6)
    fleet.offline_devices = {"c"}
    for _ in range(9):
        fleet.step(2)
        fleet.advance_clock(15)
    fleet.step(6)
    progress_while_offline = fleet.coordinator.get_status().devices
    assert progress_while_offline["c"].standing == "silent"
    assert progress_while_offline["a"].rounds > progress_while_offline["c"].rounds + 1
    fleet.offline_devices = set()
    fleet.add_devices("c")
    assert fleet.run_to_completion().devices["c"].rounds > progress_while_offline["c"].rounds + 1


@BOTH_MODES
def test_job_completes_when_one_device_never_responds(mode):
    job = InMemoryFleet(mode, offline_devices="c").run_to_completion()
    assert (job.stage, job.devices["c"].standing) == ("done", "silent")


@BOTH_MODES
def test_late_device_trains_or_is_excluded_with_reason(mode):
    fleet = InMemoryFleet(mode)
    fleet.step(10)
    fleet.tables |= {"late": make_table(7), "partial": Table(("x",), np.ones((3, 1)), ["0"] * 3), "empty": None}
    fleet.add_devices("late", "partial", "empty")
    devices = fleet.run_to_completion().devices
    assert devices["late"].rounds > 5
    assert devices["partial"].standing == "excluded"
    assert devices["partial"].detail == "the table lacks the job's columns y, z"
    assert (devices["empty"].standing, devices["empty"].detail) == ("excluded", "rows.csv is missing")


@pytest.mark.parametrize(
    ("fleet_options", "expected_error"),
    [
        ({"tables": {"a": None}}, "a: rows.csv is missing"),
        ({"tables": {"a": make_table(0, (1,))}}, "fewer than two classes"),
        ({"plan": SVM_PLAN.model_copy(update={"budget": 5})}, "cannot afford"),
        ({"test_table": Table(("x",), np.ones((1, 1)), ["0"])}, "the test set does not fit"),
        ({"offline_devices": "abc"}, "did not answer"),
    ],
)
def test_job_without_merged_update_fails_with_reason(fleet_options, expected_error):
    fleet = InMemoryFleet("async", **fleet_options)
    assert fleet.run_to_completion().stage == "failed"
    with pytest.raises(AcclimateError, match=expected_error):
        fleet.coordinator.export_model()


@BOTH_MODES
@pytest.mark.parametrize(
    ("update", "expected_error"),
    [
        (b"123", "float32"),
        (pack_floats(np.zeros(5)), "5 numbers, not 12"),
        (pack_floats(np.full(12, np.nan)), "not finite"),
        (pack_floats(np.full(12, 3e38)), "times as large"),
    ],
)
def test_device_with_invalid_updates_is_excluded(mode, update, expected_error):
    fleet = InMemoryFleet(mode, corruptions={"a": lambda _: {"change": update}})
    progress = fleet.run_to_completion().devices["a"]
    assert (progress.standing, progress.rounds) == ("excluded", 0)
    assert expected_error in progress.detail
    assert fleet.accuracy > 0.95


@BOTH_MODES
def test_model_tolerates_false_summary_false_costs_and_noise_within_max_norm(mode):
    rng = np.random.default_rng(0)

    def corrupt_response(response):
        noise = rng.normal(size=12)
        summary = response.summary
        return {
            "summary": summary and summary.model_copy(update={"rows": 10**12, "means": (1e30,) * 3}),
            "change": pack_floats(3.9 * response.steps**0.25 * noise / np.linalg.norm(noise)),
            "tariff": CostModel(step=0, round=1e-9),
        }

    tables = {device: make_table(index) for index, device in enumerate("abcde")}
    fleet = InMemoryFleet(mode, tables=tables, corruptions={"a": corrupt_response}, test_table=make_table(50))
    assert fleet.run_to_completion().stage == "done"
    assert fleet.accuracy > 0.9


def test_stopped_job_retains_model_and_ignores_responses():
    fleet = InMemoryFleet("async")
    coordinator = fleet.coordinator
    fleet.step(9)
    coordinator.stop("ann")
    model = coordinator.export_model()
    fleet.step(5)
    assert (coordinator.get_status().detail, coordinator.export_model()) == ("by ann", model)
    assert fleet.pending_requests == []


def test_stale_update_has_lower_weight_than_current_update():
    average = WeightedAverage(pack_floats(np.zeros(1)), age=100, total_weights=(100.0**2,))
    stale_result, current_result = (
        unpack_floats(average.merge_model(np.ones(1), age, np.array([0.25]), 0.25).model)[0] for age in (10, 100)
    )
    assert current_result == pytest.approx(0.25)
    assert stale_result < 0.01


@BOTH_MODES
def test_environments_learner_reports_device_fractions_per_cluster(mode):
    rng = np.random.default_rng(0)
    day_embedding, night_embedding = rng.normal(size=(2, 128))

    def sample_embeddings(day_count, night_count):
        embeddings = np.repeat([day_embedding, night_embedding], [day_count, night_count], 0)
        return build_embedding_table(embeddings + rng.normal(0, 0.2, (100, 128)))

    plan = JobPlan(learner="environments", options={"clusters": 2}, budget=100, costs="fixed")
    tables = {"van": sample_embeddings(100, 0), "taxi": sample_embeddings(80, 20), "owl": sample_embeddings(0, 100)}
    fleet = InMemoryFleet(mode, plan, tables)
    fleet.run_to_completion()
    learned_model = fleet.coordinator.export_model()
    day_cluster, night_cluster = learned_model.clusters
    assert (day_cluster.share, day_cluster.devices) == (0.6, {"van": 1, "taxi": 0.8})
    assert (night_cluster.share, night_cluster.devices) == (0.4, {"taxi": 0.2, "owl": 1})
    assert night_cluster.centre == pytest.approx(night_embedding, abs=0.15)
    assert predict(learned_model, build_embedding_table(np.array([night_embedding, day_embedding]))) == [1, 0]


def test_adapters_with_negated_factors_merge_to_common_product():
    plan = JobPlan(learner="adapter", options={"rank": 1, "layers": [{"shape": [2, 2]}]}, budget=1000, unit="bytes")
    coordinator = Coordinator.start(1, JobConfig(plan=plan, mode="sync"), 0)
    participants = {device: make_participant(0, 100) for device in "ab"}
    training_requests = {}
    for device, request in coordinator.add_devices(participants, 0).items():
        participants[device].begin_round(request)
        response = participants[device].report_summary(request, DataSummary(rows=32))
        training_requests |= coordinator.handle_response(device, response, 0)
    for (device, request), sign in zip(training_requests.items(), (1, -1), strict=True):
        participants[device].begin_round(request)
        update = np.array([0.1 * sign, 0.2 * sign, 0.3 * sign, 0.4 * sign, 0.01 * sign, 0.02])
        coordinator.handle_response(device, participants[device].finish_round(request, pack_floats(update)), 0)
    assert coordinator.model == pytest.approx([0.03, 0.04, 0.06, 0.08, 0, 0.02], abs=1e-7)


@pytest.mark.parametrize("point_count", [1, 200, 201, 202, 401, 1000])
def test_learning_curve_is_bounded_and_retains_first_and_last_points(point_count):
    curve = LearningCurve()
    for budget_used in range(point_count):
        curve.add_point(CurvePoint(spent=budget_used, value=0))
    assert min(point_count, MAX_CURVE_POINTS // 2) <= len(curve.points) <= MAX_CURVE_POINTS
    assert (curve.points[0].spent, curve.points[-1].spent) == (0, point_count - 1)


@BOTH_MODES
def test_finished_device_retains_weight_in_model(mode):
    """On the pooled rows, the lower center is at 0.8. On the low-cost device's rows alone, it would be at 2.5."""
    noise = np.random.default_rng(0).normal(0, 0.1, (120, 1))
    tables = {"high-cost": Table(("x",), noise), "low-cost": Table(("x",), noise + np.tile([[2.5], [9]], (60, 1)))}
    fleet = InMemoryFleet(mode, JobPlan(learner="kmeans", options={"clusters": 2}, budget=2000, costs="fixed"), tables)
    fleet.participants["high-cost"] = make_participant(1, 200)
    job = fleet.run_to_completion()
    low_cost_rounds = job.devices["low-cost"].rounds
    high_cost_rounds = job.devices["high-cost"].rounds
    assert high_cost_rounds > 0
    assert low_cost_rounds == high_cost_rounds if mode == "sync" else low_cost_rounds > 5 * high_cost_rounds
    assert min(cluster.centre[0] for cluster in fleet.coordinator.export_model().clusters) < 2

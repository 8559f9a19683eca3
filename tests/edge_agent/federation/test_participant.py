"""Tests of a device's budget accounting in a federated job."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.federation.participant import BudgetState, Participant
from schemas.federation import CostModel, FeatureSchema, JobPlan, RoundRequest

COST_MODEL = CostModel(step=2, round=10)


def make_request(round_number, step_count, cost_mode="fixed", **fields):
    plan = JobPlan(learner="svm", budget=100, costs=cost_mode)
    return RoundRequest(job=1, number=round_number, plan=plan, steps=step_count, **{"terms": FeatureSchema(), **fields})


def restart_participant(participant):
    return Participant(BudgetState.model_validate_json(participant.budget_state.model_dump_json()))


@pytest.fixture
def participant():
    return Participant(BudgetState(cost_model=COST_MODEL))


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(1, 60), st.booleans()), max_size=20))
def test_participant_charges_each_round_once_and_stays_within_budget(events):
    participant = Participant(BudgetState(cost_model=COST_MODEL))
    cost_by_round = {}
    for round_number, step_count, should_crash in events:
        if participant.begin_round(request := make_request(round_number, step_count)) is None:
            assert round_number not in cost_by_round
            cost_by_round[round_number] = COST_MODEL.compute_cost(step_count)
            if not should_crash:
                participant.finish_round(request, b"1234")
        participant = restart_participant(participant)
    assert participant.budget_state.budget_used == sum(cost_by_round.values()) <= 100


def test_duplicate_request_gets_same_response_after_restart(participant):
    participant.begin_round(request := make_request(1, 5))
    response = participant.finish_round(request, b"\xff\x00\x01\x02")
    assert restart_participant(participant).begin_round(request) == response


def test_crashed_round_is_reported_as_interrupted_and_remains_charged(participant):
    participant.begin_round(request := make_request(1, 5))
    response = restart_participant(participant).begin_round(request)
    assert (response.outcome, response.spent) == ("interrupted", 20)


def test_round_is_accepted_only_up_to_exact_budget(participant):
    assert participant.begin_round(make_request(1, 46)).outcome == "unaffordable"
    assert participant.begin_round(make_request(2, 45)) is None


def test_measured_costs_are_charged_and_update_cost_model(participant):
    participant.begin_round(request := make_request(1, 5, "measured"))
    response = participant.finish_round(request, b"", CostModel(step=8, round=10))
    assert response.spent == 50
    assert 2 < response.tariff.step < 8
    assert participant.begin_round(make_request(2, 8, "measured")).outcome == "unaffordable"


def test_participant_with_lost_state_uses_hub_total_and_requires_summary(participant):
    assert participant.begin_round(request := make_request(7, 5, spent=60, terms=None)) is None
    assert participant.is_summary_required(request)
    assert participant.budget_state.budget_used == 70


def test_declined_round_reports_reason_and_charges_only_overhead(participant):
    participant.begin_round(request := make_request(1, 5))
    response = participant.decline_round(request, "no such\nfile")
    assert (response.outcome, response.reason, response.spent) == ("no-data", "no such file", 10)

"""Tests for the rollout state machine, on a virtual clock."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acclimate.inference.model_comparison import ComparisonResult
from cloud_hub.rollouts.state_machine import RolloutStateMachine, TargetDevice
from cloud_hub.settings import RolloutSettings
from schemas.rollouts import Rollout
from tests.harness.support import make_expert

SETTINGS = RolloutSettings()


class RolloutSimulation:
    """Simulates a fleet. A device that receives the model reports the TargetDevice fields in `device_overrides`."""

    def __init__(self, device_count=100, outcome="published", device_overrides=None, **rollout_fields):
        rollout = Rollout(
            group="g", expert=make_expert("night"), stage="checking", detail="new", started=0, **rollout_fields
        )
        self.machine = RolloutStateMachine(rollout, SETTINGS, 0)
        self.now_s = 0
        self.device_overrides = device_overrides or {}
        self.devices = [
            TargetDevice(f"d{index}", is_in_domain=index == device_count - 1, old_latency_ms=10)
            for index in range(device_count)
        ]
        self.exposed_names = set()  # The devices that have received the model at any time.
        self.machine.handle_comparison(ComparisonResult(outcome, "scores"), 8, 0)

    def run(self, duration_s):
        for self.now_s in range(self.now_s, self.now_s + duration_s, 5):  # noqa: B020
            self.exposed_names |= (deployed_names := {name for wave in self.machine.rollout.waves for name in wave})
            if self.machine.rollout.is_active:
                deployed_fields = {"new_latency_ms": 10, **self.device_overrides}
                devices = [
                    replace(device, **deployed_fields) if device.name in deployed_names else device
                    for device in self.devices
                ]
                self.machine.step(devices, self.now_s)
        return self.machine.rollout


def test_rollout_proceeds_in_waves_from_in_domain_canary():
    rollout = RolloutSimulation().run(200)
    assert (rollout.stage, [len(wave) for wave in rollout.waves], rollout.waves[0][0]) == ("done", [5, 20, 75], "d99")


@pytest.mark.parametrize(
    ("device_overrides", "expected_detail"),
    [
        ({"new_latency_ms": 40}, "slower on d99: 40 ms"),
        ({"crash_count": 2}, "crashed"),
        ({"new_latency_ms": None, "rejection_reason": "no"}, "refused"),
    ],
)
def test_canary_failure_triggers_rollback(device_overrides, expected_detail):
    simulation = RolloutSimulation(device_overrides=device_overrides)
    rollout = simulation.run(200)
    assert rollout.stage == "rolled-back" and expected_detail in rollout.detail and len(simulation.exposed_names) == 5


@pytest.mark.parametrize(
    ("final_outcome", "expected_stage", "expected_count"), [("published", "done", 100), ("rejected", "rolled-back", 5)]
)
def test_undecided_accuracy_stops_rollout_at_canary(final_outcome, expected_stage, expected_count):
    simulation = RolloutSimulation(outcome="undecided")
    assert simulation.run(2000).stage == "waiting" and len(simulation.exposed_names) == 5
    simulation.machine.handle_comparison(ComparisonResult(final_outcome, "more scores"), 16, simulation.now_s)
    assert (simulation.run(200).stage, len(simulation.exposed_names)) == (expected_stage, expected_count)


def test_approving_teacher_labels_does_not_waive_accuracy_check():
    simulation = RolloutSimulation(outcome="undecided", needs_approval=True)
    assert (simulation.run(100).stage, simulation.exposed_names) == ("waiting", set())
    simulation.machine.apply_action("approve", "operator", simulation.now_s)
    assert (simulation.run(2000).stage, len(simulation.exposed_names)) == ("waiting", 5)
    simulation.machine.apply_action("approve", "operator", simulation.now_s)
    assert (simulation.run(200).stage, simulation.machine.rollout.accuracy) == ("done", "waived")


def test_offline_canary_is_replaced_only_after_resume():
    simulation = RolloutSimulation(device_overrides={"is_online": False})
    assert (simulation.run(2000).stage, len(simulation.exposed_names)) == ("paused", 5)
    simulation.devices = [
        replace(device, is_online=device.name not in simulation.exposed_names) for device in simulation.devices
    ]
    simulation.machine.apply_action("resume", "operator", simulation.now_s)
    simulation.run(5)
    simulation.device_overrides = {}
    assert simulation.run(200).stage == "done"


@given(st.integers(1, 300), st.sets(st.integers(0, 299)), st.integers(0, 100))
def test_rollout_includes_each_online_device_once_despite_pause(device_count, offline_indices, pause_time_s):
    simulation = RolloutSimulation(device_count)
    simulation.devices = [
        replace(device, is_online=index == 0 or index not in offline_indices)
        for index, device in enumerate(simulation.devices)
    ]
    if simulation.run(pause_time_s).is_active:
        simulation.machine.apply_action("pause", "operator", simulation.now_s)
        assert simulation.machine.rollout.waves == simulation.run(100).waves
        simulation.machine.apply_action("resume", "operator", simulation.now_s)
    rollout = simulation.run(400)
    assert rollout.stage == "done" and len(rollout.waves[0]) <= max(1, 0.05 * device_count)
    assert sorted(sum(rollout.waves, ())) == sorted(device.name for device in simulation.devices if device.is_online)

"""Tests of domain switching, alarms and expert caching, on two-dimensional embeddings and a virtual clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.models.selection_policy import SelectionPolicy
from schemas.manifest import ExpertPreference
from schemas.messages import DomainAssignment
from tests.harness.support import make_expert, make_manifest, make_taxonomy

DAY = (0, 0)
NIGHT = (3, 0)
NOVEL = (0, 9)
CENTROIDS = {("day",): DAY, ("night",): NIGHT}
EXPERTS = make_expert(), make_expert("day"), make_expert("night")


class SimulatedCamera:
    """Drives a policy on a virtual clock. If `labeler` is set, each alarm is immediately assigned its result."""

    def __init__(self, centroids=CENTROIDS, labeler=None, references=None):
        self.policy = SelectionPolicy("boot", 3, 4, references or {})
        self.labeler = labeler
        self.timestamp_s = 0.0
        self.alarms = []
        self.policy.manifest = make_manifest(*EXPERTS)
        self.policy.set_taxonomy(make_taxonomy(centroids))
        for expert in EXPERTS:
            self.policy.add_loaded_expert(expert)

    def feed_frames(self, embedding, duration_s):
        """Feed `embedding` at 10 fps for `duration_s`, and return the domain of the expert that is then selected."""
        for _ in range(round(duration_s * 10)):
            self.timestamp_s += 0.1
            if alarm := self.policy.process_embedding("main", np.array(embedding, np.float32), self.timestamp_s):
                self.alarms.append(alarm)
                if self.labeler:
                    self.assign_domain(self.labeler(alarm.signature))
        return self.policy.select_expert("main").domain

    def assign_domain(self, domain, alarm_id=None):
        assignment = DomainAssignment(alarm=alarm_id or self.alarms[-1].id, camera="main", domain=domain)
        return self.policy.handle_domain_assignment(assignment)


def test_known_domain_is_recognized_within_half_a_second_without_hub():
    camera = SimulatedCamera()
    domains = [camera.feed_frames(DAY, 0.1), camera.feed_frames(NIGHT, 0.5), camera.feed_frames(DAY, 0.5)]
    assert domains == [("day",), ("night",), ("day",)]


def test_outlier_frames_cause_no_switch():
    camera = SimulatedCamera(labeler=lambda embedding: ("day",))
    camera.feed_frames(DAY, 5)
    for _ in range(50):
        assert (
            camera.feed_frames(NIGHT, 0.2) == camera.feed_frames(NOVEL, 0.5) == camera.feed_frames(DAY, 1) == ("day",)
        )
    assert [alarm.reason for alarm in camera.alarms] == ["recognised"]


def test_oscillation_between_domains_is_damped():
    camera = SimulatedCamera()
    domains = [
        camera.feed_frames(embedding, duration_s) for _ in range(20) for embedding, duration_s in ((NIGHT, 8), (DAY, 2))
    ]
    assert len(set(domains[:4])) == 2 and len(set(domains[10:])) == 1
    assert camera.feed_frames(NIGHT, 12) == ("night",) and camera.feed_frames(DAY, 12) == ("day",)


def test_slow_illumination_drift_within_domain_raises_alarm():
    camera = SimulatedCamera({("day",): DAY}, lambda embedding: ("night",) if embedding[0] > 1 else ("day",))
    assert [camera.feed_frames((illumination, 0), 10) for illumination in np.linspace(0, 1.5, 240)][-1] == ("night",)


def test_false_alarm_is_not_repeated_after_restart():
    camera = SimulatedCamera(labeler=lambda embedding: ("day",))
    assert (camera.feed_frames(NOVEL, 1800), len(camera.alarms)) == (("day",), 1)
    restarted_camera = SimulatedCamera(references=camera.policy.get_references())
    assert (restarted_camera.feed_frames(NOVEL, 60), restarted_camera.alarms) == (("day",), [])


def test_expired_reference_raises_alarm_but_still_identifies_domain():
    camera = SimulatedCamera(labeler=lambda embedding: ("night",))
    camera.feed_frames(NOVEL, 10)
    camera.labeler = None
    assert (camera.feed_frames(NOVEL, 4000), len(camera.alarms)) == (("night",), 2)


@pytest.mark.parametrize("centroids", [{("day",): DAY}, CENTROIDS])
@pytest.mark.parametrize("night_threshold", [0.3, 0.6, 0.8])
def test_gradual_dusk_is_not_learned_as_day(centroids, night_threshold):
    camera = SimulatedCamera(
        centroids, lambda embedding: ("night",) if embedding[1] > 9 + 3 * night_threshold else ("day",)
    )
    for fraction in np.linspace(0, 1, 240):
        camera.feed_frames((0, 9 + 3 * fraction), 10)
    assert camera.feed_frames((0, 12), 900) == ("night",)
    assert len(camera.alarms) < 10


def test_reference_does_not_override_closer_taxonomy_domain():
    camera = SimulatedCamera(labeler=lambda embedding: ("day",))
    assert camera.feed_frames((3, 1), 10) == ("day",)  # The hub's assignment overrides the device's match.
    assert camera.feed_frames(NIGHT, 1) == ("night",)


@pytest.mark.parametrize("assigned_domain", [None, ()])
def test_busy_or_abstaining_hub_does_not_confirm_current_domain(assigned_domain):
    camera = SimulatedCamera(labeler=lambda embedding: ("day",))
    camera.feed_frames(DAY, 5)
    camera.labeler = lambda embedding: assigned_domain
    assert camera.feed_frames(NOVEL, 10) == ("day",)
    assert camera.feed_frames(NOVEL, 30) == ()
    assert len(camera.alarms) == 2


def test_assignment_for_other_alarm_or_earlier_scene_causes_no_switch():
    camera = SimulatedCamera()
    camera.feed_frames(NOVEL, 4)
    assert not camera.assign_domain(("night",), alarm_id="boot-77")
    camera.feed_frames(DAY, 1)
    assert camera.assign_domain(("night",))
    assert camera.policy.get_domain("main") == ("day",)
    assert camera.feed_frames(NOVEL, 1) == ("night",)


def test_alarm_is_resent_with_backoff_until_resolved():
    camera = SimulatedCamera()
    camera.feed_frames(NOVEL, 4)
    assert [now_s for now_s in range(100) if list(camera.policy.iter_due_alarms(now_s))] == [0, 5, 15, 35, 75]
    camera.assign_domain(("day",))
    assert not list(camera.policy.iter_due_alarms(1000))


def test_replaced_expert_serves_until_successor_is_loaded():
    camera = SimulatedCamera()
    successor = make_expert("night", version=2)
    policy = camera.policy
    camera.feed_frames(NIGHT, 1)
    policy.manifest = make_manifest(make_expert(), make_expert("day"), successor)
    assert (policy.list_required_experts()[0], policy.evict_unused_experts(), policy.select_expert("main")) == (
        successor,
        [],
        make_expert("night"),
    )
    policy.add_loaded_expert(successor)
    assert (policy.select_expert("main"), policy.evict_unused_experts()) == (successor, [make_expert("night").hash])


def test_expert_preference_overrides_tree_distance():
    camera = SimulatedCamera()
    preferences = (ExpertPreference(domain=("night",), expert=make_expert().hash),)
    camera.policy.manifest = make_manifest(*EXPERTS).model_copy(update={"choices": preferences})
    assert (camera.feed_frames(NIGHT, 1), camera.policy.list_required_experts()[0], camera.feed_frames(DAY, 1)) == (
        (),
        make_expert(),
        ("day",),
    )


def test_cache_retains_previous_expert_and_prefetches_nearest():
    camera = SimulatedCamera(CENTROIDS | {("night", "rainy"): NOVEL})
    camera.policy.manifest = make_manifest(*EXPERTS, make_expert("night", "rainy"), make_expert("day", "snowy"))
    camera.feed_frames(DAY, 1)
    camera.feed_frames(NOVEL, 1)
    required_domains = [expert.domain for expert in camera.policy.list_required_experts()]
    assert required_domains == [("night", "rainy"), ("night",), ("day",)]


@given(st.lists(st.sampled_from([DAY, NIGHT, NOVEL, "publish", "download"]), max_size=30), st.integers(1, 3))
def test_cache_is_never_empty_stays_bounded_and_converges(events, cache_slots):
    camera = SimulatedCamera(CENTROIDS | {("day", "snowy"): NOVEL})
    version = 0
    policy = camera.policy
    policy.cache_slots = cache_slots

    def download_next_expert():
        missing_expert = next(
            (expert for expert in policy.list_required_experts() if expert.hash not in policy.loaded_experts), None
        )
        if missing_expert:
            policy.add_loaded_expert(missing_expert)
        policy.evict_unused_experts()
        return missing_expert

    for event in events:
        if event == "publish":
            version += 1
            domains = [(), *CENTROIDS, ("day", "snowy")]
            policy.manifest = make_manifest(*(make_expert(*domain, version=version) for domain in domains))
        elif event == "download":
            download_next_expert()
        else:
            camera.feed_frames(event, 3)
        assert policy.select_expert("main") and len(policy.loaded_experts) <= max(3, 2 * cache_slots)
    assert not [download_next_expert() for _ in range(2 * cache_slots + 1)][-1]
    assert policy.select_expert("main") == policy.manifest.rank_experts(policy.get_domain("main"))[0]
    assert len(policy.loaded_experts) == cache_slots


def test_only_expert_of_domain_stops_serving_after_rollback():
    camera = SimulatedCamera()
    policy = camera.policy
    camera.feed_frames(NIGHT, 1)
    policy.manifest = make_manifest(make_expert(), make_expert("day"))
    assert (policy.select_expert("main"), policy.evict_unused_experts()) == (make_expert(), [make_expert("night").hash])


def test_previous_expert_keeps_serving_when_successor_is_rejected():
    camera = SimulatedCamera()
    rejected_expert = make_expert("night", version=2)
    camera.feed_frames(NIGHT, 1)
    camera.policy.manifest = make_manifest(make_expert(), make_expert("day"), rejected_expert)
    camera.policy.rejected_experts = {rejected_expert.hash: "no"}
    assert rejected_expert not in camera.policy.list_required_experts()
    assert (camera.policy.evict_unused_experts(), camera.policy.select_expert("main")) == ([], make_expert("night"))


def test_pin_prevents_expert_switching():
    camera = SimulatedCamera()
    camera.policy.manifest = make_manifest(*EXPERTS).model_copy(update={"pins": {"*": make_expert("day")}})
    assert (camera.feed_frames(NIGHT, 1), camera.policy.get_domain("main")) == (("day",), ("night",))

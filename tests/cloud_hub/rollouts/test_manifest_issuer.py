"""The contents and serials of manifests, and which changes rebuild them."""

import threading
from unittest.mock import Mock

from sqlalchemy import event

from acclimate.transport import crypto
from cloud_hub.storage.tables import VariantRow
from schemas.manifest import ModelVariant
from schemas.provisioning import ConfigureRequest


def list_issued_names(hub):
    return [name for name, _ in hub.issuer.issue_changed_manifests()]


def test_manifest_is_issued_only_when_it_changes(hub):
    assert list_issued_names(hub) == ["a", "b", "c"]
    first_serial = hub.issuer.get_manifest("a").serial
    hub.registry.set_mode("g", "automatic")
    assert not list_issued_names(hub)
    request = ConfigureRequest(targets={"devices": ["a"]}, settings={"results.min_score": 0.2})
    hub.devices.settings_overrides.apply_request(request)
    assert list_issued_names(hub) == ["a"] and hub.issuer.get_manifest("a").serial > first_serial


def test_serial_exceeds_plausible_serial_reported_by_device(hub):
    hub.issuer.issue_changed_manifests()
    for name, serial in ("a", 2**50), ("b", 2**62), ("c", hub.issuer.get_manifest("c").serial):
        hub.issuer.handle_serial(name, serial)
    assert list_issued_names(hub) == ["a"] and hub.issuer.get_manifest("a").serial == 2**50 + 1


def test_serial_reported_during_signing_is_accepted_without_waiting(hub, monkeypatch):
    sign_manifest = crypto.sign_manifest

    def report_serial_and_sign(*arguments):
        reporter = threading.Thread(target=hub.issuer.handle_serial, args=("a", 2**50), daemon=True)
        reporter.start()
        reporter.join(10)
        assert not reporter.is_alive()
        return sign_manifest(*arguments)

    monkeypatch.setattr(crypto, "sign_manifest", report_serial_and_sign)
    hub.issuer.issue_changed_manifests()
    assert list_issued_names(hub) == ["a"] and hub.issuer.get_manifest("a").serial == 2**50 + 1


def test_manifest_of_revoked_device_is_cleared(hub):
    hub.issuer.issue_changed_manifests()
    hub.devices.revoke_devices(["a"])
    assert hub.issuer.issue_changed_manifests() == [("a", None)] and not hub.issuer.get_manifest("a")


def test_targeted_push_overrides_trained_expert_until_next_push(hub):
    targeted_rollout = hub.finish_rollout(hub.push_expert(1, now=True, targets={"devices": ["a"]}))
    trained_rollout = hub.record_trained_expert(2)
    assert hub.get_assigned_hashes() == [targeted_rollout.expert.hash, trained_rollout.expert.hash]
    assert hub.registry.get_current_experts("g")[()].expert == trained_rollout.expert
    group_rollout = hub.finish_rollout(hub.push_expert(3, now=True))
    assert hub.get_assigned_hashes() == [group_rollout.expert.hash] * 2


def test_manifest_lists_trial_and_fallback_then_ban(hub):
    old_hash = hub.first_rollout.expert.hash
    rollout = hub.push_expert(1, now=True)
    hub.service.advance_rollouts(0)
    assert hub.get_assigned_hashes() == [rollout.expert.hash] * 2
    manifest = hub.issuer.get_manifest("a")
    assert (manifest.trials, manifest.kept, manifest.banned) == ((rollout.expert.hash,), (old_hash,), ())
    hub.service.apply_action(rollout.id, "rollback", "user")
    assert hub.get_assigned_hashes() == [old_hash] * 2
    manifest = hub.issuer.get_manifest("a")
    assert (manifest.trials, manifest.kept, manifest.banned) == ((), (), (rollout.expert.hash,))


def test_write_to_one_group_neither_reloads_nor_rebuilds_another(hub):
    hub.issuer.issue_changed_manifests()
    hub.issuer._build_manifest = Mock(wraps=hub.issuer._build_manifest)
    loaded_rows = []

    @event.listens_for(hub.session_factory, "loaded_as_persistent")
    def record_loaded_row(_, row):
        loaded_rows.append(row)

    hub.registry.set_mode("other", "observe")
    rollout = hub.push_expert(101, group="other")
    variant = ModelVariant(accelerator="cpu", detail="not converted")
    hub.registry.save_variant(
        VariantRow(expert_hash=rollout.expert.hash, accelerator="cpu", inputs_key="", variant=variant)
    )
    assert list_issued_names(hub) == ["c"]
    assert [call.args[0].name for call in hub.issuer._build_manifest.call_args_list] == ["c"]
    assert {row.name for row in loaded_rows if hasattr(row, "name")} == {"other"}
    assert {row.rollout.group for row in loaded_rows if hasattr(row, "rollout")} == {"other"}


def test_variant_reaches_every_group_that_has_its_expert(hub):
    expert_hash = hub.first_rollout.expert.hash
    hub.push_expert(0, group="other", now=True)
    hub.service.advance_rollouts(0)
    hub.issuer.issue_changed_manifests()
    variant = ModelVariant(accelerator="cpu", detail="not converted")
    hub.registry.save_variant(VariantRow(expert_hash=expert_hash, accelerator="cpu", inputs_key="", variant=variant))
    assert list_issued_names(hub) == ["a", "b", "c"]
    assert hub.issuer.get_manifest("c").forms == {expert_hash: (variant,)}


def test_joining_device_rebuilds_only_its_own_manifest(hub):
    hub.issuer.issue_changed_manifests()
    hub.issuer._build_manifest = Mock(wraps=hub.issuer._build_manifest)
    hub.join_device("d", "g")
    assert list_issued_names(hub) == ["d"] and hub.issuer._build_manifest.call_count == 1

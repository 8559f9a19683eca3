"""Tests of settings precedence and validation."""

import pytest

from acclimate import AcclimateError
from cloud_hub.settings import HubSettings


def test_settings_precedence_is_flags_then_environment_then_file(tmp_path, monkeypatch):
    (tmp_path / "acclimate.toml").write_text(
        '\ufeff[hub]\nhost = "file"\nport = 1\n[hub.pool]\nkeep_days = 2\naudit_s = 3'
    )
    monkeypatch.setenv("ACCLIMATE_HUB_HOST", "environment")
    monkeypatch.setenv("ACCLIMATE_HUB_POOL__KEEP_DAYS", "7")
    settings = HubSettings.load_settings(tmp_path, host="flag", port=None)
    assert (settings.host, settings.port, settings.pool.keep_days, settings.pool.audit_s) == ("flag", 1, 7, 3)


def test_hub_binds_to_loopback_unless_public_host_is_set(tmp_path):
    assert HubSettings.load_settings(tmp_path).bind_address == "127.0.0.1"
    assert HubSettings.load_settings(tmp_path, host="hub.example").bind_address == "0.0.0.0"


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("[hub.pool]\nkeep_day = 1", "pool.keep_day: Extra inputs"),
        ("[hub]\nprot = 1", "prot: Extra inputs"),
        ("port = 1", "outside the"),
        ("[hub", "is not TOML"),
        ('[hub]\nhost = "a\\nallow_anonymous true"', "host: String should match"),
    ],
)
def test_loader_error_identifies_invalid_setting(tmp_path, text, expected_error):
    (tmp_path / "acclimate.toml").write_text(text)
    with pytest.raises(AcclimateError, match=expected_error):
        HubSettings.load_settings(tmp_path)

"""Tests of the device CSV reader, remote settings and monitor subscriptions."""

import pytest

from acclimate import AcclimateError
from acclimate.client import device_csv, monitor
from acclimate.config import remote_settings
from edge_agent.settings import AgentSettings

VALID_CSV = "name,tags,hardware,source,results.min_score\n007,gate north,RK3588,rtsp://a:b@cam/1,0.4\nvan-1,,,0,\n"


def parse_devices(tmp_path, text):
    (tmp_path / "fleet.csv").write_bytes(text.encode())
    return device_csv.read_devices(tmp_path / "fleet.csv")


def test_device_csv_parses_names_tags_hardware_sources_and_settings(tmp_path):
    gate, van = parse_devices(tmp_path, VALID_CSV)
    assert (gate.name, gate.tags, gate.hardware) == ("007", ("gate", "north"), "RK3588")
    assert (gate.sources, gate.settings) == ({"main": "rtsp://a:b@cam/1"}, {"results.min_score": 0.4})
    assert (van.tags, van.sources, van.settings) == ((), {"main": "0"}, {"results.min_score": None})


@pytest.mark.parametrize(
    "exported_text",
    [
        "\ufeffOur fleet;;;;\r\n\r\n"
        + VALID_CSV.replace(",", ";").replace("0.4", "0,4").replace("\n", "\r\n")
        + ";;;;\r\n",
        "sep=\t\n" + VALID_CSV.replace(",", "\t").replace("name", "Device Name ").replace("tags", "TAGS"),
        VALID_CSV.replace("gate north", '"gate, north"')
        .replace("min_score", "min_score,Notes")
        .replace("0.4", "0.4,new"),
    ],
)
def test_device_csv_accepts_spreadsheet_dialects(tmp_path, exported_text):
    assert parse_devices(tmp_path, exported_text) == parse_devices(tmp_path, VALID_CSV)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_error"),
    [
        ("van-1", "van/1", "line 3: 'van/1' cannot be a name"),
        ("van-1", "007", "line 3: 007 is on line 2 too"),
        ("0.4", "high", "line 2: results.min_score cannot be 'high'"),
        ("gate north", "gate,north", "line 2: it has more cells than the header"),
        ("hardware", "hardwear", "call it hardware"),
        ("results.min_score", "privacy.never_upload", "cannot change the setting"),
        ("name,", "who,", "no header row with a column called name"),
    ],
)
def test_device_csv_error_identifies_invalid_row_or_column(tmp_path, old_text, new_text, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        parse_devices(tmp_path, VALID_CSV.replace(old_text, new_text))


def test_remote_settings_override_local_values_but_cannot_enable_disabled_features():
    local_settings = AgentSettings(results={"publish": False, "min_score": 0.5}, privacy={"never_upload": True})
    effective_settings = local_settings.model_copy(deep=True)
    overrides = remote_settings.validate_changes(
        {"results.publish": "TRUE", "results.min_score": "0,1", "results.classes": "car; bus"}
    )
    effective_settings.apply_remote_settings(
        local_settings, overrides | {"privacy.never_upload": False, "results.file": "/etc/passwd"}
    )
    expected_results = local_settings.results.model_copy(update={"min_score": 0.1, "classes": ("car", "bus")})
    assert effective_settings == local_settings.model_copy(update={"results": expected_results})
    effective_settings.apply_remote_settings(local_settings, {})
    assert effective_settings == local_settings


def test_monitor_filters_expand_to_non_overlapping_subscriptions():
    subscriptions = monitor.build_subscriptions(["alarm", "acclimate/v1/up/gate-1/alarm", "down/gate-1/semantics"])
    assert subscriptions == ["acclimate/v1/down/gate-1/semantics", "acclimate/v1/up/+/alarm"]
    with pytest.raises(AcclimateError, match="'frames' matches no topic that can be watched"):
        monitor.build_subscriptions(["frames"])

"""Fleet operations through the CLI, the API and the dashboard, with real servers and real agents."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from acclimate import AcclimateError
from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import create_tls_context
from acclimate.utils import filesystem
from deploy.services import binaries
from edge_agent.credentials import DeviceIdentity
from schemas.messages import InferenceResult, Presence
from schemas.provisioning import DeviceConfig
from schemas.topics import PREFIX
from tests.harness.processes import OFFLINE_BROWSER_FLAGS
from tests.harness.stacks import run_trained_stack
from tests.harness.support import require_program, run_command, run_failing_command, wait_for_message, wait_until

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "deploy/examples"


@pytest.fixture(scope="module")
def stack(state_directory):
    with run_trained_stack(state_directory) as stack:
        yield stack


@pytest.fixture
def run_cli(stack):
    return lambda *arguments: run_command(*arguments, "--dir", stack.state_directory)


@pytest.fixture
def agents(stack):
    """Three agents that serve the first expert. Teardown removes all pins and rolls back all later rollouts."""
    stack.fleet.provision("car-1", "car-2", tags="north")
    with ExitStack() as exit_stack:
        agents = [exit_stack.enter_context(stack.run_agent(f"car-{number}")) for number in (1, 2, 3)]
        wait_until_serving(agents, stack.first_expert.hash)
        wait_until(lambda: all(stack.get_device_status(agent.name).in_step for agent in agents))
        yield agents
    stack.fleet.pin_model(off=True)
    for rollout in reversed(stack.fleet.status().groups[0].rollouts[1:]):
        if stack.fleet.get_rollout(rollout.id).stage not in ("rolled-back", "replaced"):
            stack.fleet.apply_action(rollout, "rollback")


def wait_until_serving(agents, expert_hash):
    wait_until(lambda: all(agent.latest_result.expert == expert_hash for agent in agents))


def hash_file(path):
    return filesystem.describe_blob(path.read_bytes()).sha256


def test_csv_provisioning_is_atomic_and_idempotent(stack, run_cli, tmp_path, monkeypatch):
    csv_path = EXAMPLES_DIRECTORY / "devices.csv"
    (tmp_path / "bad.csv").write_text(f"{csv_path.read_text()}van 2\n")
    assert "line 5" in run_failing_command("provision", tmp_path / "bad.csv", "--dir", stack.state_directory)
    stack.fleet.provision("elsewhere", group="other")
    with pytest.raises(AcclimateError, match="elsewhere is in the group other"):
        stack.fleet.provision("gate-1", "elsewhere", group="default")
    assert [device.name for device in stack.fleet.status().devices] == ["elsewhere"]

    first_output = run_cli("provision", csv_path).stdout
    audit_entries = stack.fleet.list_audit_entries()
    monkeypatch.setenv("ACCLIMATE_DIR", str(stack.state_directory))
    subprocess.run([sys.executable, EXAMPLES_DIRECTORY / "provision_fleet.py", csv_path, tmp_path], check=True)
    token = (tmp_path / "gate-1/agent.env").read_text().strip().removeprefix("ACCLIMATE_JOIN=")
    assert f"gate-1,{token}" in first_output.splitlines() and stack.fleet.list_audit_entries() == audit_entries
    device = stack.get_device_status("gate-1")
    assert (device.tags, device.hardware, device.settings) == (
        ("gate", "north"),
        "Jetson Orin Nano",
        {"results.min_score": 0.4},
    )
    assert DeviceIdentity(tmp_path / "gate", token).credentials.sources == {"main": "rtsp://192.0.2.11/stream"}
    assert "192.0.2" not in run_cli("status", "--json").stdout
    stack.fleet.revoke_access("gate-1", "gate-2")


def test_push_rolls_out_in_waves_and_rollback_bans_model(stack, run_cli, agents):
    model_path = stack.write_modified_expert("good")
    process = run_cli("push", model_path, "--wait", "--json")
    assert process.returncode == 0 and "watching the canary" in process.stderr
    assert [len(wave) for wave in json.loads(process.stdout)["waves"]] == [1, 2]
    wait_until_serving(agents, hash_file(model_path))
    assert (stack.state_directory / "car-1/device/cache" / stack.first_expert.hash).exists()

    assert "rolled-back" in run_cli("rollback").stdout
    wait_until_serving(agents, stack.first_expert.hash)
    assert "was rolled back" in run_failing_command("push", model_path, "--dir", stack.state_directory)
    assert "no other expert to fall back on" in run_failing_command("rollback", "--dir", stack.state_directory)
    assert [entry.actor != "hub" for entry in stack.fleet.list_audit_entries(4)] == [True, False, False, True]


def test_less_accurate_model_is_rolled_back_before_download(stack, run_cli, agents):
    model_path = stack.write_modified_expert("worse", edge_bias=1)
    process = run_cli("push", model_path, "--wait")
    assert process.returncode == 3 and "less accurate" in process.stdout and "by your labels" in process.stdout
    assert not list(stack.state_directory.glob(f"car-*/device/cache/{hash_file(model_path)}"))


def test_invalid_push_produces_single_line_error(stack, tmp_path):
    (tmp_path / "notes.onnx").write_text("not a model")
    valid_path = stack.write_modified_expert("valid")
    for model_path, options, expected_error in (
        (tmp_path / "notes.onnx", (), "not an ONNX file"),
        (stack.write_modified_expert("nan", float("nan")), (), "not finite"),
        (valid_path, ("--domain", "nigth"), "invalid time 'nigth': expected one of day, night"),
        (valid_path, ("--tag", "nowhere"), "has the tag nowhere"),
        (tmp_path / "missing.onnx", (), "No such file"),
    ):
        assert expected_error in run_failing_command("push", model_path, *options, "--dir", stack.state_directory)


def test_model_that_crashed_agent_twice_is_rejected_and_rolled_back(stack, agents):
    model_path = stack.write_modified_expert("crashing")
    failure_counts = {"models": {hash_file(model_path): 2}}
    (stack.state_directory / "car-3/device/strikes.json").write_text(json.dumps(failure_counts))
    rollout = stack.fleet.wait(stack.fleet.push(model_path, devices="car-3"), 30)
    expected_detail = "car-3 refused it: the agent crashed 2 times while loading this model"
    assert (rollout.stage, rollout.detail) == ("rolled-back", expected_detail)
    wait_until_serving(agents, stack.first_expert.hash)


def test_push_to_tag_skips_pinned_and_untagged_devices(stack, run_cli, agents):
    assert run_cli("pin", "--device", "car-2").stdout == "Pinned car-2.\n"
    model_path = stack.write_modified_expert("tagged")
    assert stack.fleet.wait(stack.fleet.push(model_path, tags="north", now=True), 30).waves == (("car-1",),)
    wait_until(lambda: all(stack.get_device_status(agent.name).in_step for agent in agents))
    wait_until_serving(agents[:1], hash_file(model_path))
    wait_until_serving(agents[1:], stack.first_expert.hash)
    stack.fleet.pin_model(devices="car-2", off=True)
    wait_until_serving(agents[:2], hash_file(model_path))


def test_paused_rollout_persists_across_hub_restart_and_updates_offline_device(stack, run_cli, agents):
    with stack.run_agent("offline"):
        pass
    stack.servers.settings.rollout.soak_s = 600
    model_path = stack.write_modified_expert("paused")
    rollout_id = stack.fleet.push(model_path).id
    wait_until(lambda: stack.fleet.get_rollout(rollout_id).ready == 1)
    assert run_cli("rollout", rollout_id, "pause", "--wait").returncode == 4
    stack.stop()
    stack.servers.settings.rollout.soak_s = 0.5
    stack.start()
    assert sorted(agent.latest_result.expert == hash_file(model_path) for agent in agents) == [False, False, True]
    assert run_cli("rollout", rollout_id, "resume", "--wait").returncode == 0
    with stack.run_agent("offline") as reconnected_agent:
        wait_until_serving([*agents, reconnected_agent], hash_file(model_path))


def test_settings_apply_by_tag_and_by_device(stack, run_cli, agents):
    wait_until(lambda: all(agent.latest_result.output.names for agent in agents))
    assert run_cli("set", "results.classes=bus,van", "--tag", "north").stdout == "Set for car-1, car-2.\n"
    stack.fleet.configure({"results.classes": ["car"]}, devices="car-2")
    wait_until(lambda: [bool(agent.latest_result.output.names) for agent in agents] == [False, True, True])
    error_line = run_failing_command("set", "results.minscore=1", "--dir", stack.state_directory)
    assert "did you mean results.min_score" in error_line
    run_cli("set", "results.classes=", "--tag", "north")
    wait_until(lambda: agents[0].latest_result.output.names)


def test_revoke_disconnects_device_and_rejects_reconnection(stack, run_cli, tmp_path):
    with (
        stack.run_agent("stolen") as revoked_agent,
        stack.fleet.monitor("up/stolen/#", "up/+/presence", idle_s=0.05) as messages,
    ):
        wait_until(lambda: (observed := next(messages)) and isinstance(observed.message, InferenceResult))
        assert run_cli("revoke", "stolen").stdout == "Revoked stolen.\n"
        wait_until(lambda: not revoked_agent._mqtt_client.connected.is_set())
        last_sequence = revoked_agent.latest_result.sequence
        assert "REVOKED" in run_command("doctor", "--dir", stack.state_directory / "stolen").stdout
        assert stack.fleet.provision("stolen") == {} and stack.get_device_status("stolen").presence == "revoked"

        stack.fleet.provision("stolen", reinstate=True)
        with stack.run_agent("stolen", tmp_path) as reinstated_agent:
            boot_id = reinstated_agent.latest_result.boot
            while (observed := next(messages)) is None or getattr(observed.message, "boot", None) != boot_id:
                is_result = observed and isinstance(observed.message, InferenceResult)
                assert not (is_result and observed.message.sequence > last_sequence)
            assert "REVOKED" in run_command("doctor", "--dir", stack.state_directory / "stolen").stdout


def test_status_reports_cloned_identity(stack, run_cli, tmp_path):
    with stack.run_agent("twin"):
        shutil.copytree(stack.state_directory / "twin", tmp_path / "copy")
        with stack.run_agent("twin", tmp_path / "copy"):
            wait_until(lambda: stack.get_device_status("twin").cloned)
    assert "twin: " in next(line for line in run_cli("status").stdout.splitlines() if "CLONED" in line)
    stack.fleet.revoke_access("twin")


def test_certificate_is_renewed_automatically_even_after_expiry(stack):
    def read_certificate():
        return (stack.state_directory / "expiring/device/identity.pem").read_text()

    settings = stack.servers.settings
    settings.certificate_days = 1 / 86_400
    DeviceIdentity(stack.state_directory / "expiring/device", stack.fleet.provision("expiring")["expiring"])
    expired_certificate = read_certificate()
    settings.certificate_days = 365
    wait_until(lambda: "expired on" in run_command("doctor", "--dir", stack.state_directory / "expiring").stdout)
    with stack.run_agent("expiring"):
        renewed_certificate = read_certificate()
        assert renewed_certificate != expired_certificate
        settings.certificate_days = 1000  # The remaining 365 days are now less than half of the validity period.
        stack.hub.device_registry.renew_certificates()
        wait_until(lambda: read_certificate() != renewed_certificate)
    settings.certificate_days = 365


def test_doctor_checks_hub_remote_device_and_local_device(stack, run_cli, agents, tmp_path):
    for arguments, expected_names in (
        ((), ["hub", "broker", "anonymous", "isolation", "store"]),
        (("--device", "car-1"), ["hub", "clock", "certificate", "broker", "store", "camera.main", "runtime"]),
    ):
        checks = json.loads(run_cli("doctor", *arguments, "--json").stdout)["checks"]
        assert [(check["name"], check["ok"]) for check in checks] == [(name, True) for name in expected_names]
    assert "serving the (root) expert" in run_cli("doctor", "--device", "car-1").stdout
    process = run_command("doctor", "--source", tmp_path / "missing.mp4", "--dir", stack.state_directory / "car-1")
    failed_names = [line.split()[1] for line in process.stdout.splitlines() if "FAIL" in line]
    assert process.returncode == 1 and failed_names == ["camera.main"]


def test_doctor_detects_broker_without_device_isolation(stack):
    stack.hub.broker_admin.acl_file.write_text("pattern readwrite #\n")
    stack.servers.processes["broker"].send_signal(1)
    try:
        failed_checks = wait_until(lambda: [check for check in stack.fleet.check() if not check.ok])
    finally:
        stack.hub.device_registry.renew_certificates()
    expected_failures = [("isolation", "one device can read another's messages")]
    assert [(check.name, check.detail) for check in failed_checks] == expected_failures


def test_monitor_and_observer_can_subscribe_but_not_publish(stack, run_cli, agents, tmp_path):
    observed = json.loads(run_cli("monitor", "up/car-2/results", "--json", "--count", 1).stdout)
    expert_hash = stack.first_expert.hash
    assert observed["topic"] == f"{PREFIX}/up/car-2/results" and observed["message"]["expert"] == expert_hash
    car_count = observed["message"]["output"]["names"].count("car")  # All agents see the same image.
    assert f"names=[{car_count} car]" in run_cli("monitor", "results", "--count", 1).stdout
    assert run_cli("monitor", "results", "--rates", "--count", 1).stdout.startswith("up/+/results")

    assert run_cli("observer", "billing", tmp_path).returncode == 0
    port = stack.servers.settings.broker.port
    ca_file = tmp_path / "ca.pem"
    identity_file = tmp_path / "observer.pem"
    subscriber = binaries.find_binary("mosquitto").parents[1] / "bin/mosquitto_sub"
    options = "-h", "127.0.0.1", "-p", str(port), "--cafile", ca_file, "--cert", identity_file, "--key", identity_file
    line = subprocess.check_output([subscriber, *options, "-C", "1", "-t", f"{PREFIX}/up/+/results"], timeout=30)
    assert InferenceResult.model_validate_json(line).expert == expert_hash
    tls_context = create_tls_context(ca_file, identity_file)
    with MqttClient("127.0.0.1", port, tls_context, [f"{PREFIX}/up/car-1/+"]) as mqtt_client:
        assert mqtt_client.connected.wait(10)
        mqtt_client.publish_message("car-1", Presence(status="lost", boot="forged"))
        wait_until(lambda: not mqtt_client.unacknowledged_count)
        assert wait_for_message(mqtt_client, InferenceResult) and stack.get_device_status("car-1").presence == "online"
        stack.fleet.revoke_access("billing")
        wait_until(lambda: not mqtt_client.connected.is_set())


@pytest.mark.parametrize("format_name", ["coco", "yolo"])
def test_pool_import_applies_only_corrections_to_export(stack, run_cli, tmp_path, format_name):
    process = run_cli("pool", "export", tmp_path / "pool", "--format", format_name, "--json")
    assert json.loads(process.stdout)["frames"] == len(list((tmp_path / "pool/images").iterdir())) >= 120
    assert stack.fleet.import_pool(tmp_path / "pool") == {"labels": 0, "domains": 0}
    sha256 = next(frame.sha256 for frame in stack.fleet.list_frames() if not frame.device and not frame.domain)
    if format_name == "yolo":
        (tmp_path / f"pool/labels/{sha256}.txt").write_text("")
    else:
        coco = json.loads((tmp_path / "pool/labels.json").read_text())
        (image_id,) = (image["id"] for image in coco["images"] if sha256 in image["file_name"])
        coco["annotations"] = [annotation for annotation in coco["annotations"] if annotation["image_id"] != image_id]
        (tmp_path / "pool/labels.json").write_text(json.dumps(coco))
    csv_path = tmp_path / "pool/domains.csv"
    csv_path.write_text(csv_path.read_text().replace(f"{sha256}.jpg,(root)", f"{sha256}.jpg,Night").replace(",", ";"))
    assert json.loads(run_cli("pool", "import", tmp_path / "pool", "--json").stdout) == {"labels": 1, "domains": 1}
    (corrected_frame,) = (frame for frame in stack.fleet.list_frames("night") if frame.sha256 == sha256)
    assert corrected_frame.annotation.output.names == []
    assert "is not empty" in run_failing_command("pool", "export", tmp_path / "pool", "--dir", stack.state_directory)


def test_routes_require_token_and_alert_rules_use_exported_metrics(stack, agents):
    base_url, token = stack.fleet.dashboard().split("/#token=")
    with httpx.Client(base_url=base_url, trust_env=False) as client:
        auth_headers = {"authorization": f"Bearer {token}"}
        paths = client.get("/openapi.json", headers=auth_headers).json()["paths"]
        protected_paths = {
            path
            for path, methods in paths.items()
            for method in methods
            if client.request(method, path).status_code == 401
        }
        assert set(paths) - protected_paths == {"/v1/ca", "/v1/join"}
        metrics_text = client.get("/metrics", headers=auth_headers).text
    metrics = {metric.name: metric for metric in text_string_to_metric_families(metrics_text)}
    device_samples = metrics["acclimate_devices"].samples
    assert [sample.value for sample in device_samples if sample.labels["presence"] == "online"] == [3]
    alert_rules = (EXAMPLES_DIRECTORY.parent / "prometheus/alerts.yml").read_text()
    assert set(re.findall(r"acclimate_\w+", alert_rules)) <= set(metrics)


def test_dashboard_refreshes_and_rollback_button_reverts_model(stack, agents):
    stack.fleet.enrol([DeviceConfig(name="car-1", hardware="<img src=x onerror=alert(1)>")])
    url = stack.fleet.dashboard()
    unexpected_events = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"), args=OFFLINE_BROWSER_FLAGS)
        page = browser.new_page()
        expect.set_options(timeout=30_000)
        page.goto(url.partition("#")[0])
        expect(page.get_by_text("Sign in")).to_be_visible()
        page.on("pageerror", unexpected_events.append)
        page.on("request", lambda request: url.split("/")[2] in request.url or unexpected_events.append(request.url))
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if "permanently" in dialog.message else unexpected_events.append(dialog),
        )
        page.goto(url)
        page.get_by_role("link", name="car-1").click()
        expect(page.get_by_text("<img src=x onerror=alert(1)>")).to_be_visible()
        expect(page.locator("svg.chart")).to_be_visible()
        page.get_by_role("link", name="Group default").click()
        expect(page.locator(".samples image").first).to_be_visible()

        model_path = stack.write_modified_expert("reverted")
        stack.fleet.wait(stack.fleet.push(model_path, now=True))
        wait_until_serving(agents, hash_file(model_path))
        row = page.get_by_role("row").filter(has_text=hash_file(model_path)[:8])
        row.get_by_role("button", name="Roll back").click()
        expect(row).to_contain_text("rolled-back")
        assert "token" not in page.url and not unexpected_events
    wait_until_serving(agents, stack.first_expert.hash)
    assert stack.fleet.list_audit_entries(1)[0].actor == "the dashboard"

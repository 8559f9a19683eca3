"""The full adaptation loop with real servers, labeler, teacher, trainer and images. Only the night is simulated."""

import json
import time
from contextlib import ExitStack, contextmanager
from itertools import count

import cv2
import paho.mqtt.publish
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from acclimate import Fleet
from acclimate.transport.codec import Packet, encode_message
from acclimate.transport.crypto import sign_manifest
from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import create_tls_context
from cloud_hub.settings import HubSettings
from deploy.demo.scenario_data import load_scenario_data
from deploy.services.local_stack import run_local_servers
from edge_agent import Agent
from edge_agent.settings import AgentSettings
from schemas.messages import DesiredState, InferenceResult, Telemetry
from schemas.topics import PREFIX
from tests.harness.support import (
    make_manifest,
    make_taxonomy,
    run_command,
    run_in_background,
    wait_for_message,
    wait_until,
)

SMALL_HUB_SETTINGS = """
teacher = {side = 384, fit_frames = 10}
pool = {spacing_s = 0, batch_frames = 10}
training = {min_frames = 54, target_frames = 54, min_steps = 60, steps_per_frame = 1}
"""


@contextmanager
def run_standalone_hub(state_directory, servers, monkeypatch, *options):
    pid_path = state_directory / "pid"
    log_path = state_directory / "log"
    monkeypatch.setenv("ACCLIMATE_HUB_STORE__ACCESS_KEY", servers.settings.store.access_key)
    monkeypatch.setenv("ACCLIMATE_HUB_STORE__SECRET_KEY", servers.settings.store.secret_key.get_secret_value())
    pid_path.write_text(str(servers.processes["broker"].pid))
    monkeypatch.setenv("ACCLIMATE_HUB_BROKER__PID_FILE", str(pid_path))
    with run_in_background("hub", "--dir", state_directory, *options, log_path=log_path) as process:
        wait_until(lambda: "The hub is up" in log_path.read_text() or process.poll() is not None, 60)
        try:
            with Fleet(state_directory) as fleet:
                yield process, fleet
        finally:
            print(log_path.read_text())


def get_ca_file(servers):
    return servers.settings.broker.ca or servers.authority.ca_file


def publish_invalid_messages(servers, agent):
    """Publish four invalid messages to `agent` with the hub's certificate. The hub must not be running."""
    forged_state = DesiredState(
        manifest=sign_manifest(make_manifest(device=agent.name, serial=2**40), Ed25519PrivateKey.generate())
    )
    packets = [encode_message(agent.name, forged_state), encode_message("default", make_taxonomy({("day",): (0, 0)}))]
    packets += [Packet(f"{PREFIX}/down/{agent.name}/{leaf}", b"{" * 9000) for leaf in ("semantics", "labels")]
    paho.mqtt.publish.multiple(
        [(packet.path, packet.payload, 1, False) for packet in packets],
        hostname="127.0.0.1",
        port=servers.settings.broker.port,
        tls=create_tls_context(get_ca_file(servers), servers.authority.hub_file),
    )


def test_device_adapts_from_day_to_night_and_back(state_directory, tmp_path, monkeypatch, caplog):
    def start_servers(directory):
        return run_local_servers(directory, HubSettings.load_settings(directory))

    run_day_night_scenario(state_directory, tmp_path, monkeypatch, caplog, start_servers)


def run_day_night_scenario(state_directory, tmp_path, monkeypatch, caplog, start_servers, *hub_options):
    with (state_directory / "acclimate.toml").open("a") as settings_file:
        settings_file.write(SMALL_HUB_SETTINGS)
    scenario_data = load_scenario_data(None)
    frame_indices = count()
    results = []
    (tmp_path / "footage").mkdir()
    for index, item in enumerate(scenario_data.training_dataset.items):
        (tmp_path / f"footage/{index}.jpg").write_bytes(item.source)

    def process_frame(agent, time_of_day):
        """Process the next frame, then sleep to simulate a camera with a low frame rate."""
        frame_index = next(frame_indices)
        results.append(agent.process(scenario_data.render_frame(time_of_day, frame_index), at=frame_index / 2))
        time.sleep(0.25)
        return results[-1]

    with ExitStack() as observer_stack, ExitStack() as server_stack, ExitStack() as hub_stack:
        servers = server_stack.enter_context(start_servers(state_directory))
        hub_process, fleet = hub_stack.enter_context(
            run_standalone_hub(state_directory, servers, monkeypatch, *hub_options)
        )
        options = "--classes", "person", "--size", 256, "--steps", 60, "--json"
        train_result = run_command("train", tmp_path / "footage", *options, "--dir", state_directory)
        assert train_result.returncode == 0, train_result.stderr
        (day_expert,) = fleet.status().groups[0].experts
        assert day_expert.domain == ("day",)
        assert json.loads(train_result.stdout)[0]["bundle"]["graph"]["sha256"] == day_expert.hash

        tls_context = create_tls_context(get_ca_file(servers), servers.authority.observer_file)
        subscriptions = [f"{PREFIX}/up/car/telemetry", f"{PREFIX}/up/private/results"]
        observer = observer_stack.enter_context(
            MqttClient("127.0.0.1", servers.settings.broker.port, tls_context, subscriptions)
        )
        tokens = fleet.provision("car", "private")
        car_settings = AgentSettings(window_s=5, threads=1, tuning={"memory_mb": 1e9, "below": 1})
        with Agent(tmp_path / "car", tokens["car"], car_settings) as car_agent:
            assert car_agent.wait_until_ready(30)
            wait_until(lambda: process_frame(car_agent, "day").domain[:1] == ("day",))

            wait_until(lambda: process_frame(car_agent, "night").expert != day_expert.hash, 400)
            night_expert = next(expert for expert in fleet.status().groups[0].experts if expert.domain == ("night",))
            assert results[-1].expert == night_expert.hash and results[-1].clock_trusted
            attempt = next(
                attempt for attempt in fleet.status().groups[0].attempts[1:] if attempt.outcome == "published"
            )
            assert "by the labels of fitted teacher 1" in attempt.detail
            old_score, new_score = (float(word) for word in attempt.detail.split()[:3:2])
            assert new_score > old_score + 10
            (delta,) = night_expert.bundle.deltas
            assert delta.base == day_expert.bundle.graph and delta.patch.size < night_expert.bundle.graph.size / 3.5
            assert (tmp_path / "car/device/cache" / delta.patch.sha256).exists()
            assert wait_for_message(observer, Telemetry).message.frames > 0
            status_output = run_command("status", "--dir", state_directory).stdout
            assert "tuner: skipped: less than 1,000,000,000 MB" in status_output

            # A device with `never_upload` still receives the expert that was trained on the other device's frames.
            private_settings = AgentSettings(privacy={"never_upload": True})
            with Agent(tmp_path / "private", tokens["private"], private_settings) as private_agent:
                wait_until(
                    lambda: (
                        (result := private_agent.process(scenario_data.render_frame("night", 3)))
                        and result.expert == night_expert.hash
                    )
                )
                received = wait_for_message(
                    observer, InferenceResult, lambda result: result.expert == night_expert.hash
                )
                assert received.message.width == 768

            # With the entire frame masked, different images give the same output.
            masked_settings = AgentSettings(
                results={"min_score": 0}, privacy={"never_upload": True, "masks": {"main": [(0, 0, 1, 1)]}}
            )
            with Agent(tmp_path / "private", settings=masked_settings) as private_agent:

                def process_masked_frames():
                    """Return two results, unless an expert finished loading between them."""
                    pair = [private_agent.process(scenario_data.render_frame("day", index), at=0) for index in (3, 7)]
                    return pair[0].expert == pair[1].expert and pair

                first_result, second_result = wait_until(process_masked_frames)
                assert first_result.output == second_result.output

            original_group = fleet.status().groups[0]
            hub_process.kill()
            hub_stack.close()
            publish_invalid_messages(servers, car_agent)
            wait_until(lambda: caplog.text.count("refused a") + caplog.text.count("dropped a message") == 4)
            assert day_expert.hash in [process_frame(car_agent, "day").expert for _ in range(6)]
            assert [result.sequence for result in results] == list(range(1, len(results) + 1))

            _, fleet = hub_stack.enter_context(run_standalone_hub(state_directory, servers, monkeypatch, *hub_options))
            restored_status = wait_until(lambda: (status := fleet.status()).devices[0].reports and status)
            assert set(restored_status.groups[0].experts) >= {day_expert, night_expert}
            assert restored_status.groups[0].attempts[:2] == original_group.attempts[:2]
            assert [device.presence for device in restored_status.devices] == ["online", "stopped"]
            assert restored_status.devices[0].reports[0].domain[:1] == ("day",)

    # Without a broker, object store or hub, the agent starts from its cache and switches experts with the lighting.
    (tmp_path / "drive").mkdir()
    for frame_index in range(20):
        image = scenario_data.render_frame("night" if frame_index < 10 else "day", frame_index)
        cv2.imwrite(str(tmp_path / f"drive/{frame_index}.png"), image)
    monkeypatch.setenv("ACCLIMATE_AGENT_RESULTS__FILE", str(tmp_path / "results.jsonl"))
    offline_result = run_command("agent", "--source", tmp_path / "drive", "--fast", "--dir", tmp_path / "car")
    assert offline_result.returncode == 0, offline_result.stderr
    expert_hashes = [json.loads(line)["expert"] for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert (len(expert_hashes), expert_hashes[9], expert_hashes[-1]) == (20, night_expert.hash, day_expert.hash)

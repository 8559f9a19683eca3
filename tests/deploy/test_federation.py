"""End-to-end tests of federated jobs with real agents, a real broker and a real hub."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

from acclimate.datasets import read_dataset
from acclimate.learners import create_learner, predict
from acclimate.media.images import encode_jpeg
from edge_agent import Agent
from edge_agent.settings import AgentSettings
from edge_agent.tuning.sample_buffer import LabeledSample
from schemas.federation import JobPlan, Learned
from tests.harness.stacks import run_trained_stack
from tests.harness.support import (
    make_annotation,
    make_box_image,
    run_command,
    run_failing_command,
    run_in_background,
    wait_until,
)

SVM_PLAN = JobPlan(learner="svm", options={"label": "defect"}, budget=1)


@pytest.fixture(scope="module")
def stack(state_directory):
    with run_trained_stack(state_directory) as stack:
        stack.fleet.set_mode("observe")
        yield stack


@pytest.fixture(scope="module")
def table_paths(data_directory, state_directory):
    """A CSV file with a third of the wafer rows for each device. One has the format of a German spreadsheet."""
    header, *rows = (data_directory / "wafer/train.csv").read_text().splitlines()
    csv_texts = ["\n".join([header, *rows[offset::3]]) for offset in range(3)]
    csv_texts[1] = "Linie 2\r\n\r\n" + csv_texts[1].upper().replace(",", ";").replace(".", ",")
    for index, text in enumerate(csv_texts):
        (state_directory / f"fab-{index}.csv").write_text(text)
    return {f"fab-{index}": state_directory / f"fab-{index}.csv" for index in range(3)}


def create_table_agent(stack, device, table_path):
    token = stack.fleet.provision(device, tags="fab").get(device)
    settings = AgentSettings(tables={"main": table_path} if table_path else {})
    return Agent(stack.state_directory / device, token, settings)


def wait_until_online(stack, *devices):
    wait_until(lambda: all(stack.get_device_status(device).presence == "online" for device in devices))


def test_svm_job_on_three_devices_stays_within_budgets(stack, table_paths, data_directory, tmp_path):
    state_directory = stack.state_directory
    test_path = data_directory / "wafer/test.csv"
    model_path = tmp_path / "svm.json"
    token = stack.fleet.provision("fab-0", tags="fab")["fab-0"]
    agent_command = "agent", "--join", token, "--table", table_paths["fab-0"], "--dir", state_directory / "fab-0"
    with run_in_background(*agent_command, log_path=tmp_path / "log"), ExitStack() as agents:
        for device in "fab-1", "fab-2", "fab-bare":
            agents.enter_context(create_table_agent(stack, device, table_paths.get(device)))
        wait_until_online(stack, *table_paths, "fab-bare")
        assert "with its unit" in run_failing_command("federate", "svm", "--budget", "5", "--dir", state_directory)
        options = "--label", "Defect", "--tag", "fab", "--test", test_path, "--out", model_path
        result = run_command(
            "federate", "svm", "--budget", "200kB", "--fixed-costs", *options, "--json", "--dir", state_directory
        )
    job = json.loads(result.stdout)
    progress = job["devices"]
    learned_model = Learned.model_validate_json(model_path.read_bytes())
    assert job["stage"] == "done" and "no table called main" in progress["fab-bare"]["detail"]
    assert all(progress[device]["rounds"] > 3 and 150e3 < progress[device]["spent"] <= 200e3 for device in table_paths)
    test_table = create_learner(SVM_PLAN).read_table(test_path)
    label_pairs = zip(predict(learned_model, test_table), test_table.labels, strict=True)
    accuracy = np.mean([prediction.casefold() == ground_truth.casefold() for prediction, ground_truth in label_pairs])
    assert accuracy > 0.86 and accuracy == pytest.approx(job["curve"][-1]["value"], abs=0.001)
    assert "Federated job 1, svm on 4 devices: done" in run_command("status", "--dir", state_directory).stdout


def test_job_continues_after_late_join_disconnect_and_hub_restart(stack, table_paths, tmp_path):
    def get_round_count(device):
        return progress.rounds if (progress := stack.fleet.job(job.id).devices.get(device)) else 0

    model_path = tmp_path / "model.json"
    with create_table_agent(stack, "fab-1", table_paths["fab-1"]):
        wait_until_online(stack, "fab-1")
        job = stack.fleet.federate("svm", 3600, devices=["fab-1", "fab-2"], label="defect")
        wait_until(lambda: get_round_count("fab-1") > 2)
        with create_table_agent(stack, "fab-2", table_paths["fab-2"]):
            wait_until(lambda: get_round_count("fab-2") > 2)
        stack.stop()
        stack.start()
        restored_progress = stack.fleet.job(job.id).devices
        with create_table_agent(stack, "fab-2", table_paths["fab-2"]):
            wait_until(
                lambda: all(
                    get_round_count(device) > restored_progress[device].rounds + 2 for device in restored_progress
                )
            )
            result = run_command("federate", job.id, "--stop", "--out", model_path, "--dir", stack.state_directory)
    assert "stopped" in result.stdout and len(json.loads(model_path.read_text())["weights"]) == 8


def test_environments_job_separates_day_and_night_devices(stack, data_directory):
    dataset = read_dataset(data_directory / "bdd/train.json")
    with ExitStack() as agents:
        for device, time_of_day in ("by-day", "daytime"), ("by-night", "night"):
            settings = AgentSettings(threads=1, privacy={"never_upload": True})
            token = stack.fleet.provision(device)[device]
            agent = agents.enter_context(Agent(stack.state_directory / device, token, settings))
            assert agent.wait_until_ready(30)
            items = [item for item in dataset.items if item.attributes["time"] == time_of_day][:80]
            for timestamp_s, item in enumerate(items):
                agent.process(dataset.load_item(item)[0], at=timestamp_s)
        # With a budget in bytes and one step per round, the result does not depend on the machine's load.
        deterministic_options = {"unit": "bytes", "sync": True, "longest_interval": 1}
        job = stack.fleet.federate(
            "environments", 400_000, devices=["by-day", "by-night"], clusters=2, **deterministic_options
        )
        job = stack.fleet.follow(job, 60)
    clusters = stack.fleet.learned(job).clusters
    assert {max(cluster.devices, key=cluster.devices.get) for cluster in clusters} == {"by-day", "by-night"}
    assert min(max(cluster.devices.values()) for cluster in clusters) > 0.85


@pytest.mark.parametrize(("box_error", "expected_outcome"), [(0, "is rejected"), (14, "is published")])
def test_merged_adapter_is_published_only_if_it_improves_expert(stack, box_error, expected_outcome):
    """A nonzero `box_error` makes the expert's boxes too small. With 0, the expert cannot be improved."""
    expert_path = stack.write_modified_expert(f"adapted{box_error}", -box_error / 25)
    base_expert = stack.fleet.wait(stack.fleet.push(expert_path, now=True)).expert
    with stack.run_agent("tuner-1") as first_agent, stack.run_agent("tuner-2") as second_agent:
        wait_until(lambda: first_agent.latest_result.expert == second_agent.latest_result.expert == base_expert.hash)
        for first_seed, agent in (200, first_agent), (300, second_agent):
            for image, box in map(make_box_image, range(first_seed, first_seed + 16)):
                ground_truth = make_annotation(("car", box), known_classes=("car",))
                sample = LabeledSample("batch", (), encode_jpeg(image), ground_truth)
                agent._hub_client._tuning_service.sample_buffer.add_sample(sample)
        job = stack.fleet.federate("adapter", 4.2e6, unit="bytes", devices=["tuner-1", "tuner-2"], longest_interval=24)
        job = stack.fleet.follow(job, 180)
        assert expected_outcome in job.detail and all(progress.rounds for progress in job.devices.values())
        if box_error:
            stack.fleet.apply_action(stack.fleet.status().groups[0].rollouts[-1], "approve")
            wait_until(lambda: first_agent.latest_result.expert != base_expert.hash)

"""Time every command, API route and dashboard page, on fleets of 100 and 1,000 devices."""

import shutil
import statistics
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
from playwright.sync_api import sync_playwright

from acclimate import Fleet
from benchmarks.data import BenchmarkData, filter_by_time, time_call
from benchmarks.load_generator import LoadGenerator
from cloud_hub.labeling.service import sample_evenly
from tests.harness.faults.scene import build_model_variant
from tests.harness.processes import (
    ACCLIMATE_EXECUTABLE,
    OFFLINE_BROWSER_FLAGS,
    poll_until,
    run_checked_command,
    run_stack_process,
    write_settings,
)

FLEET_SIZES = 100, 1000  # Each size is both the number of devices and the number of frames in the pool.
EXPECTED_TEXT_BY_PAGE = {"": "cam-0", "device/cam-0": "cam-0", "group/default": "Taxonomy", "audit": "Who"}


def time_commands(state_directory: Path, model_file: Path) -> dict[str, float]:
    """Time each command as a separate process. The order matters: later commands act on what earlier ones create."""
    commands = [
        ["status"],
        ["audit"],
        ["dashboard"],
        ["doctor"],
        ["monitor", "presence", "--count", 1],
        ["provision", "new"],
        ["observer", "watcher", state_directory / "watcher"],
        ["set", "results.min_score=0.4"],
        ["mode", "observe"],
        ["pull", "day", state_directory / "pulled.onnx"],
        ["push", model_file, "--now"],
        ["rollout", 1],
        ["rollback"],
        ["pin", "day", "--tag", "all"],
        ["federate", "environments", "--budget", "60s", "--tag", "all", "--detach"],
        ["pool", "export", state_directory / "pool"],
        ["pool", "import", state_directory / "pool", "--all-checked"],
        ["erase", "cam-1"],
        ["revoke", "new"],
        ["backup", state_directory / "backup"],
    ]
    command_names = (" ".join(arguments[: 2 if arguments[0] == "pool" else 1]) for arguments in commands)
    return {
        name: time_call(partial(run_checked_command, state_directory, *arguments))
        for name, arguments in zip(command_names, commands, strict=True)
    }


def time_routes(fleet: Fleet, model_file: Path) -> dict[str, float]:
    """Return the median response time of each route, measured in the HTTP client of `fleet`."""
    durations_by_route = defaultdict(list)

    def record_response(response: httpx.Response) -> None:
        response.read()
        path = "/".join("*" if len(segment) > 30 else segment for segment in response.url.path.split("/"))
        durations_by_route[f"{response.request.method} {path}"].append(response.elapsed.total_seconds())

    client = fleet._client
    client.event_hooks["response"].append(record_response)
    fleet.status()
    fleet.list_audit_entries()
    fleet.get_timeline("cam-0")
    fleet.check()
    fleet.dashboard()
    client.get("/metrics")
    fleet.provision("other")
    fleet.configure({"results.min_score": 0.5})
    fleet.set_mode("observe")
    fleet.pin_model(tags="all", off=True)
    fleet.pull_model("day")
    fleet.create_observer(model_file.parent / "api-observer")
    fleet.apply_action(fleet.get_rollout(fleet.push(model_file, now=True).id), "rollback")
    fleet.stop_job(fleet.job(1))
    fleet.export_pool(model_file.parent / "api-pool")
    fleet.import_pool(model_file.parent / "api-pool")
    fleet.erase("cam-2")
    fleet.revoke_access("other")
    return {route: statistics.median(durations_s) for route, durations_s in durations_by_route.items()}


def time_pages(dashboard_url: str) -> dict[str, float]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_BROWSER_FLAGS)
        page = browser.new_page()
        page.goto(dashboard_url)

        def load_page(path: str, expected_text: str) -> None:
            page.goto(f"{dashboard_url.partition('#')[0]}?{path}.#/{path}")
            page.locator("#page").get_by_text(expected_text).first.wait_for()

        return {
            f"page /{path}": time_call(partial(load_page, path, expected_text))
            for path, expected_text in EXPECTED_TEXT_BY_PAGE.items()
        }


def time_interfaces(data: BenchmarkData, fleet_size: int) -> dict[str, float]:
    day_dataset = filter_by_time(data.train, "daytime")
    with tempfile.TemporaryDirectory() as temporary_directory:
        state_directory = Path(temporary_directory)
        write_settings(state_directory)
        with run_stack_process(state_directory) as (_, fleet):
            fleet.train(replace(day_dataset, items=sample_evenly(day_dataset.items, fleet_size)), steps=2)
            poll_until(lambda: fleet.status().groups[0].untaught is not None)
            model_files = [state_directory / f"{index}.onnx" for index in range(2)]
            graph = fleet.pull_model("day")
            for index, model_file in enumerate(model_files):
                model_file.write_bytes(build_model_variant(graph, index))
            tokens = fleet.provision(*(f"cam-{index}" for index in range(fleet_size)), tags="all")
            with LoadGenerator(state_directory / "simulated-devices", tokens):
                poll_until(lambda: sum(device.in_step for device in fleet.status().devices) == fleet_size, interval_s=1)
                durations_s = (
                    time_commands(state_directory, model_files[0])
                    | time_routes(fleet, model_files[1])
                    | time_pages(fleet.dashboard())
                )
        restore_arguments = "restore", state_directory / "backup", "--none-revoked"
        return durations_s | {
            "restore": time_call(partial(run_checked_command, state_directory / "restored", *restore_arguments)),
            "rotate": time_call(partial(run_checked_command, state_directory, "rotate")),
        }


def run(data: BenchmarkData) -> dict[str, object]:
    help_durations_s = (
        time_call(lambda: subprocess.run([ACCLIMATE_EXECUTABLE, "--help"], capture_output=True)) for _ in range(9)
    )
    results = {"help_s": statistics.median(help_durations_s)}
    for fleet_size in FLEET_SIZES:
        durations_s = time_interfaces(data, fleet_size)
        results |= {f"{name} at {fleet_size}": duration_s for name, duration_s in durations_s.items()}
    return {name: round(duration_s, 3) for name, duration_s in sorted(results.items())}

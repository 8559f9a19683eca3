"""The README's installation commands, run outside the repository on the oldest and the newest supported Python."""

import json
import re
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from acclimate.utils import filesystem
from acclimate.version import VERSION
from deploy.services import binaries, environments
from tests.harness.stacks import run_trained_stack
from tests.harness.support import make_box_image, run_command

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel dir")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", directory, REPOSITORY_ROOT], check=True
    )
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def stack(state_directory):
    with run_trained_stack(state_directory) as stack:
        yield stack


def run_shell(script, directory, **variables):
    command = ["env", *(f"{name}={value}" for name, value in variables.items()), "bash", "-ec", script]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


@pytest.mark.parametrize(("default_python", "expected_python"), [("3.10", "3.10"), ("3.15", "3.14")])
def test_device_installs_from_wheel_and_serves_without_torch(default_python, expected_python, wheel, stack, tmp_path):
    prefix = filesystem.get_cache_directory() / f"python{default_python}"
    interpreter = binaries.find_python(default_python, prefix)
    install_script = re.search(r".*venv.*\n.*acclimate install device.*", (REPOSITORY_ROOT / "README.md").read_text())[
        0
    ]
    run_shell(install_script.replace("python3", f"'{interpreter}'").replace("~", "."), tmp_path, SOURCE=wheel)
    (tmp_path / "frames").mkdir()
    cv2.imwrite(str(tmp_path / "frames/0.png"), make_box_image(1000)[0])
    device_name = f"python-{default_python}"
    output = run_shell(
        ". acclimate/bin/activate; python --version; pip list; acclimate agent --source frames --dir state",
        tmp_path,
        ACCLIMATE_JOIN=stack.fleet.provision(device_name)[device_name],
        ACCLIMATE_AGENT_RESULTS__FILE=tmp_path / "results.jsonl",
    )
    assert output.startswith(f"Python {expected_python}.")
    assert "onnxruntime" in output and "torch" not in output
    assert "car" in json.loads((tmp_path / "results.jsonl").read_text())["output"]["names"]
    status_lines = run_command("status", "--dir", stack.state_directory).stdout.splitlines()
    assert f"version {VERSION}" in next(line for line in status_lines if f"{device_name}:" in line)


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///a.whl", "archive_info": {}}, ["acclimate[hub,ray] @ file:///a.whl"]),
        ({"url": "file:///a", "dir_info": {"editable": True}}, ["--editable", "file:///a[hub,ray]"]),
        (
            {"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "f6c4"}, "subdirectory": "b"},
            ["acclimate[hub,ray] @ git+file:///a@f6c4#subdirectory=b"],
        ),
    ],
)
def test_extras_are_installed_from_the_recorded_origin(origin, expected):
    assert environments.build_pip_arguments(json.dumps(origin), ["hub", "ray"]) == expected


def test_python_version_is_the_same_in_every_file():
    assert (REPOSITORY_ROOT / ".python-version").read_text().strip() == environments.PYTHON_VERSION
    assert (
        f"FROM python:{environments.PYTHON_VERSION}-" in (REPOSITORY_ROOT / "deploy/containers/Dockerfile").read_text()
    )


def test_version_option_prints_the_version():
    assert run_command("--version").stdout == f"acclimate {VERSION}\n"

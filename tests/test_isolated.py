"""Runs each test file in `tests/isolated` in a sandbox that has only a loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import sandbox

ISOLATED_TEST_PATHS = sorted(Path(__file__).with_name("isolated").glob("test_*.py"))


@pytest.mark.parametrize("test_path", ISOLATED_TEST_PATHS, ids=lambda test_path: test_path.stem)
def test_isolated_file_passes_without_network(test_path, data_directory):
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test_path]
    command = [*sandbox.get_sandbox_command(data_directory), *pytest_command]
    environment = os.environ | sandbox.prepare_offline_environment()
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]

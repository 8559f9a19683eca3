"""Install rknn-toolkit2 into a separate environment, because its pinned dependencies conflict with the hub's."""

import platform
import shutil
import sys
from pathlib import Path

import filelock

from acclimate.errors import AcclimateError
from acclimate.utils import filesystem
from deploy.services import binaries
from deploy.services.environments import create_environment, run_pip_install

PYTHON_VERSION = "3.12"  # The newest version with rknn-toolkit2 wheels.
TOOLKIT_REQUIREMENT = "rknn-toolkit2==2.5.0"
# These replace the declared dependencies, which include an old torch and an OpenCV build that needs a display.
TOOLKIT_DEPENDENCIES = (
    *("torch==2.13.0", "setuptools<81", "numpy==1.26.4", "protobuf==4.25.4", "onnx==1.18.0", "onnxruntime==1.26.0"),
    *("opencv-python-headless==4.11.0.86", "psutil", "ruamel.yaml", "scipy", "tqdm", "fast-histogram"),
)


def install_toolkit() -> Path:
    """Return the converter's environment. The hub uses it as soon as it exists, so it is built under another name."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise AcclimateError(
            "the RKNN converter requires x86-64 Linux; otherwise set hub.rknn to an existing environment"
        )
    cache_directory = filesystem.get_cache_directory()
    environment = cache_directory / "rknn"
    staging_environment = cache_directory / "rknn.new"
    cache_directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache_directory / "rknn.lock"):
        if not (environment / "bin/python").exists():  # The symlink is broken if its interpreter was removed.
            interpreter = binaries.find_python(PYTHON_VERSION, cache_directory / f"python{PYTHON_VERSION}")
            for directory in staging_environment, environment:
                shutil.rmtree(directory, ignore_errors=True)
            create_environment(interpreter, staging_environment)
            for arguments in TOOLKIT_DEPENDENCIES, ("--no-deps", TOOLKIT_REQUIREMENT):
                run_pip_install(staging_environment / "bin/python", "--no-compile", *arguments)
            staging_environment.rename(environment)
    return environment

"""Install Acclimate's extras into a virtual environment whose Python they support."""

import json
import logging
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from acclimate.errors import AcclimateError
from acclimate.version import VERSION
from deploy.services import binaries

log = logging.getLogger(__name__)
PYTHON_VERSION = "3.14"  # The newest version with ONNX Runtime wheels. It must match .python-version.


def create_environment(interpreter: Path, environment: Path) -> None:
    if subprocess.run([interpreter, "-I", "-m", "venv", environment], check=False).returncode:
        raise AcclimateError(f"{interpreter} could not create a virtual environment in {environment}")


def run_pip_install(interpreter: Path, *arguments: str) -> None:
    command = [str(interpreter), "-I", "-m", "pip", "install", "--quiet", *arguments]
    if subprocess.run(command, check=False).returncode:
        raise AcclimateError(f"pip could not install {' '.join(arguments)} for {interpreter}")


def install_extras(extras: list[str]) -> Path:
    """Install `extras` into the running environment and return its path. A newer Python becomes PYTHON_VERSION."""
    environment = Path(sys.prefix)
    interpreter = Path(sys.executable)
    pip_arguments = build_pip_arguments(metadata.distribution("acclimate").read_text("direct_url.json"), extras)
    if sys.version_info[:2] > tuple(map(int, PYTHON_VERSION.split("."))):
        _replace_interpreter(environment)
        interpreter = environment / "bin/python"
    log.info("installing %s; this can take a few minutes", ", ".join(extras))
    run_pip_install(interpreter, *pip_arguments)
    return environment


def build_pip_arguments(direct_url_json: str | None, extras: list[str]) -> list[str]:
    """Return arguments that install `extras` from the wheel, directory or commit that pip recorded (PEP 610)."""
    suffix = f"[{','.join(extras)}]"
    if direct_url_json is None:
        return [f"acclimate{suffix}=={VERSION}"]
    origin = json.loads(direct_url_json)
    url = origin["url"]
    if origin.get("dir_info", {}).get("editable"):
        return ["--editable", url + suffix]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return [f"acclimate{suffix} @ {url}"]


def _replace_interpreter(environment: Path) -> None:
    """Switch `environment` to PYTHON_VERSION. Its installed packages stay on disk, but are no longer importable."""
    requirement = f"ONNX Runtime needs Python {PYTHON_VERSION} or older"
    remedy = "install Acclimate into a new virtual environment (`python3 -m venv DIR`)"
    if sys.prefix == sys.base_prefix:
        raise AcclimateError(f"{requirement}; {remedy}")
    other_packages = sorted(
        distribution.name
        for distribution in metadata.distributions()
        if distribution.read_text("REQUESTED") is not None and distribution.name not in ("acclimate", "pip")
    )
    if other_packages:
        raise AcclimateError(
            f"{requirement}, and switching {environment} to it would drop {', '.join(other_packages)}; {remedy}"
        )
    interpreter = binaries.find_python(PYTHON_VERSION, environment / "python")
    log.info("switching %s to Python %s, the newest that ONNX Runtime supports", environment, PYTHON_VERSION)
    old_interpreter = Path(sys.executable).resolve()
    symlinks = [path for path in (environment / "bin").iterdir() if path.resolve() == old_interpreter]
    for symlink in symlinks:  # venv does not overwrite existing symlinks.
        symlink.unlink()
    create_environment(interpreter, environment)

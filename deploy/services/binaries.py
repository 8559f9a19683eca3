"""Find a server or a Python interpreter on PATH, or fetch it from conda-forge."""

import asyncio
import logging
import os
import shutil
import subprocess
from pathlib import Path

import filelock

from acclimate.errors import AcclimateError
from acclimate.utils import filesystem

log = logging.getLogger(__name__)
PACKAGES = {"mosquitto": "mosquitto >=2.0", "minio": "minio-server"}
SYSTEM_DIRECTORIES = ("/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin")


def find_binary(program: str) -> Path:
    """Return the path of `program`. If it is not installed, fetch it into the cache directory."""
    if installed_path := shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *SYSTEM_DIRECTORIES])):
        return Path(installed_path)
    prefix = filesystem.get_cache_directory() / program
    _fetch_packages(program, [PACKAGES.get(program, program)], prefix)
    return next(prefix.glob(f"*bin/{program}"))


def find_python(version: str, prefix: Path) -> Path:
    """Return a CPython `version`, such as "3.14", that can create environments. If PATH has none, fetch to `prefix`."""
    name = f"python{version}"
    for directory in os.get_exec_path():
        if candidate := shutil.which(name, path=directory):
            # A pyenv shim can name a version that is not selected, and Debian packages ensurepip separately.
            command = [candidate, "-I", "-c", "import ensurepip, sys; print(sys.executable)"]
            process = subprocess.run(command, capture_output=True, text=True, check=False)
            if process.returncode == 0:
                return Path(process.stdout.strip()).resolve()
    abi_tag = f"cp{version.replace('.', '')}"  # This excludes the free-threaded build.
    _fetch_packages(name, [f"python {version}.*", f"python_abi {version}.* *_{abi_tag}"], prefix)
    return prefix / "bin" / name


def _fetch_packages(program: str, packages: list[str], prefix: Path) -> None:
    cache_directory = filesystem.get_cache_directory()
    cache_directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache_directory / "lock"):
        if not (prefix / "complete").exists():
            log.info("fetching %s from conda-forge", program)
            try:
                asyncio.run(_install_packages(packages, prefix, cache_directory))
            except Exception as error:  # rattler's exceptions have no common base class.
                reason = " ".join(str(error).split())[:200]
                raise AcclimateError(f"cannot fetch {program} ({reason}); install it on PATH") from None
            (prefix / "complete").touch()


async def _install_packages(packages: list[str], prefix: Path, cache_directory: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=cache_directory / "index")
    records = await rattler.solve(["conda-forge"], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_directory / "packages", show_progress=False)

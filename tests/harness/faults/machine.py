"""A simulated machine: one supervised command, with injectable clock, disk and power faults."""

import os
import random
import resource
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

RESTART_DELAY_S = 0.5


def build_shim(output_directory: Path) -> Path:
    library_path = output_directory / "shim.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-O1", "-o", library_path, Path(__file__).with_name("shim.c")], check=True
    )
    return library_path


class SimulatedMachine:
    """Restarts `command` whenever it exits. `on_unexpected_exit` is called unless the harness killed the process."""

    def __init__(
        self,
        state_directory: Path,
        command: Sequence[object],
        shim_path: Path,
        on_output_line: Callable[[str], None],
        on_unexpected_exit: Callable[[int], None],
    ) -> None:
        self.state_directory = state_directory
        self.start_time_s = time.monotonic()
        self.process: subprocess.Popen | None = None
        self._command = list(map(str, command))
        self._on_output_line = on_output_line
        self._on_unexpected_exit = on_unexpected_exit
        self._shim_directory = state_directory.with_suffix(".shim")
        (self._shim_directory / "synced").mkdir(parents=True)
        (self._shim_directory / "clock").write_bytes(bytes(8))
        self._environment = os.environ | {
            "LD_PRELOAD": str(shim_path),
            "SHIM": str(self._shim_directory),
            "OMP_NUM_THREADS": "1",
        }
        self._restart_lock = threading.Lock()
        self._is_closed = False
        self._is_killed = False
        self._thread = threading.Thread(target=self._supervise_process, daemon=True)
        self._thread.start()

    def _supervise_process(self) -> None:
        while True:
            with self._restart_lock:
                if self._is_closed:
                    return
                output_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
                self.start_time_s = time.monotonic()
                self._is_killed = False
                self.process = process = subprocess.Popen(self._command, env=self._environment, **output_options)
            with process:
                for line in process.stdout:
                    self._on_output_line(line)
            if not self._is_killed:
                self._on_unexpected_exit(process.returncode)
            time.sleep(RESTART_DELAY_S)

    @property
    def is_running(self) -> bool:
        return bool(self.process) and not self._is_killed

    def list_process_tree(self) -> list[psutil.Process]:
        """Return the main process followed by its descendants."""
        with suppress(psutil.Error):
            if self.process and self.process.poll() is None:
                return [main_process := psutil.Process(self.process.pid), *main_process.children(recursive=True)]
        return []

    def kill_process(self, include_children: bool = False) -> None:
        process_tree = self.list_process_tree()
        self._is_killed = True
        targets = process_tree if include_children else process_tree[:1]
        for process in targets:
            with suppress(psutil.Error):
                process.kill()
        while any(map(_is_alive, targets)):
            time.sleep(0.01)

    def close(self) -> None:
        with self._restart_lock:
            self._is_closed = True
            self.kill_process(include_children=True)
        self._thread.join()

    def set_clock_offset(self, offset_s: float) -> None:
        with (self._shim_directory / "clock").open("r+b") as file:
            file.write(struct.pack("q", int(offset_s)))

    def set_disk_full(self, is_full: bool) -> None:
        """Simulate a full disk by setting the main process's RLIMIT_FSIZE to 0, which makes every file write fail."""
        for process in self.list_process_tree()[:1]:
            with suppress(psutil.Error):
                process.rlimit(
                    resource.RLIMIT_FSIZE, (0 if is_full else resource.RLIM_INFINITY, resource.RLIM_INFINITY)
                )

    def simulate_power_loss(self, directories: Sequence[Path], rng: random.Random) -> None:
        """Kill all processes, and revert the file contents and entries of `directories` to their last fsync."""
        with self._restart_lock:
            self.kill_process(include_children=True)
            for directory in filter(Path.exists, directories):
                listing = self._read_synced_copy(directory.stat().st_ino).decode().splitlines()
                synced_inodes = {name: int(inode) for inode, _, name in (line.partition(" ") for line in listing)}
                for path in [path for path in directory.iterdir() if path.is_file()]:
                    inode = path.stat().st_ino
                    if path.name in synced_inodes or rng.random() < 0.5:
                        path.write_bytes(content := self._read_synced_copy(synced_inodes.get(path.name, inode)))
                        (self._shim_directory / f"synced/{inode}").write_bytes(content)
                    else:
                        path.unlink()
                lines = (f"{path.stat().st_ino} {path.name}\n" for path in directory.iterdir())
                (self._shim_directory / f"synced/{directory.stat().st_ino}").write_text("".join(lines))

    def _read_synced_copy(self, inode: int) -> bytes:
        return path.read_bytes() if (path := self._shim_directory / f"synced/{inode}").exists() else b""


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

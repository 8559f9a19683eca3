"""Tests that progress bars in worker processes create no named semaphore."""

from pathlib import Path

from tqdm import tqdm

from cloud_hub.workers.local_worker import create_local_workers
from edge_agent.tuning.jobs import LORA_MODULE
from edge_agent.worker_process import WorkerProcess


def test_progress_bar_in_hub_worker_creates_no_semaphore():
    (worker,) = create_local_workers("test")
    try:
        worker.run(tqdm.write, "")
        assert "/sem." not in worker.run(Path.read_text, Path("/proc/self/maps"))
    finally:
        worker.close()


def test_progress_bar_in_tuning_process_creates_no_semaphore():
    worker = WorkerProcess(LORA_MODULE)
    try:
        worker.call_function(tqdm.write, "")
        assert "/sem." not in worker.call_function(Path.read_text, Path("/proc/self/maps"))
    finally:
        worker.close()

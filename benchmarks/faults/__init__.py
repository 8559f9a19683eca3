"""Count invariant violations under injected faults, and measure a device's memory growth over model replacements."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Imports are deferred, so that importing this package uses little memory.
    from benchmarks.data import BenchmarkData

FAULT_COUNT = 210
STEADY_DURATION_S = 60
LOG_DIRECTORY = Path("fault-logs")


def run_fault_trial(data: "BenchmarkData") -> dict[str, object]:
    from tests.harness.faults.trial import start_trial

    with tempfile.TemporaryDirectory() as work_directory:
        with start_trial(data.directory, Path(work_directory), int(os.environ.get("SEED", 0))) as trial:
            trial.inject_faults(FAULT_COUNT)
            trial.wait_for_convergence()
            recomputed_count = trial.operator.check_models(list(trial.monitors.values()))
            written_bytes = sum(trial.measure_steady_state_writes(STEADY_DURATION_S).values())
        if trial.violations:
            print(*trial.violations, f"The logs are in {LOG_DIRECTORY}.", sep="\n")
            LOG_DIRECTORY.mkdir(exist_ok=True)
            for log_file in Path(work_directory).glob("*.log"):
                shutil.copy(log_file, LOG_DIRECTORY)
    return {
        "faults": trial.injected_counts.total(),
        "violations": len(trial.violations),
        **{
            f"faults_in_mid_{activity}": trial.activity_counts[activity]
            for activity in ("download", "training", "rollout")
        },
        "changes_acknowledged": trial.operator.acknowledged_count,
        "answers_recomputed": recomputed_count,
        "steady_bytes_written": written_bytes,
    }


def run(data: "BenchmarkData") -> dict[str, object]:
    from benchmarks.faults.replacements import measure_rss_growth_mb

    results = run_fault_trial(data)
    with tempfile.TemporaryDirectory() as work_directory:
        results["rss_growth_mb"] = round(measure_rss_growth_mb(data.directory, Path(work_directory)), 1)
    return results | {"simulated": "full disks, power cuts and clocks, by a file size limit and a preloaded library"}

"""Injects each fault type once into a real hub and two devices."""

from tests.harness.faults.trial import start_trial


def test_invariants_hold_under_each_fault_type(data_directory, tmp_path):
    with start_trial(data_directory, tmp_path, seed=1) as trial:
        trial.inject_faults(len(trial.build_fault_injectors()))
        trial.wait_for_convergence()
        assert trial.operator.check_models(list(trial.monitors.values())) >= 4
        written_files = trial.measure_steady_state_writes(3)
        assert sum(written_files.values()) < 20_000, written_files
    assert trial.violations == [] and set(trial.injected_counts) == set(trial.build_fault_injectors())

"""Flower's FedAvg with Acclimate's learner and data. It runs with Flower's own packages, which pin older libraries.

Usage:
    python flower.py server PORT 'TARGET_ACCURACY STEPS,…' TEST.csv SHARD.csv…
    python flower.py client PORT SHARD_INDEX TEST.csv SHARD.csv…
"""

import sys
import time
from pathlib import Path

import flwr
import numpy as np

from acclimate.learners import create_learner
from schemas.federation import JobPlan

role, port, role_argument, test_path, *shard_paths = sys.argv[1:]
learner = create_learner(JobPlan(learner="svm", options={"label": "defect"}, budget=1))
tables = [learner.read_table(Path(shard_path)) for shard_path in shard_paths]
feature_schema = learner.build_feature_schema([learner.summarize_table(table) for table in tables])
MAX_ROUNDS = 200


class ShardClient(flwr.client.NumPyClient):
    def __init__(self) -> None:
        self._table = tables[int(role_argument)]
        self._rng = np.random.default_rng()
        self._train_model = learner.create_trainer(self._table, feature_schema)

    def fit(self, parameters: list, config: dict) -> tuple:
        model = parameters[0] + self._train_model(parameters[0], config["steps"], self._rng)
        return [model], len(self._table.values), {}


class TimingServer(flwr.server.Server):
    """For each interval, prints FedAvg's time from the initial model to the target accuracy. Connections are reused."""

    def fit(self, num_rounds: int, timeout: float | None) -> tuple:
        target_accuracy, intervals = role_argument.split()
        scorer = learner.create_scorer(learner.read_table(Path(test_path)), feature_schema)
        initial_model = learner.initialize_model(feature_schema, np.random.default_rng(0))
        print("listening", flush=True)
        self.client_manager().wait_for(len(shard_paths))
        for interval in map(int, intervals.split(",")):
            self.strategy.on_fit_config_fn = lambda _, interval=interval: {"steps": interval}
            self.parameters = flwr.common.ndarrays_to_parameters([initial_model])
            start_s = time.perf_counter()
            duration_s = float("inf")  # The result if no round reaches `target_accuracy`.
            for round_index in range(num_rounds):
                self.parameters = self.fit_round(round_index + 1, timeout)[0]
                if scorer(flwr.common.parameters_to_ndarrays(self.parameters)[0]) >= float(target_accuracy):
                    duration_s = time.perf_counter() - start_s
                    break
            print(interval, duration_s, flush=True)
        return flwr.server.History(), 0


def run_server() -> None:
    strategy = flwr.server.strategy.FedAvg(min_fit_clients=len(shard_paths), min_available_clients=len(shard_paths))
    server = TimingServer(client_manager=flwr.server.SimpleClientManager(), strategy=strategy)
    config = flwr.server.ServerConfig(MAX_ROUNDS)
    flwr.server.start_server(server_address=f"127.0.0.1:{port}", server=server, config=config)


if role == "server":
    run_server()
else:
    flwr.client.start_client(server_address=f"127.0.0.1:{port}", client=ShardClient().to_client(), insecure=True)

"""Run one benchmark: python -m benchmarks NAME --data DIRECTORY [--eval FILE] [--yolo FILE] [--json]"""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

from benchmarks.data import BenchmarkData
from cloud_hub.workers.base import configure_process
from tests.harness import sandbox

BENCHMARK_NAMES = (
    "adaptation",
    "loop",
    "clips",
    "response",
    "shift",
    "recovery",
    "experts",
    "overhead",
    "fleet",
    "pipeline",
    "federation",
    "faults",
    "scale",
    "interfaces",
)
SANDBOXED_BENCHMARKS = {"pipeline", "adaptation"}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("name", choices=BENCHMARK_NAMES)
parser.add_argument(
    "--data", type=Path, required=True, help="the directory that contains bdd/, camvid/, toll/ and video/"
)
parser.add_argument("--eval", type=Path, help="a COCO file to evaluate on instead of bdd/test.json")
parser.add_argument("--yolo", type=Path, help="pretrained YOLOv5n as an ONNX file, for the benchmarks that use it")
parser.add_argument("--scenario", action="append", default=[], help="for `adaptation`: run only this scenario")
parser.add_argument("--seeds", type=int, default=3, help="for `adaptation`: the number of seeds")
parser.add_argument("--json", action="store_true", help="print the results last, as one flat JSON object")

if __name__ == "__main__":
    arguments = parser.parse_args()
    if arguments.name in SANDBOXED_BENCHMARKS and sandbox.SANDBOXED_VARIABLE not in os.environ:
        command = [*sandbox.get_sandbox_command(arguments.data), sys.executable, "-m", "benchmarks", *sys.argv[1:]]
        os.execve(command[0], command, os.environ | sandbox.prepare_offline_environment())
    configure_process()
    benchmark = importlib.import_module(f"benchmarks.{arguments.name}")
    data = BenchmarkData(arguments.data, arguments.eval, arguments.yolo, arguments.scenario, arguments.seeds)
    results = benchmark.run(data)
    print(json.dumps(results) if arguments.json else "\n".join(f"{key:56}{value}" for key, value in results.items()))

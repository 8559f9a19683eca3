"""Acts as the user of one release of the product, which is first on the import path: driver.py PHASE OPTIONS_JSON

It runs in its own process and uses only documented names, so that it also drives the baseline release.
"""

import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from acclimate import Fleet
from edge_agent import Agent

CLI_COMMAND = sys.executable, "-P", "-c", "from deploy.cli import main; main()"
MIN_FPS = 2
PAN_PIXELS = 3
PAN_PERIOD_S = 47
DAY_DURATION_S = 20


@contextmanager
def run_stack(state_directory: Path) -> Iterator[Fleet]:
    log_path = state_directory / "log"
    command = [*CLI_COMMAND, "up", "--dir", state_directory]
    with log_path.open("w") as log_file, subprocess.Popen(command, stdout=log_file, stderr=log_file) as process:
        try:
            while "Acclimate is up" not in log_path.read_text():
                if process.poll() is not None:
                    raise RuntimeError(f"the hub did not start: {log_path.read_text()}")
                time.sleep(0.2)
            with Fleet(state_directory) as fleet:
                yield fleet
        finally:
            process.terminate()


def run_training(fleet: Fleet, options: dict) -> dict:
    """Run `train`, and save the last expert that it published."""
    start_s = time.monotonic()
    expert = fleet.train(options["data"], task=options["task"], steps=options["steps"], start=options["start"])[-1]
    duration_s = time.monotonic() - start_s
    output_path = Path(options["output"], expert.hash)
    subprocess.run([*CLI_COMMAND, "pull", expert.hash, output_path, "--dir", options["state"]], check=True)
    return {"expert": expert.hash, "spec": expert.bundle.spec.model_dump(), "duration_s": duration_s}


def wait_for_teacher(fleet: Fleet, _: dict) -> dict:
    start_s = time.monotonic()
    while not (group := fleet.status().groups[0]).teacher:
        if group.teacher_progress and group.teacher_progress.error:
            raise RuntimeError(group.teacher_progress.error)
        time.sleep(2)
    return {"teacher": group.teacher.model_dump(), "duration_s": time.monotonic() - start_s}


def run_camera(fleet: Fleet, options: dict) -> dict:
    """Show the day, the night and the day again. Save each model that served, and return when it began to serve."""
    device_directory = Path(options["state"], "camera")
    fps = max(MIN_FPS, options["images_per_s"])
    served_models = []
    with Agent(device_directory, fleet.provision("camera")["camera"]) as agent:
        assert agent.wait_until_ready(120)
        for lighting, duration_s in ("day", DAY_DURATION_S), ("night", options["night_s"]), ("day", DAY_DURATION_S):
            paths = sorted(Path(options[lighting]).iterdir())
            start_s = time.monotonic()
            while (elapsed_s := time.monotonic() - start_s) < duration_s:
                image = cv2.imread(str(paths[int(elapsed_s * options["images_per_s"]) % len(paths)]))
                # The slow pan makes each frame unique, as on a real camera, although the stream repeats.
                translation = np.float32(
                    [[1, 0, PAN_PIXELS * math.sin(math.tau * elapsed_s / PAN_PERIOD_S)], [0, 1, 0]]
                )
                image = cv2.warpAffine(image, translation, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
                result = agent.process(image)
                model = {"lighting": lighting, "expert": result.expert, "adapter": result.adapter}
                if not served_models or served_models[-1] | model != served_models[-1]:
                    served_models.append(model | {"start_s": elapsed_s})
                    for blob_hash in filter(None, (result.expert, result.adapter)):
                        shutil.copy(device_directory / "device/cache" / blob_hash, options["output"])
                served_models[-1]["end_s"] = elapsed_s
                time.sleep(-(time.monotonic() - start_s) % (1 / fps))
    group = fleet.status().groups[0]
    return {"served": served_models, "attempts": [attempt.model_dump() for attempt in group.attempts]}


if __name__ == "__main__":
    phase_options = json.loads(sys.argv[2])
    with run_stack(Path(phase_options["state"])) as stack_fleet:
        run_phase = {"train": run_training, "teacher": wait_for_teacher, "camera": run_camera}[sys.argv[1]]
        report = run_phase(stack_fleet, phase_options)
    Path(phase_options["output"], "report.json").write_text(json.dumps(report))

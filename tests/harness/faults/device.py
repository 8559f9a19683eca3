"""An application frame loop that prints each result as a JSON line.

Usage: python -m tests.harness.faults.device STATE_DIRECTORY WORK_DIRECTORY TOKEN
"""

import json
import logging
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np

from edge_agent import Agent
from edge_agent.settings import AgentSettings

FPS = 5
DOMAIN_SWITCH_INTERVAL_S = 15  # The frames alternate between day and night until the file "steady" exists.

if __name__ == "__main__":
    state_directory = Path(sys.argv[1])
    work_directory = Path(sys.argv[2])
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    frames = np.load(work_directory / "frames.npy")
    settings = AgentSettings(threads=1, window_s=5, tuning={"enabled": False})
    with Agent(state_directory, sys.argv[3], settings) as agent:
        for iteration in count():
            is_night = not (work_directory / "steady").exists() and time.monotonic() // DOMAIN_SWITCH_INTERVAL_S % 2
            frame_index = int(is_night) * len(frames) // 2 + iteration % (len(frames) // 2)
            if result := agent.process(frames[frame_index]):
                sys.stdout.write(json.dumps([frame_index, result.expert, result.output.scores[:1]]) + "\n")
                sys.stdout.flush()
            time.sleep(1 / FPS)

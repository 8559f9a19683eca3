"""Provision the devices in a CSV file, and write an `agent.env` file for each device that has not joined yet.

Usage: python provision_fleet.py devices.csv OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

from acclimate import Fleet

if __name__ == "__main__":
    csv_path, output_directory = map(Path, sys.argv[1:])
    with Fleet() as fleet:
        response = fleet.enrol(csv_path)
    for name, token in response.tokens.items():
        device_directory = output_directory / name
        device_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        (device_directory / "agent.env").write_text(f"ACCLIMATE_JOIN={token}\n")
        print(f"{name}: copy {device_directory / 'agent.env'} to /etc/acclimate/ on the device")
    for name, reason in response.skipped.items():
        print(name, reason)

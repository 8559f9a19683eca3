"""The `up` command."""

import time
from contextlib import suppress

from deploy.commands import HostOption, StateDirectoryOption


def run_stack(state_directory: StateDirectoryOption = None, host: HostOption = None) -> None:
    """Run Mosquitto, MinIO and the hub until Ctrl-C."""
    from acclimate.utils.filesystem import get_default_state_directory
    from cloud_hub.settings import HubSettings
    from deploy.services.local_stack import run_local_stack

    state_directory = state_directory or get_default_state_directory()
    settings = HubSettings.load_settings(state_directory, host=host)
    with suppress(KeyboardInterrupt), run_local_stack(state_directory, settings) as (supervisor, _):
        ports = f"API {settings.port}, broker {settings.broker.port}, store {settings.store.port}"
        print(f"Acclimate is up on {settings.bind_address} ({ports}), in {state_directory}", flush=True)
        print("`acclimate dashboard` prints the dashboard URL.", flush=True)
        while True:
            supervisor.restart_exited_servers()
            time.sleep(0.5)

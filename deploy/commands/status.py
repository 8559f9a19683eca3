"""The `status` command."""

from deploy.commands import JsonOption, StateDirectoryOption, print_result


def show_status(state_directory: StateDirectoryOption = None, as_json: JsonOption = False) -> None:
    """Show the devices, domains, experts, retraining queues and rollouts."""
    from acclimate import Fleet
    from deploy.output.formatting import format_fleet_status

    with Fleet(state_directory) as fleet:
        status = fleet.status()
    print_result(as_json, status, format_fleet_status(status))

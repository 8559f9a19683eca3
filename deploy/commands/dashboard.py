"""The `dashboard` command."""

from deploy.commands import StateDirectoryOption


def print_dashboard_url(state_directory: StateDirectoryOption = None) -> None:
    """Print the dashboard URL. It contains the API token, and works in a browser on the hub's machine."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        print(fleet.dashboard())

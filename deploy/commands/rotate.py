"""The `rotate` command."""

from acclimate.errors import AcclimateError
from deploy.commands import StateDirectoryOption

NEXT_STEPS = """\
The keys are new. Start the hub; devices then fetch their new certificates automatically. After that:
- create each observer again, and write a new backup;
- if the broker or the object store is external, install the files from `acclimate hub --prepare` and restart it."""


def rotate_keys(state_directory: StateDirectoryOption = None) -> None:
    """Replace the CA and the manifest signing key. Stop the hub first."""
    from acclimate.utils import filesystem
    from cloud_hub.security import certificate_authority
    from deploy.services.local_stack import get_hub_directory

    hub_directory = get_hub_directory(state_directory or filesystem.get_default_state_directory())
    if not (hub_directory / certificate_authority.KEYS_FILE).exists():
        raise AcclimateError(f"no hub has run in {hub_directory.parent}; pass the hub's state directory as --dir")
    with filesystem.lock_directory(hub_directory, "hub", "stop it first"):
        certificate_authority.rotate_keys(hub_directory)
    print(NEXT_STEPS)

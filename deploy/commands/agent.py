"""The `agent` command."""

import logging
import re
import threading
from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from acclimate.errors import AcclimateError
from deploy.commands import StateDirectoryOption

if TYPE_CHECKING:
    from edge_agent.capture.sources import FrameSource

log = logging.getLogger(__name__)
SOURCE_HELP = (
    "A video file, a directory of images, a webcam index, an RTSP URL or a GStreamer pipeline. "
    "For several cameras, repeat the option as CAMERA=SOURCE."
)


def parse_named_values(arguments: list[str] | None) -> dict[str, str]:
    """Parse `[NAME=]VALUE` arguments into a dict. NAME defaults to DEFAULT_CAMERA.

    The first `=` of a GStreamer pipeline follows a space or a `!`, so a pipeline is never parsed as a name.
    """
    from acclimate.utils.validation import DEFAULT_CAMERA, validate_name

    matches = [re.fullmatch(r"(?:([\w.-]+)=)?(.*)", argument, re.DOTALL) for argument in arguments or ()]
    values = {validate_name(match[1] or DEFAULT_CAMERA): match[2] for match in matches if match}
    if len(values) < len(matches):
        raise AcclimateError("duplicate name: use a unique name in each --source CAMERA=SOURCE or --table NAME=FILE")
    return values


def require_responding_source(sources: Mapping[str, "FrameSource"]) -> None:
    """Raise AcclimateError if none of `sources` delivers a frame.

    A wrong address cannot be distinguished from an offline camera, so one responding source is enough.
    """
    with ThreadPoolExecutor(len(sources)) as executor:
        availability = list(executor.map(lambda source: source.is_available(), sources.values()))
    if not any(availability):
        raise AcclimateError(
            f"no frame came from the camera {' or '.join(sources)}; check the source address and the password "
            "(the join token is still unused)"
        )


def run_agent(
    source_arguments: Annotated[list[str] | None, typer.Option("--source", help=SOURCE_HELP)] = None,
    join_token: Annotated[
        str | None, typer.Option("--join", envvar="ACCLIMATE_JOIN", help="The join token, for the first start only.")
    ] = None,
    loop: Annotated[bool, typer.Option("--loop", help="Restart recordings when they end.")] = False,
    fast: Annotated[bool, typer.Option("--fast", help="Read recordings at inference speed, not in real time.")] = False,
    table_arguments: Annotated[
        list[str] | None, typer.Option("--table", metavar="[NAME=]FILE", help="A CSV file for federated jobs.")
    ] = None,
    state_directory: StateDirectoryOption = None,
) -> None:
    """Run the agent on a device. It stops on Ctrl-C, or when all of its recordings have ended."""
    from acclimate.utils.filesystem import get_default_state_directory
    from edge_agent import Agent
    from edge_agent.capture.sources import open_source
    from edge_agent.credentials import has_joined
    from schemas.messages import MAX_CAMERAS

    agent = Agent(state_directory, join_token)
    stop_event = threading.Event()
    table_paths = parse_named_values(table_arguments)
    agent.settings.tables |= {name: Path(path).resolve(strict=True) for name, path in table_paths.items()}

    def open_sources(source_by_camera: Mapping[str, str]) -> dict[str, "FrameSource"]:
        if len(source_by_camera) > MAX_CAMERAS:
            raise AcclimateError(f"too many cameras: {len(source_by_camera)} exceeds the limit of {MAX_CAMERAS}")
        for camera in source_by_camera:
            agent.settings.privacy.validate_camera(camera)
        return {
            camera: open_source(source, directory_fps=agent.settings.folder_fps, loop=loop, paced=not fast)
            for camera, source in source_by_camera.items()
        }

    # Open the sources before joining, so that a mistyped source does not consume the one-time token.
    sources = open_sources(parse_named_values(source_arguments) or agent.settings.sources)
    if join_token and sources and not has_joined(state_directory or get_default_state_directory()):
        require_responding_source(sources)

    def process_frames(camera: str) -> None:
        for timestamp_s, image in sources[camera].read_frames(stop_event):
            agent.process(image, camera, timestamp_s)

    with suppress(KeyboardInterrupt), agent, ThreadPoolExecutor(MAX_CAMERAS) as executor:
        if not (sources := sources or open_sources(agent.provisioned_sources)):
            if not agent.settings.tables:
                raise AcclimateError("the agent has no input: pass --source or --table")
            stop_event.wait()
        if not agent.wait_until_ready(3):
            log.info("%s has no expert yet; waiting for the hub (run `acclimate train` or `push` there)", agent.name)
            agent.wait_until_ready()
        try:
            futures = [executor.submit(process_frames, camera) for camera in sources]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stop_event.set()

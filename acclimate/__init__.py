"""The library that the device agent, the hub and client scripts share."""

import os
from typing import TYPE_CHECKING, Any

from acclimate.errors import AcclimateError, HubUnreachable

# The libraries read these environment variables only once, at import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Limit the timeout to one day, because a value of several weeks overflows the HTTP client's timer.
if _etag_timeout_s := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(_etag_timeout_s), 86_400))
# OpenCV and FFmpeg would otherwise log camera URLs, including their passwords.
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")

if TYPE_CHECKING:
    from acclimate.client.fleet import Fleet

__all__ = ["AcclimateError", "Fleet", "HubUnreachable"]


def __getattr__(name: str) -> Any:
    """Import `Fleet` on first use, to keep the CLI's startup time low."""
    if name != "Fleet":
        raise AttributeError(name)
    from acclimate.client.fleet import Fleet

    return Fleet

"""Validates source strings, determines their type, and redacts their credentials for display."""

import re
from typing import Literal

from acclimate.errors import AcclimateError

LiveSourceType = Literal["stream", "pipeline", "webcam"]
MAX_SOURCE_LENGTH = 4096
SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "tcp", "udp", "rtp", "srt")
LISTENING_SCHEMES = ("udp", "rtp", "srt")  # These can listen on a local port, so the host is optional.
URL_PATTERN = re.compile(r"(?P<scheme>[A-Za-z]+)://(?P<location>.*)", re.DOTALL)
LOCATION_PATTERN = re.compile(
    r"(?:[^/?#]*@)?(?P<endpoint>(?P<host>[\w.-]*|\[[\w:.%]+\])(?::(?P<port>[0-9]{1,5}))?)(?P<path>[/?#].*)?"
)
PIPELINE_PATTERN = re.compile(r"\s*(?P<element>\w+)(?=[\s!]).*!.*", re.DOTALL)
# An index has at most two digits, because OpenCV interprets the hundreds digit as a capture backend.
WEBCAM_PATTERN = re.compile(r"[0-9]{1,2}|/dev/(video|v4l/).*")


def validate_source_text(source: str) -> None:
    if not source.strip() or len(source) > MAX_SOURCE_LENGTH or not "".join(source.split()).isprintable():
        raise AcclimateError(f"invalid source: expected printable text of 1 to {MAX_SOURCE_LENGTH} characters")


def parse_live_source_type(source: str) -> LiveSourceType | None:
    """Return the type of `source`, or None if it can only be a path. Raise for an invalid URL or pipeline."""
    if url := URL_PATTERN.fullmatch(source):
        if url["scheme"] not in SCHEMES:
            raise AcclimateError(f"{url['scheme']}:// is not a camera's protocol: expected one of {', '.join(SCHEMES)}")
        location = LOCATION_PATTERN.fullmatch(url["location"])
        if (
            not location
            or not (location["host"] or url["scheme"] in LISTENING_SCHEMES)
            or int(location["port"] or 0) > 65535
        ):
            raise AcclimateError(
                f"invalid URL {redact_source(source)}: it needs a host, and the port must be a number up to 65535; "
                "in a password, encode / ? and # as %2F %3F and %23"
            )
        return "stream"
    if PIPELINE_PATTERN.fullmatch(source) and re.search(r"!\s*appsink\b", source):
        return "pipeline"
    if PIPELINE_PATTERN.fullmatch(source) and "@" not in source.split()[0]:
        raise AcclimateError(f"the GStreamer pipeline {redact_source(source)} must end in appsink")
    return "webcam" if WEBCAM_PATTERN.fullmatch(source) else None


def redact_source(source: str) -> str:
    """Return `source` without secrets. A URL keeps only scheme, host and port: any other part can hold a password."""
    if url := URL_PATTERN.fullmatch(source):
        location = LOCATION_PATTERN.fullmatch(url["location"])
        is_unambiguous = location and "@" not in (location["path"] or "")
        return f"{url['scheme']}://{location['endpoint'] if location and is_unambiguous else '...'}"
    if pipeline := PIPELINE_PATTERN.fullmatch(source):
        return f"{pipeline['element']} ! ..."
    # This is a path, or a mistyped URL or pipeline in which any secret follows one of these delimiters.
    prefix, *redacted_parts = re.split(r"[:=?@]|[^\S ]", source, maxsplit=1)
    return f"{prefix}..." if redacted_parts else prefix

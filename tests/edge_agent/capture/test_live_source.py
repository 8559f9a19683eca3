"""Tests of live sources against a real RTSP server."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import av
import cv2
import numpy as np
import pytest

from acclimate import AcclimateError
from acclimate.transport import crypto
from cloud_hub.settings import HubSettings
from deploy.commands.agent import require_responding_source
from deploy.services import binaries, processes
from deploy.services.local_stack import assign_free_ports
from edge_agent.capture import live_source
from edge_agent.capture.sources import open_source
from schemas.provisioning import JoinToken
from tests.harness.support import wait_until

MEDIAMTX_CONFIG = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
readTimeout: 60s
rtmp: false
hls: false
webrtc: false
srt: false
authInternalUsers:
  - {{user: admin, pass: s3cret, permissions: [action: publish, action: read]}}
paths:
  all_others:
"""


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rtsp")
    port = assign_free_ports(HubSettings()).port
    (directory / "mediamtx.yml").write_text(MEDIAMTX_CONFIG.format(port=port))
    command = [binaries.find_binary("mediamtx"), directory / "mediamtx.yml"]
    with processes.run_server(
        command, directory / "log", lambda: socket.create_connection(("127.0.0.1", port)).close()
    ):
        yield f"rtsp://admin:s3cret@127.0.0.1:{port}"


@pytest.fixture(autouse=True)
def short_reconnect_interval(monkeypatch):
    monkeypatch.setattr(live_source, "RECONNECT_INTERVAL_S", 0.05)


class FakeCamera:
    """Publishes an RTSP stream in which each frame's pixel value is its frame number modulo 256."""

    def __init__(self, url, width=64):
        self.sent_count = 0
        self.is_paused = False
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._publish_frames, args=(url, width))

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self.sent_count)
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()

    def _publish_frames(self, url, width):
        with av.open(url, "w", format="rtsp", options={"rtsp_transport": "tcp"}) as output:
            options = {"g": "5", "tune": "zerolatency"}
            stream = output.add_stream("libx264", rate=50, width=width, height=48, options=options)
            while not self._stop_event.wait(0.02):
                if not self.is_paused:
                    image = np.full((48, width, 3), self.sent_count % 256, np.uint8)
                    output.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
                    self.sent_count += 1


def open_live_source(source):
    return open_source(source, directory_fps=1, loop=False, paced=True)


@contextmanager
def open_frame_iterator(source):
    stop_event = threading.Event()
    (watchdog := threading.Timer(60, stop_event.set)).start()
    try:
        with closing(open_live_source(source).read_frames(stop_event)) as frames:
            yield frames
    finally:
        watchdog.cancel()


@contextmanager
def collect_frame_shapes(source):
    """Yield a list to which a background thread appends the shape of each frame from `source`."""
    stop_event = threading.Event()
    shapes = []
    thread = threading.Thread(
        target=lambda: shapes.extend(image.shape for _, image in open_live_source(source).read_frames(stop_event))
    )
    thread.start()
    try:
        yield shapes
    finally:
        stop_event.set()
        thread.join()


def test_source_reconnects_after_initial_outage_and_resolution_change(server_url, caplog):
    with collect_frame_shapes(f"{server_url}/late") as shapes:
        wait_until(lambda: "gives no frames" in caplog.text)
        with FakeCamera(f"{server_url}/late"):
            wait_until(lambda: (48, 64, 3) in shapes)
        with FakeCamera(f"{server_url}/late", width=96):
            wait_until(lambda: (48, 96, 3) in shapes)
    assert caplog.text.count("is back") == 2 and "s3cret" not in caplog.text


def test_stalled_stream_is_reopened(server_url, caplog, monkeypatch):
    monkeypatch.setattr(live_source, "CAPTURE_TIMEOUT_MS", 1000)
    with FakeCamera(f"{server_url}/silent") as camera, collect_frame_shapes(f"{server_url}/silent") as shapes:
        wait_until(lambda: shapes)
        caplog.clear()
        camera.is_paused = True
        wait_until(lambda: "gives no frames" in caplog.text)
        previous_frame_count = len(shapes)
        camera.is_paused = False
        wait_until(lambda: len(shapes) > previous_frame_count + 5)
    assert "is back" in caplog.text


def test_slow_reader_receives_latest_frame(server_url):
    with FakeCamera(f"{server_url}/busy") as camera, open_frame_iterator(f"{server_url}/busy") as frames:
        next(frames)
        target_count = camera.sent_count + 75
        wait_until(lambda: camera.sent_count >= target_count)
        timestamp_s, image = next(frames)
        assert (camera.sent_count + 4 - image.mean()) % 256 < 35 and time.monotonic() - timestamp_s < 0.5


def test_hung_camera_does_not_block_other_cameras(server_url, monkeypatch):
    monkeypatch.setattr(live_source, "CAPTURE_TIMEOUT_MS", 60_000)
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        stack.enter_context(collect_frame_shapes(f"rtsp://127.0.0.1:{unresponsive_server.getsockname()[1]}/hung"))
        with unresponsive_server.accept()[0], FakeCamera(f"{server_url}/a"), FakeCamera(f"{server_url}/b", width=96):
            shapes_a, shapes_b = (stack.enter_context(collect_frame_shapes(f"{server_url}/{name}")) for name in "ab")
            wait_until(lambda: shapes_a and shapes_b)
            require_responding_source({"a": open_live_source(f"{server_url}/a"), "absent": open_live_source("57")})
    assert (shapes_a[0], shapes_b[0]) == ((48, 64, 3), (48, 96, 3))


def test_wrong_password_aborts_first_join_and_is_redacted(server_url, tmp_path):
    token = crypto.encode_token(JoinToken(url=server_url.replace("rtsp", "https"), ca="0" * 64, name="cam", secret="s"))
    source_options = (
        f"--source=a={server_url.replace('s3cret', 's3cret-2')}/a",
        f"--source=b={server_url}/b?password=s3cret",
    )
    command = [sys.executable, "-c", "from deploy.cli import main; main()", "agent", "--join", token, "--dir", tmp_path]
    result = subprocess.run([*command, *source_options], capture_output=True, text=True, timeout=60)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert line.startswith("error: no frame came from the camera a or b") and "s3cret" not in line
    assert not any(tmp_path.iterdir())


def test_hang_inside_opencv_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(live_source, "HANG_TIMEOUT_S", 0.2)
    monkeypatch.setattr(live_source, "CAPTURE_TIMEOUT_MS", 60_000)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        url = f"rtsp://127.0.0.1:{unresponsive_server.getsockname()[1]}/hung"
        assert not open_live_source(url).is_available()
        with collect_frame_shapes(url):
            wait_until(lambda: "gives no frames" in caplog.text)
    wait_until(lambda: all(thread.name != "camera" for thread in threading.enumerate()))


@pytest.mark.skipif(cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER), reason="this OpenCV has GStreamer")
def test_pipeline_requires_opencv_with_gstreamer(server_url):
    with pytest.raises(AcclimateError, match=r"^rtspsrc ! \.\.\. is a GStreamer pipeline, .* without GStreamer"):
        open_live_source(f"rtspsrc location={server_url}/a ! decodebin ! videoconvert ! appsink")

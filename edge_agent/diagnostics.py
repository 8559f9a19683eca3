"""The device checks of the `doctor` command. No check interferes with a running agent."""

import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path

import httpx
from cryptography import x509

from acclimate.errors import AcclimateError
from acclimate.inference.predictor import Predictor
from acclimate.runtimes import OnnxRuntime, conformance
from acclimate.runtimes.backend import Backend
from acclimate.runtimes.selection import select_backend
from acclimate.transport import crypto
from acclimate.transport.http_client import send_request
from acclimate.transport.tls import create_tls_context
from acclimate.utils.checks import CheckError, run_check
from edge_agent.capture.sources import open_source
from edge_agent.credentials import DeviceIdentity
from edge_agent.models.variant_loader import VariantLoader
from edge_agent.pipeline.camera import CameraStatus
from edge_agent.pipeline.engine import InferenceEngine
from edge_agent.settings import AgentSettings
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.decision_log import DecisionLog
from edge_agent.storage.state_store import StateStore, StoredExperts
from schemas.manifest import Expert, Manifest
from schemas.messages import CheckResult, DesiredState
from schemas.provisioning import Endpoint

NETWORK_TIMEOUT_S = 4
CLOCK_TOLERANCE_S = 5
FRAME_TIMEOUT_S = 10
CAMERA_ADVICE = "Check the camera's address, password and power. Only one process at a time can open a webcam."


def check_network(identity: DeviceIdentity) -> list[CheckResult]:
    credentials = identity.credentials

    def fetch_hub_time() -> datetime:
        tls_context = create_tls_context(credentials.authorities)
        with httpx.Client(
            base_url=identity.token.url, verify=tls_context, trust_env=False, timeout=NETWORK_TIMEOUT_S
        ) as client:
            return parsedate_to_datetime(send_request(client, "GET", "/v1/ca").headers["date"])

    try:
        hub_time_or_error: datetime | AcclimateError = fetch_hub_time()
    except AcclimateError as error:
        hub_time_or_error = error
    local_time = datetime.fromtimestamp(time.time(), timezone.utc)

    def check_hub() -> str:
        if isinstance(hub_time_or_error, AcclimateError):
            raise hub_time_or_error
        return f"{identity.token.url} is reachable"

    def check_clock() -> str | None:
        if isinstance(hub_time_or_error, AcclimateError):
            return None
        if abs(offset_s := (local_time - hub_time_or_error).total_seconds()) > CLOCK_TOLERANCE_S:
            raise CheckError(f"{abs(offset_s):,.0f} s {'ahead of' if offset_s > 0 else 'behind'} the hub's clock")
        return f"within {CLOCK_TOLERANCE_S} s of the hub's clock"

    def check_certificate() -> str:
        expiry = x509.load_pem_x509_certificate(credentials.certificate.encode()).not_valid_after_utc
        if expiry < (hub_time_or_error if isinstance(hub_time_or_error, datetime) else local_time):
            raise CheckError(f"expired on {expiry:%Y-%m-%d}")
        return f"issued to {credentials.name}, valid until {expiry:%Y-%m-%d}"

    return [
        run_check("hub", check_hub, "Start the hub, or open its port to this device."),
        run_check("clock", check_clock, "Enable NTP. Inference continues, but results have clock_trusted=false."),
        run_check(
            "certificate",
            check_certificate,
            "Start the agent where it can reach the hub's API; it renews the certificate automatically.",
        ),
        run_check(
            "broker",
            lambda: _check_tls_handshake(credentials.broker, identity.tls),
            "Start the broker, or open its port.",
        ),
        run_check(
            "store",
            lambda: _check_tls_handshake(credentials.store, identity.tls),
            "Start the object store, or open its port.",
        ),
    ]


def _check_tls_handshake(server: Endpoint, tls_context: ssl.SSLContext) -> str:
    """Perform only the TLS handshake, because an MQTT connection would disconnect the running agent."""
    try:
        with (
            socket.create_connection((server.host, server.port), NETWORK_TIMEOUT_S) as tcp_socket,
            tls_context.wrap_socket(tcp_socket, server_hostname=server.host) as tls_socket,
            suppress(TimeoutError),
        ):
            tls_socket.settimeout(0.3)
            tls_socket.recv(1)  # In TLS 1.3, a server rejects a client certificate only after the handshake.
    except ssl.SSLCertVerificationError as error:
        raise CheckError(
            f"{server}: {error.verify_message}", "Configure the hub with that server's CA and public host name."
        ) from None
    except ssl.SSLError as error:
        advice = (
            "Run `provision --reinstate`, and join with the new token."
            if "REVOKED" in str(error.reason)
            else "See the certificate check."
        )
        raise CheckError(f"{server} rejected this device: {error.reason}", advice) from None
    except OSError as error:
        raise CheckError(f"{server}: {error.strerror or error}") from None
    return f"TLS handshake with {server} succeeded"


def check_sources(sources: Mapping[str, str]) -> list[CheckResult]:
    def build_source_check(source: str) -> Callable[[], str]:
        def read_first_frame() -> str:
            stop_event = threading.Event()
            (timer := threading.Timer(FRAME_TIMEOUT_S, stop_event.set)).start()
            try:
                frame_source = open_source(source, directory_fps=1, loop=False, paced=False)
                with closing(frame_source.read_frames(stop_event)) as frames:
                    for _, image in frames:
                        return f"received a {image.shape[1]}x{image.shape[0]} frame"
            finally:
                timer.cancel()
            raise CheckError(f"received no frame within {FRAME_TIMEOUT_S} s")

        return read_first_frame

    results = [
        run_check(f"camera.{name}"[:63], build_source_check(source), CAMERA_ADVICE) for name, source in sources.items()
    ]
    return results or [
        CheckResult(name="camera", ok=None, detail="no source is configured", advice="Pass --source to check one.")
    ]


def check_runtime(
    backend: Backend, manifest: Manifest | None, blob_cache: BlobCache, experts: Iterable[Expert]
) -> CheckResult:
    """Run the conformance suite on a separate instance of the first cached expert, in the variant that would serve."""
    variant_loader = VariantLoader(backend, blob_cache, DecisionLog())

    def check_conformance() -> str | None:
        for expert in experts:
            if graph := blob_cache.read_blob(expert.bundle.graph):
                spec = expert.bundle.spec
                variant = variant_loader.find_usable_variant(expert, manifest) if manifest else None
                predictor = Predictor(backend.load_onnx(graph), spec)
                if variant and variant_loader.is_variant_ready(variant):
                    predictor = variant_loader.load_variant(expert, variant, predictor)
                if fallback_reason := variant_loader.get_fallback_reason(expert.hash, predictor.runtime, manifest):
                    raise CheckError(fallback_reason)
                conformance.run_all_checks(predictor.runtime, OnnxRuntime(graph, 1), spec.width, spec.height)
                return f"{predictor.runtime.name} conforms; inference takes {1000 * predictor.min_latency_s:.1f} ms"
        if backend.fallback_reason:
            raise CheckError(backend.fallback_reason)
        return None

    return run_check("runtime", check_conformance, "See the manual's page on boards, or set agent.runtime to cpu.")


def check_stopped_agent(state_directory: Path, sources: Mapping[str, str]) -> list[CheckResult]:
    """Run the checks from the files in `state_directory`, for a local `doctor` command."""
    identity = DeviceIdentity(state_directory / "device")
    state_store = StateStore(state_directory / "device")
    settings = AgentSettings.load_settings(state_directory)
    credentials = identity.credentials
    blob_cache = BlobCache(state_directory / "device/cache", identity.tls)
    desired_state = state_store.load_record(DesiredState)
    manifest = (
        crypto.verify_manifest(desired_state.manifest, credentials.signing_keys, credentials.name)
        if desired_state
        else None
    )
    experts = (state_store.load_record(StoredExperts) or StoredExperts(experts=())).experts
    with closing(select_backend(settings.runtime, settings.threads, state_directory / "device/engines")) as backend:
        runtime_result = check_runtime(backend, manifest, blob_cache, experts)
    return [
        *check_network(identity),
        *check_sources(sources or settings.sources or credentials.sources),
        runtime_result,
    ]


def check_running_agent(
    identity: DeviceIdentity, engine: InferenceEngine, backend: Backend, blob_cache: BlobCache
) -> list[CheckResult]:
    """Run the checks inside the agent, for a diagnosis request from the hub."""

    def check_camera(camera: CameraStatus) -> str:
        if (frame_age_s := time.monotonic() - camera.last_frame_monotonic_s) > FRAME_TIMEOUT_S:
            raise CheckError(f"received no frame for {frame_age_s:,.0f} s")
        if camera.fault:
            raise CheckError(f"the image is {camera.fault}", "Uncover the lens, or restart the camera.")
        return f"processed {camera.frame_count:,} frames"

    camera_results = [
        run_check(f"camera.{name}"[:63], partial(check_camera, camera), CAMERA_ADVICE)
        for name, camera in engine.get_status().cameras.items()
    ]
    no_camera_result = CheckResult(name="camera", ok=False, detail="received no frame yet", advice=CAMERA_ADVICE)
    return [
        *check_network(identity),
        *(camera_results or [no_camera_result]),
        check_runtime(backend, engine.get_manifest(), blob_cache, engine.list_loaded_experts()),
    ]

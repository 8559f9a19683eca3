"""The device's entry point, used by the `agent` command and by applications that have their own frame loop."""

import secrets
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from acclimate.media.images import Image, to_bgr_frame
from acclimate.runtimes.backend import Backend
from acclimate.runtimes.selection import select_backend
from acclimate.transport.mqtt_client import MqttClient
from acclimate.utils import filesystem
from acclimate.utils.validation import DEFAULT_CAMERA
from edge_agent.comms.connection import HubConnection
from edge_agent.comms.dispatcher import MessageDispatcher
from edge_agent.comms.frame_uploader import FrameUploader
from edge_agent.comms.hub_client import HubClient
from edge_agent.comms.result_publisher import ResultPublisher
from edge_agent.comms.result_spool import ResultSpool
from edge_agent.comms.status_reporter import StatusReporter
from edge_agent.credentials import CredentialRenewer, DeviceIdentity
from edge_agent.diagnostics import check_running_agent
from edge_agent.federation.client import FederationClient
from edge_agent.federation.data_sources import DataSources
from edge_agent.models.downloader import ModelDownloader
from edge_agent.pipeline.engine import InferenceEngine
from edge_agent.settings import AgentSettings
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.state_store import StateStore
from edge_agent.tuning.service import TuningService
from schemas.messages import InferenceResult, Presence
from schemas.topics import PREFIX


class Agent:
    """Runs inference on a device and keeps its models in sync with the hub. Use it as a context manager.

    Example:
        with Agent(state_directory, join=token) as agent:
            result = agent.process(frame)

    Args:
        folder: The state directory. The default is the same as for the `--dir` option.
        join: The join token from `acclimate provision`. It is required only on the first run.
        settings: Settings to use instead of those from the settings file and the environment.

    Raises:
        AcclimateError: If the settings are invalid or, on entering the context, if the device cannot join the hub or
            another agent is using the state directory.
    """

    def __init__(
        self, folder: Path | str | None = None, join: str | None = None, settings: AgentSettings | None = None
    ) -> None:
        state_directory = Path(folder or filesystem.get_default_state_directory())
        self.settings = settings.model_copy(deep=True) if settings else AgentSettings.load_settings(state_directory)
        self._device_directory = state_directory / "device"
        self._join_token = join
        self._boot_id = secrets.token_hex(6)

    def __enter__(self) -> "Agent":
        with ExitStack() as stack:
            stack.enter_context(filesystem.lock_directory(self._device_directory, "agent"))
            identity = DeviceIdentity(self._device_directory, self._join_token)
            state_store = StateStore(self._device_directory)
            credentials = identity.credentials
            blob_cache = BlobCache(self._device_directory / "cache", identity.tls)
            self.name = credentials.name
            self.provisioned_sources = credentials.sources

            subscriptions = [f"{PREFIX}/down/{credentials.name}/+", f"{PREFIX}/fleet/{credentials.group}/taxonomy"]
            last_will = credentials.name, Presence(status="lost", boot=self._boot_id)
            broker = credentials.broker
            self._mqtt_client = MqttClient(broker.host, broker.port, identity.tls, subscriptions, last_will)

            backend = select_backend(self.settings.runtime, self.settings.threads, self._device_directory / "engines")
            stack.callback(backend.close)
            self._engine = InferenceEngine(
                self.settings,
                identity,
                self._boot_id,
                state_store,
                blob_cache,
                backend,
                self._mqtt_client.wake_receiver,
            )
            stack.callback(self._engine.save_references)
            stack.callback(state_store.flush_records)

            self._start_services(stack, identity, state_store, blob_cache, backend)
            self._exit_stack = stack.pop_all()
        return self

    def _start_services(
        self,
        stack: ExitStack,
        identity: DeviceIdentity,
        state_store: StateStore,
        blob_cache: BlobCache,
        backend: Backend,
    ) -> None:
        """Create and start the components around the engine. `stack` stops them in reverse order."""
        settings = self.settings
        engine = self._engine
        mqtt_client = self._mqtt_client
        model_manager = engine.model_manager
        wake_hub_client = mqtt_client.wake_receiver

        result_spool = ResultSpool(settings.results)
        stack.callback(result_spool.close)
        connection = HubConnection(
            mqtt_client, self.name, self._boot_id, settings.privacy.monthly_mb, blob_cache, state_store
        )
        stack.callback(connection.close)
        self._result_publisher = ResultPublisher(result_spool, connection)
        stack.callback(self._result_publisher.flush_results)
        tuning_service = TuningService(
            settings.tuning, engine, model_manager.adapter_store, blob_cache, wake_hub_client
        )
        stack.callback(tuning_service.stop)

        downloader = ModelDownloader(blob_cache, model_manager, connection.request_blob_url, wake_hub_client)
        data_sources = DataSources(settings, engine, blob_cache, tuning_service.sample_buffer)
        federation_client = FederationClient(
            data_sources, blob_cache, state_store, connection.can_transfer, connection.send_message, mqtt_client
        )
        renewer = CredentialRenewer(identity, mqtt_client, engine.get_manifest, connection.can_transfer)
        reporter = StatusReporter(connection, self._boot_id, settings, engine, downloader, tuning_service, result_spool)
        uploader = FrameUploader(connection, engine, tuning_service)
        run_checks = partial(check_running_agent, identity, engine, backend, blob_cache)
        self._dispatcher = MessageDispatcher(
            connection, engine, downloader, tuning_service, federation_client, reporter, renewer, run_checks
        )
        self._hub_client = HubClient(
            connection, self._dispatcher, reporter, uploader, self._result_publisher, tuning_service
        )
        for service in federation_client, self._hub_client, renewer, downloader:
            service.start()
            stack.callback(service.stop)

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def wait_until_ready(self, timeout: float | None = None) -> bool:
        """Block until the first expert is loaded. A device that has a cached expert is ready immediately.

        Args:
            timeout: The maximum time to wait in seconds, or None for no limit.

        Returns:
            True if an expert is loaded, or False if the timeout expired first.
        """
        return self._engine.model_manager.ready.wait(timeout)

    def process(self, image: Image, camera: str = DEFAULT_CAMERA, at: float | None = None) -> InferenceResult | None:
        """Run inference on one frame and publish the result.

        Args:
            image: A BGR or grayscale frame.
            camera: The name of the camera that captured the frame.
            at: The frame's timestamp in seconds, for recordings that are not played in real time. The default is the
                monotonic clock.

        Returns:
            The result, or None while no expert is loaded.

        Raises:
            AcclimateError: If `image` or `camera` is invalid, if `privacy.masks` is set but has no entry for `camera`,
                or if `camera` would exceed the maximum number of cameras.
        """
        image = to_bgr_frame(image)
        self.settings.privacy.validate_camera(camera)
        capture_time_s = time.time()
        timestamp_s = time.monotonic() if at is None else at
        if not (processed_frame := self._engine.process_frame(camera, image, timestamp_s)):
            return None
        prediction, sequence, camera_time_s = processed_frame
        result_settings = self.settings.results
        result = InferenceResult(
            camera=camera,
            boot=self._boot_id,
            sequence=sequence,
            captured=capture_time_s,
            clock_trusted=self._dispatcher.is_clock_trusted(),
            width=image.shape[1],
            height=image.shape[0],
            domain=prediction.serving_key[0],
            expert=prediction.serving_key[1],
            adapter=prediction.adapter,
            fault=prediction.fault,
            output=prediction.task.filter_output(prediction.output, result_settings.min_score, result_settings.classes),
        )
        self._result_publisher.publish_result(result, camera_time_s)
        return result

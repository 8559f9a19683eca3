"""`Fleet`, the Python client of the hub's HTTP API."""

import getpass
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter

from acclimate.errors import AcclimateError, HubUnreachable
from acclimate.training import model_files
from acclimate.transport.http_client import send_request
from acclimate.transport.tls import create_tls_context
from acclimate.utils import filesystem
from acclimate.utils.validation import validate_fields, validate_name
from schemas import provisioning, rollouts
from schemas.api import AuditEntry, FleetStatus, PooledFrame, TimelineEvent, TrainingRequest
from schemas.domain import parse_domain
from schemas.federation import DEFAULT_TABLE, FederatedJob, JobConfig, JobPlan, JobRequest, Learned
from schemas.manifest import Expert, ModelSpec
from schemas.messages import CheckResult, Diagnosis
from schemas.model_options import ModelOptions, TrainingConfig
from schemas.provisioning import DEFAULT_GROUP, DeviceConfig, DeviceSelector, ProvisionResponse
from schemas.rollouts import Rollout

if TYPE_CHECKING:
    from acclimate.client.monitor import ObservedMessage
    from acclimate.datasets.dataset import Dataset

POLL_INTERVAL_S = 0.1
HUB_RESTART_TIMEOUT_S = 120
ResponseT = TypeVar("ResponseT")
Names = Sequence[str] | str


class Fleet:
    """A client of one hub. Use it as a context manager, or call `close`.

    It reads only the files `url`, `token` and `ca.pem` in the state directory's `hub/access`, so a copy of those files
    works on another machine.

    Where a method takes `devices` and `tags`, each is one name or a sequence of names. They select every device that
    has one of the names or one of the tags. If both are empty, they select all devices in `group`.

    Args:
        folder: The hub's state directory. The default is `$ACCLIMATE_DIR`, or else `$XDG_STATE_HOME/acclimate`.
        user: The actor that the audit log records. The default is `USER@HOSTNAME`.

    Raises:
        AcclimateError: No hub has run in `folder`. Methods also raise it for an invalid argument or a rejected request.
        HubUnreachable: Methods raise this subclass of AcclimateError if the hub does not respond.
    """

    def __init__(self, folder: Path | str | None = None, user: str | None = None) -> None:
        state_directory = Path(folder or filesystem.get_default_state_directory())
        access_directory = state_directory / "hub" / "access"
        if not (access_directory / "url").exists():
            raise AcclimateError(
                f"no hub has run in {state_directory}; start one with `acclimate up`, or specify its --dir"
            )
        with suppress(KeyError, OSError):  # A container's user ID may have no user name.
            user = user or f"{getpass.getuser()}@{socket.gethostname()}"
        token = (access_directory / "token").read_text().strip()
        self._client = httpx.Client(
            base_url=(access_directory / "url").read_text().strip(),
            headers={"authorization": f"Bearer {token}", "acclimate-user": quote(user or "")},
            verify=create_tls_context(access_directory / "ca.pem"),
            timeout=httpx.Timeout(120, connect=5),
            trust_env=False,
        )

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    # Devices

    def provision(
        self, *names: str, group: str | None = None, tags: Names | None = None, reinstate: bool = False
    ) -> dict[str, str]:
        """Create devices and their one-time join tokens. Repeating the call returns the same tokens.

        Args:
            names: The device names.
            group: The devices' group. If None, an existing device keeps its group, and a new device is in "default".
            tags: The devices' tags. If None, an existing device keeps its tags.
            reinstate: Whether to issue tokens for revoked devices.

        Returns:
            A join token for each device that has not joined, by device name.
        """
        return self.enrol(names, group=group, tags=tags, reinstate=reinstate).tokens

    def enrol(
        self,
        devices: Path | str | Sequence[DeviceConfig | str],
        *,
        group: str | None = None,
        tags: Names | None = None,
        reinstate: bool = False,
    ) -> ProvisionResponse:
        """Provision the devices in a CSV file or a sequence.

        Args:
            devices: The path of a CSV file, or a sequence of device names and configurations.
            group: The group of each device that does not specify one.
            tags: Tags to add to those that each device specifies.
            reinstate: Whether to issue tokens for revoked devices.

        Returns:
            The join tokens in `tokens`, and the reason for each device that gets no token in `skipped`.
        """
        if isinstance(devices, Path | str):
            from acclimate.client.device_csv import read_devices

            devices = read_devices(Path(devices))
        configs = []
        for device in devices:
            config = DeviceConfig(name=validate_name(device)) if isinstance(device, str) else device
            device_tags = config.tags if tags is None else (*(config.tags or ()), *_validate_names(tags))
            device_group = config.group or (group and validate_name(group))
            configs.append(config.model_copy(update={"group": device_group, "tags": device_tags}))
        request = validate_fields(provisioning.ProvisionRequest, devices=configs, reinstate=reinstate)
        return self._call_api(ProvisionResponse, "POST", "/v1/devices", request)

    def revoke_access(self, *names: str) -> list[str]:
        """Revoke the named devices or observers. Return the manual steps that an external broker requires."""
        request = validate_fields(provisioning.NameList, names=_validate_names(names))
        return self._call_api(list[str], "POST", "/v1/revocations", request)

    def erase(self, *names: str) -> int:
        """Delete every frame that the devices in `names` have uploaded, and return the number of deleted frames."""
        request = validate_fields(provisioning.NameList, names=_validate_names(names))
        return self._call_api(int, "POST", "/v1/erasures", request)

    def configure(
        self, settings: Mapping[str, Any], *, devices: Names = (), tags: Names = (), group: str = DEFAULT_GROUP
    ) -> list[str]:
        """Change the settings of devices.

        Args:
            settings: Values by dotted key, such as `{"results.max_rate": 2}`. None removes the key's override.
            devices: The names of the target devices.
            tags: The tags of the target devices.
            group: The group to configure if `devices` and `tags` are empty.

        Returns:
            The names of the affected devices.
        """
        targets = _build_selector(devices, tags)
        request = validate_fields(provisioning.ConfigureRequest, settings=settings, targets=targets, group=group)
        return self._call_api(list[str], "POST", "/v1/settings", request)

    # Models

    def train(
        self,
        data: "Path | str | Dataset",
        *,
        group: str = DEFAULT_GROUP,
        task: str = "detect",
        classes: Sequence[str] = (),
        backbone: str | None = None,
        size: int | None = None,
        steps: int | None = None,
        start: Path | str | None = None,
        trainer: str | None = None,
        reading: ModelOptions | Mapping[str, Any] | None = None,
        progress: Callable[[str, float], None] = lambda stage, fraction: None,
    ) -> tuple[Expert, ...]:
        """Train a group's initial experts, and block until training ends.

        Args:
            data: A dataset, or the path of labeled data or of unlabeled images or videos.
            group: The group that the experts are for.
            task: "detect", "classify" or "segment". It is ignored if `data` is a dataset, which has its own task.
            classes: The classes to train. If empty, all classes in `data` or that the teacher finds are used.
            backbone: The timm backbone of the built-in network. It cannot be combined with `start`.
            size: The model's input size in pixels.
            steps: The number of training steps.
            start: The path of an existing model, which becomes the root expert.
            trainer: The name of the trainer plug-in for `start`.
            reading: Import options for the properties that the file `start` does not specify.
            progress: A callback that receives the current stage and the completed fraction.

        Returns:
            The published experts.

        Raises:
            AcclimateError: The data or the options are invalid, or training failed.
        """
        from acclimate.client.training_upload import upload_and_train
        from acclimate.datasets import read_dataset

        dataset = (
            read_dataset(Path(data), task, classes) if isinstance(data, Path | str) else data.select_classes(classes)
        )
        if (start and backbone) or (trainer and not start):
            raise AcclimateError(
                "invalid options: --trainer requires --from, and --backbone cannot be used with --from"
            )
        model_options = validate_fields(ModelOptions, **dict(reading or {}))
        weights, trainer = model_files.read_weights(Path(start), trainer, model_options.size) if start else (None, None)
        training_config = validate_fields(TrainingConfig, backbone=backbone, trainer=trainer, reading=model_options)
        request = validate_fields(
            TrainingRequest,
            task=dataset.task,
            classes=dataset.classes,
            size=size,
            steps=steps,
            recipe=training_config,
            weights=weights,
        )
        return upload_and_train(self._client, _build_group_path(group), dataset, request, progress)

    def push(
        self,
        model: Path | str,
        *,
        domain: str = "",
        devices: Names = (),
        tags: Names = (),
        group: str = DEFAULT_GROUP,
        now: bool = False,
        approve: bool = False,
        force: bool = False,
        reading: ModelOptions | Mapping[str, Any] | None = None,
    ) -> Rollout:
        """Start a rollout of an ONNX file as a domain's expert.

        Args:
            model: The path of the ONNX file.
            domain: The domain, such as "night/rainy". The default is the root.
            devices: The names of the target devices.
            tags: The tags of the target devices.
            group: The group that the expert is for.
            now: Whether to skip the accuracy check, the approval and the waves.
            approve: Whether to approve the rollout in advance.
            force: Whether to accept a model that was rolled back.
            reading: Import options for the properties that the file does not specify.

        Returns:
            The rollout, which can be passed to `wait`.
        """
        request = validate_fields(
            rollouts.PushRequest,
            model=model_files.read_onnx(Path(model)),
            reading=validate_fields(ModelOptions, **dict(reading or {})),
            domain=parse_domain(domain),
            targets=_build_selector(devices, tags),
            now=now,
            approve=approve,
            force=force,
        )
        return self._call_api(Rollout, "POST", f"{_build_group_path(group)}/rollouts", request)

    def pull_model(self, model: str, *, group: str = DEFAULT_GROUP) -> bytes:
        """Return an expert's ONNX file. `model` is a domain or a hash prefix."""
        return send_request(self._client, "GET", f"{_build_group_path(group)}/model", model=model).content

    def get_rollout(self, rollout_id: int) -> Rollout:
        return self._call_api(Rollout, "GET", f"/v1/rollouts/{rollout_id}")

    def wait(
        self, rollout: Rollout | int, timeout: float | None = None, progress: Callable[[Rollout], None] = lambda _: None
    ) -> Rollout:
        """Block until a rollout ends or needs an operator. Polling continues across a restart of the hub.

        Args:
            rollout: The rollout or its ID.
            timeout: The maximum number of seconds to wait. Reaching it does not raise.
            progress: A callback that receives the rollout after each poll.

        Returns:
            The latest state of the rollout.

        Raises:
            HubUnreachable: The first poll failed, or the hub then did not respond for HUB_RESTART_TIMEOUT_S.
        """
        return _poll_until(
            lambda: self.get_rollout(_get_id(rollout)),
            lambda state: not state.is_active or state.needs_operator,
            timeout,
            progress,
        )

    def apply_action(self, rollout: Rollout | int, action: rollouts.RolloutAction) -> Rollout:
        """Pause, resume, approve or roll back `rollout`, and return its new state."""
        return self._call_api(Rollout, "POST", f"/v1/rollouts/{_get_id(rollout)}/{action}")

    def roll_back_model(self, model: str | None = None, *, group: str = DEFAULT_GROUP) -> Rollout:
        """Permanently roll back an expert, and return its rollout.

        `model` is a hash prefix, or a domain for that domain's newest expert. None selects the group's newest expert.
        """
        request = validate_fields(rollouts.RollbackRequest, model=model)
        return self._call_api(Rollout, "POST", f"{_build_group_path(group)}/rollback", request)

    def pin_model(
        self,
        model: str | None = None,
        *,
        devices: Names = (),
        tags: Names = (),
        group: str = DEFAULT_GROUP,
        off: bool = False,
    ) -> list[str]:
        """Pin the selected devices to an expert, or unpin them if `off` is true. Return their names.

        `model` is a domain or a hash prefix. None pins each camera to its current expert.
        """
        request = validate_fields(rollouts.PinRequest, targets=_build_selector(devices, tags), model=model, off=off)
        return self._call_api(list[str], "POST", f"{_build_group_path(group)}/pins", request)

    def set_mode(self, mode: rollouts.RolloutMode, *, group: str = DEFAULT_GROUP) -> None:
        path = f"{_build_group_path(group)}/mode"
        send_request(self._client, "PUT", path, validate_fields(rollouts.SetModeRequest, mode=mode))

    # Federated jobs

    def federate(
        self,
        learner: str,
        budget: float,
        *,
        unit: str = "seconds",
        devices: Names = (),
        tags: Names = (),
        group: str = DEFAULT_GROUP,
        sync: bool = False,
        fixed_costs: bool = False,
        table: str = DEFAULT_TABLE,
        domain: str = "",
        test: Path | str | None = None,
        longest_interval: int = 1024,
        **options: Any,
    ) -> FederatedJob:
        """Start a federated job.

        Args:
            learner: "svm", "kmeans", "environments" or "adapter".
            budget: The maximum cost for each device, in `unit`.
            unit: "seconds" or "bytes".
            devices: The names of the participating devices.
            tags: The tags of the participating devices.
            group: The group that the devices are in.
            sync: Whether each round waits for all devices.
            fixed_costs: Whether to measure the time cost once, instead of in every round.
            table: The name of the table that each device trains on.
            domain: For the learner "adapter", the domain whose expert is adapted.
            test: The path of a CSV file on which the hub scores the model.
            longest_interval: The maximum number of local steps in a round.
            options: The learner's options, such as `label` or `clusters`.

        Returns:
            The job, which can be passed to `follow`.
        """
        plan = validate_fields(
            JobPlan,
            learner=learner,
            budget=budget,
            unit=unit,
            costs="fixed" if fixed_costs else "measured",
            table=table,
            domain=parse_domain(domain),
            options=options,
        )
        config = validate_fields(
            JobConfig,
            plan=plan,
            group=group,
            targets=_build_selector(devices, tags),
            mode="sync" if sync else "async",
            longest_interval=longest_interval,
        )
        from acclimate.learners import read_test_set

        request = JobRequest(order=config, test=read_test_set(plan, Path(test)) if test else None)
        return self._call_api(FederatedJob, "POST", "/v1/jobs", request)

    def job(self, number: int) -> FederatedJob:
        """Return the current state of the federated job whose ID is `number`."""
        return self._call_api(FederatedJob, "GET", f"/v1/jobs/{number}")

    def follow(
        self,
        job: FederatedJob | int,
        timeout: float | None = None,
        progress: Callable[[FederatedJob], None] = lambda _: None,
    ) -> FederatedJob:
        """Block until a federated job ends. Polling continues across a restart of the hub.

        Args:
            job: The job or its ID.
            timeout: The maximum number of seconds to wait. Reaching it does not raise.
            progress: A callback that receives the job after each poll.

        Returns:
            The latest state of the job.

        Raises:
            HubUnreachable: The first poll failed, or the hub then did not respond for HUB_RESTART_TIMEOUT_S.
        """
        return _poll_until(lambda: self.job(_get_id(job)), lambda state: not state.is_active, timeout, progress)

    def stop_job(self, job: FederatedJob | int) -> FederatedJob:
        """Stop `job`, a federated job or its ID, and return its new state."""
        return self._call_api(FederatedJob, "POST", f"/v1/jobs/{_get_id(job)}/stop")

    def learned(self, job: FederatedJob | int) -> Learned:
        """Return the current model of `job`, a federated job or its ID. The job may still be running."""
        return self._call_api(Learned, "GET", f"/v1/jobs/{_get_id(job)}/model")

    # Monitoring

    def status(self) -> FleetStatus:
        """Return the status of all devices, groups and federated jobs."""
        return self._call_api(FleetStatus, "GET", "/v1/status")

    def list_audit_entries(self, limit: int = 100) -> list[AuditEntry]:
        """Return the latest `limit` entries of the audit log, oldest first."""
        return self._call_api(list[AuditEntry], "GET", "/v1/audit", limit=limit)

    def get_timeline(self, device: str) -> list[TimelineEvent]:
        return self._call_api(list[TimelineEvent], "GET", f"/v1/devices/{validate_name(device)}/timeline")

    def diagnose(self, device: str) -> Diagnosis:
        """Run the diagnostic checks on `device` through its MQTT connection, and return the results."""
        return self._call_api(Diagnosis, "POST", f"/v1/devices/{validate_name(device)}/diagnosis")

    def check(self) -> list[CheckResult]:
        """Run the hub's checks of the broker, the object store and device isolation, and return the results."""
        return self._call_api(list[CheckResult], "POST", "/v1/checks")

    def dashboard(self) -> str:
        """Return the dashboard's URL, which contains the API token."""
        return self._call_api(str, "GET", "/v1/dashboard")

    def create_observer(self, output_directory: Path | str, name: str | None = None) -> provisioning.Endpoint:
        """Write `ca.pem` and the read-only MQTT credentials `observer.pem`, and return the broker's endpoint.

        If `name` is set, access lasts until that name is revoked.
        """
        from acclimate.transport import crypto

        key = crypto.generate_key()
        request = validate_fields(
            provisioning.ObserverRequest, csr=crypto.create_csr(key), name=name and validate_name(name)
        )
        credentials = self._call_api(provisioning.ObserverCredentials, "POST", "/v1/observers", request)
        filesystem.write_atomically(Path(output_directory) / "ca.pem", credentials.authorities)
        identity_pem = credentials.certificate.encode() + crypto.serialize_key(key)
        filesystem.write_atomically(Path(output_directory) / "observer.pem", identity_pem)
        return credentials.broker

    @contextmanager
    def monitor(self, *filters: str, idle_s: float | None = None) -> "Iterator[Iterator[ObservedMessage | None]]":
        """Subscribe to MQTT traffic: `with fleet.monitor("results") as messages:`.

        Args:
            filters: MQTT filters such as "up/gate-1/#", or last topic levels such as "results". The default is all
                observable topics.
            idle_s: If set, the iterator yields None after this many seconds without a message.

        Returns:
            A context manager whose value is an endless iterator of messages.

        Raises:
            AcclimateError: A filter matches no observable topic, or the connection to the broker failed.
        """
        from acclimate.client.monitor import CONNECT_TIMEOUT_S, build_subscriptions, iterate_messages
        from acclimate.transport.mqtt_client import MqttClient

        subscriptions = build_subscriptions(filters)
        with tempfile.TemporaryDirectory() as directory:
            broker = self.create_observer(directory)
            tls_context = create_tls_context(Path(directory, "ca.pem"), Path(directory, "observer.pem"))
        with MqttClient(broker.host, broker.port, tls_context, subscriptions) as mqtt_client:
            if not mqtt_client.connected.wait(CONNECT_TIMEOUT_S):
                raise AcclimateError(f"cannot connect to the broker at {broker} within {CONNECT_TIMEOUT_S} s")
            yield iterate_messages(mqtt_client, idle_s)

    # The frame pool

    def list_frames(self, domain: str = "", *, group: str = DEFAULT_GROUP) -> list[PooledFrame]:
        """Return the labeled frames of `domain` and its descendants."""
        return self._call_api(list[PooledFrame], "GET", f"{_build_group_path(group)}/frames", domain=domain)

    def export_pool(
        self, output_directory: Path | str, format_name: str = "coco", *, domain: str = "", group: str = DEFAULT_GROUP
    ) -> int:
        """Export the labeled frames of `domain` and its descendants as "coco" or "yolo". Return the frame count."""
        from acclimate.client.pool_export import export_frames

        if not (frames := self.list_frames(domain, group=group)):
            raise AcclimateError(f"the group {group} has no labeled frames in {domain or 'its pool'}")
        frames_path = f"{_build_group_path(group)}/frames"
        export_frames(
            Path(output_directory),
            format_name,
            self._get_spec(group),
            frames,
            lambda frame_hash: send_request(self._client, "GET", f"{frames_path}/{frame_hash}").content,
        )
        return len(frames)

    def import_pool(self, path: Path | str, *, group: str = DEFAULT_GROUP, all_checked: bool = False) -> dict[str, int]:
        """Apply the corrections in the edited export at `path`. Return the counts of changed "labels" and "domains".

        If `all_checked` is true, unchanged teacher labels also become user labels.
        """
        from acclimate.client.pool_export import read_corrections

        frames_by_hash = {frame.sha256: frame for frame in self.list_frames(group=group)}
        corrections = read_corrections(Path(path), self._get_spec(group), frames_by_hash, all_checked)
        return self._call_api(dict[str, int], "POST", f"{_build_group_path(group)}/corrections", corrections)

    def _get_spec(self, group: str) -> ModelSpec:
        return self._call_api(ModelSpec, "GET", f"{_build_group_path(group)}/spec")

    def _call_api(
        self, response_type: type[ResponseT], method: str, path: str, body: Any = None, **query: Any
    ) -> ResponseT:
        return TypeAdapter(response_type).validate_json(send_request(self._client, method, path, body, **query).content)


def _poll_until(
    fetch_state: Callable[[], ResponseT],
    is_finished: Callable[[ResponseT], bool],
    timeout_s: float | None,
    report_progress: Callable[[ResponseT], None],
) -> ResponseT:
    """Poll until `is_finished` or `timeout_s`. Tolerate an unreachable hub for up to HUB_RESTART_TIMEOUT_S."""
    state = fetch_state()
    start_s = last_response_s = time.monotonic()
    while True:
        report_progress(state)
        if is_finished(state) or (timeout_s is not None and time.monotonic() - start_s > timeout_s):
            return state
        time.sleep(POLL_INTERVAL_S)
        try:
            state = fetch_state()
            last_response_s = time.monotonic()
        except HubUnreachable:
            if time.monotonic() - last_response_s > HUB_RESTART_TIMEOUT_S:
                raise


def _get_id(resource: Rollout | FederatedJob | int) -> int:
    return resource if isinstance(resource, int) else resource.id


def _build_group_path(group: str) -> str:
    return f"/v1/groups/{validate_name(group)}"


def _validate_names(names: Names) -> tuple[str, ...]:
    return tuple(map(validate_name, [names] if isinstance(names, str) else names))


def _build_selector(devices: Names, tags: Names) -> DeviceSelector:
    return validate_fields(DeviceSelector, devices=_validate_names(devices), tags=_validate_names(tags))

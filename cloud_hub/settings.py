"""The hub's settings."""

import ipaddress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, FilePath, HttpUrl, SecretStr, model_validator

from acclimate.config.loader import SettingsSection, SettingsTable
from acclimate.utils.filesystem import get_cache_directory
from schemas.base import Name, UnitInterval
from schemas.domain import MAX_DIMENSIONS, Dimension
from schemas.model_options import ModelOptions
from schemas.provisioning import Endpoint

LOOPBACK = "127.0.0.1"
DEFAULT_PRETRAINED_TEACHERS = {"detect": "facebook/detr-resnet-50"}
Host = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]{0,252}$")]
Port = Annotated[int, Field(ge=1, le=65535)]

DEFAULT_DIMENSIONS = (
    Dimension(
        name="time",
        values={
            "day": [
                "a photo taken in the daytime",
                "a street in the daytime",
                "a grey road on a cloudy day",
                "a photo taken on a sunny day",
                "people and cars in the daytime",
            ],
            "twilight": ["a photo taken at dusk", "a street at sunset"],
            "night": ["a photo taken at night", "a street at night", "a road at night", "a photo taken in the dark"],
        },
        margin=0.75,
    ),
    Dimension(
        name="weather",
        values={
            "dry": ["a photo taken in clear weather", "a road in clear weather"],
            "rainy": ["a photo taken in heavy rain"],
            "snowy": ["a photo taken in snowy weather"],
            "foggy": ["a photo taken in thick fog"],
        },
    ),
    Dimension(
        name="location",
        values={
            "city": ["a photo of a city street"],
            "highway": ["a photo of a highway"],
            "residential": ["a photo of a residential street with houses"],
        },
    ),
)


class ServerSettings(SettingsSection):
    host: Host | None = Field(None, description="The server's host name, if it does not run on the hub's machine.")
    port: Port
    public_host: Host | None = Field(None, description="The host name that devices use, if it differs from `host`.")
    public_port: Port | None = Field(None, description="The port that devices use, if it differs from `port`.")
    ca: FilePath | None = Field(
        None, description="The PEM file of the CA that signed the server's certificate, if that is not the hub's CA."
    )


class BrokerSettings(ServerSettings):
    port: Port = Field(8883, description="The broker's MQTT-over-TLS port.")
    kind: Literal["mosquitto", "emqx"] = Field(
        "mosquitto", description="The broker type, which selects the format of the files that the hub writes for it."
    )
    pid_file: Path | None = Field(
        None, description="Mosquitto's PID file. If it is set, the hub signals Mosquitto to reload the ACL and the CRL."
    )


class StoreSettings(ServerSettings):
    port: Port = Field(9000, description="The object store's HTTPS port.")
    bucket: str = Field(
        "acclimate",
        pattern=r"^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$",
        description="The bucket name. The hub creates the bucket if it does not exist.",
    )
    prefix: str = Field("", pattern=r"^(\w[\w.-]*/?)*$", description="The key prefix of all objects in the bucket.")
    region: str = Field("us-east-1", description="The region that URLs are signed for.")
    access_key: str | None = Field(
        None, description="The S3 access key. `acclimate hub` requires it; `acclimate up` generates its own."
    )
    secret_key: SecretStr | None = Field(None, description="The S3 secret key that belongs to `access_key`.")


class LabelerSettings(SettingsSection):
    model_config = ConfigDict(frozen=True)

    kind: Literal["siglip", "vlm"] = Field(
        "siglip",
        description="The type of model that assigns domains. `siglip` ranks the values of each dimension; "
        "`vlm` prompts a vision-language model for a value.",
    )
    model: str = Field(
        "google/siglip-base-patch16-224",
        description="The model's Hugging Face name or local directory, or its name in the API at `url`.",
    )
    url: HttpUrl | None = Field(
        None, description="The URL of an OpenAI-compatible API that serves the `vlm`. Frames are sent to it."
    )
    key: SecretStr | None = Field(None, description="The API key for `url`.")

    @model_validator(mode="after")
    def _validate_vlm_settings(self) -> "LabelerSettings":
        if (self.kind == "vlm" and "model" not in self.model_fields_set) or (self.url and self.kind != "vlm"):
            raise ValueError('a vision-language model requires both kind = "vlm" and the model setting')
        return self


class TeacherSettings(SettingsSection):
    detect: str | None = Field(
        None,
        description="The teacher for detection: a Hugging Face model's name or directory, or an `.onnx` or `.pt` file. "
        "By default, the hub fits a teacher to each group's labels.",
    )
    classify: str | None = Field(None, description="The teacher for image classification, given like `detect`.")
    segment: str | None = Field(None, description="The teacher for semantic segmentation, given like `detect`.")
    backbone: str | None = Field(
        None,
        description="The Hugging Face name or the directory of the DINOv2 model that a fitted teacher is built on. "
        "The default is `facebook/dinov2-small`, or `facebook/dinov2-base` on a GPU.",
    )
    fit_frames: int = Field(
        500,
        ge=10,
        description="The maximum number of labeled frames that a teacher is fitted to. Each takes 2.3 MB of memory. "
        "Frames below about 640x360 pixels count as proportionally less than one.",
    )
    side: int = Field(
        800, ge=64, le=4096, description="The longer side of the input, in pixels, for a teacher with no fixed size."
    )
    min_score: UnitInterval | None = Field(
        None,
        description="The minimum score at which a prediction becomes a label. "
        "The default is 0.7, or 0.35 for a custom detector. A fitted teacher measures one for each class.",
    )
    reading: ModelOptions = Field(
        ModelOptions(), description="The model options of a custom model file, as for `push`: `{normalise = …}`."
    )
    classes: dict[str, str] = Field(
        {}, description="A mapping from the teacher's class names to yours, for the names that differ."
    )

    def get_model(self, task: str) -> str | None:
        """Return the teacher that the user configured for `task`."""
        return getattr(self, task)

    def get_pretrained_model(self, task: str) -> str | None:
        """Return the teacher for `task` that needs no fitting: the configured one, or else the default one."""
        return self.get_model(task) or DEFAULT_PRETRAINED_TEACHERS.get(task)


class TrainingSettings(SettingsSection):
    min_frames: int = Field(48, ge=8, description="The frame count at which a domain's first expert is trained.")
    target_frames: int = Field(400, ge=8, description="The hub requests frames until a domain has this many.")
    steps_per_frame: float | None = Field(
        None,
        gt=0,
        description="The number of training steps for each new frame. The default is 4, or 1 for a classifier.",
    )
    min_steps: int = Field(200, ge=1, description="The minimum number of steps in a training job.")
    drift: UnitInterval = Field(
        0.6,
        description="Accuracy below this fraction of an expert's validation score counts as drift. "
        "For 15 minutes after an alarm for an unknown scene, its square root applies.",
    )


class PoolSettings(SettingsSection):
    max_frames: int = Field(
        1000,
        ge=8,
        description="The maximum number of device frames in each domain. "
        "The oldest frames of the device with the most are evicted first.",
    )
    max_gb: float = Field(
        50,
        gt=0,
        description="The maximum size of device frames in all domains and groups, in GB, with the same eviction.",
    )
    keep_days: float = Field(30, gt=0, description="The retention period of device frames, in days.")
    batch_frames: int = Field(12, ge=2, le=64, description="The number of frames in one request for training data.")
    spacing_s: float = Field(1, ge=0, description="The interval between the frames of one request, in seconds.")
    audit_frames: int = Field(8, ge=0, le=64, description="The number of frames in one audit. 0 disables audits.")
    audit_s: float = Field(3600, gt=0, description="The interval between audits of a camera, in seconds.")


class RolloutSettings(SettingsSection):
    waves: tuple[UnitInterval, ...] = Field(
        (0.05, 0.25), description="The cumulative fraction of devices that each wave reaches, except the last wave."
    )
    soak_s: float = Field(30, ge=0, description="The time that a wave must stay healthy before the next, in seconds.")
    patience_s: float = Field(
        900, gt=0, description="The timeout, in seconds, after which a rollout without progress requires an operator."
    )
    max_slowdown: float = Field(
        2, ge=1, description="The ratio of new to old inference latency at which a model is rolled back."
    )


class HubSettings(SettingsTable):
    table_name = "hub"

    host: Host = Field(LOOPBACK, description="The host name or IPv4 address at which devices reach this machine.")
    listen: ipaddress.IPv4Address | None = Field(
        None,
        description="The address to listen on. By default, loopback if `host` is loopback, otherwise all interfaces.",
    )
    port: Port = Field(8440, description="The HTTPS port of the API.")
    dashboard_port: Port = Field(
        8441, description="The plain HTTP port of the dashboard and the API, on loopback only."
    )
    certificate_days: float = Field(
        365, gt=0, le=3650, description="The validity period of a device certificate, in days. It is renewed halfway."
    )
    dimensions: tuple[Dimension, ...] = Field(
        DEFAULT_DIMENSIONS,
        min_length=1,
        max_length=MAX_DIMENSIONS,
        description="The levels of the taxonomy, starting at the root.",
    )
    ray: str | None = Field(None, description="The address of a Ray cluster that runs the labeling and training jobs.")
    trainers: dict[Name, str] = Field({}, description="Trainer plug-ins by name, each as `package.module[:object]`.")
    rknn: Path | None = Field(
        None, description="The Python environment with rknn-toolkit2, if `acclimate install` did not create it."
    )
    broker: BrokerSettings = BrokerSettings()
    store: StoreSettings = StoreSettings()
    labeller: LabelerSettings = LabelerSettings()
    teacher: TeacherSettings = TeacherSettings()
    training: TrainingSettings = TrainingSettings()
    pool: PoolSettings = PoolSettings()
    rollout: RolloutSettings = RolloutSettings()

    @model_validator(mode="after")
    def _validate_consistency(self) -> "HubSettings":
        if not self.training.min_frames <= self.training.target_frames <= self.pool.max_frames:
            raise ValueError(
                f"expected training.min_frames ({self.training.min_frames}) <= training.target_frames "
                f"({self.training.target_frames}) <= pool.max_frames ({self.pool.max_frames})"
            )
        if self.ray in ("", "local"):
            raise ValueError(f"invalid ray address {self.ray!r}: expected the address of a running cluster")
        if self.labeller.kind == "siglip" and any(len(dimension.values) < 2 for dimension in self.dimensions):
            raise ValueError(
                'SigLIP requires at least two values in each dimension; an open dimension needs labeller.kind = "vlm"'
            )
        return self

    @property
    def rknn_python(self) -> Path:
        return (self.rknn or get_cache_directory() / "rknn") / "bin/python"

    @property
    def bind_address(self) -> str:
        return str(self.listen or (LOOPBACK if self.host in (LOOPBACK, "localhost") else "0.0.0.0"))

    @property
    def local_address(self) -> str:
        """The address at which this machine reaches its own servers. `host` may not be reachable from here."""
        return LOOPBACK if self.bind_address == "0.0.0.0" else self.bind_address

    def get_internal_endpoint(self, server: ServerSettings) -> Endpoint:
        """Return the endpoint at which the hub reaches `server`."""
        return Endpoint(host=server.host or self.local_address, port=server.port)

    def get_public_endpoint(self, server: ServerSettings) -> Endpoint:
        """Return the endpoint at which devices reach `server`."""
        return Endpoint(host=server.public_host or server.host or self.host, port=server.public_port or server.port)

    def read_server_cas(self) -> str:
        """Return the PEM text of `broker.ca` and `store.ca`, without duplicates."""
        servers = self.broker, self.store
        return "".join(dict.fromkeys(f"{server.ca.read_text()}\n" for server in servers if server.ca))

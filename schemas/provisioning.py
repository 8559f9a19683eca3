"""HTTP API bodies for provisioning and configuring devices and observers."""

from collections.abc import Collection
from functools import cached_property
from typing import Annotated

from pydantic import Field

from schemas.base import Model, Name, SettingsMap, Sha256, Text
from schemas.messages import MAX_CAMERAS

DEFAULT_GROUP = "default"
MAX_NAMES = 20_000
Tags = Annotated[tuple[Name, ...], Field(max_length=64)]
CameraSources = Annotated[
    dict[Name, Annotated[str, Field(min_length=1, max_length=2000)]], Field(max_length=MAX_CAMERAS)
]
Csr = Annotated[str, Field(max_length=8000)]


class DeviceSelector(Model):
    """Selects each device that is named in `devices` or has one of `tags`. If both are empty, selects all devices."""

    devices: Annotated[tuple[Name, ...], Field(max_length=MAX_NAMES)] = ()
    tags: Tags = ()

    @property
    def is_restricted(self) -> bool:
        return bool(self.devices or self.tags)

    @cached_property
    def _device_names(self) -> frozenset[str]:
        return frozenset(self.devices)

    def matches_device(self, name: str, tags: Collection[str]) -> bool:
        return not self.is_restricted or name in self._device_names or any(tag in self.tags for tag in tags)

    def __str__(self) -> str:
        names = [*self.devices, *(f"tag {tag}" for tag in self.tags)]
        return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "") or "all devices"


class DeviceConfig(Model):
    """The configuration of one device. An omitted field leaves the stored value unchanged.

    `sources` may contain passwords, so the hub sends it only to that device.
    """

    name: Name
    group: Name | None = None
    tags: Tags | None = None
    hardware: Text | None = None
    sources: CameraSources | None = Field(None, repr=False)
    settings: SettingsMap = {}


class ProvisionRequest(Model):
    """A request to create or update devices. A revoked device gets a new join token only if `reinstate` is true."""

    devices: Annotated[list[DeviceConfig], Field(min_length=1, max_length=MAX_NAMES)]
    reinstate: bool = False


class ProvisionResponse(Model):
    """`tokens` has a join token for each device that has not joined. `skipped` has a reason for each other device."""

    tokens: dict[Name, str]
    skipped: dict[Name, Text]


class NameList(Model):
    """The names of devices or observers."""

    names: Annotated[list[Name], Field(min_length=1, max_length=MAX_NAMES)]


class ConfigureRequest(Model):
    """A request to change the settings of `targets`, or of `group` if `targets` is empty. Null removes a key."""

    settings: SettingsMap
    targets: DeviceSelector = DeviceSelector()
    group: Name = DEFAULT_GROUP


class JoinToken(Model):
    """A decoded join token: the hub's URL, its CA's fingerprint, and the device's name and one-time secret."""

    url: Annotated[str, Field(pattern=r"^https://")]
    ca: Sha256
    name: Name
    secret: Name


class JoinRequest(Model):
    """A device's request for credentials. `certificate` proves to a restored hub that this key has already joined."""

    name: Name
    secret: Name
    csr: Csr
    certificate: Csr | None = None


class Endpoint(Model):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Credentials(Model):
    """The data that a device receives when it joins. It accepts manifests that any of `signing_keys` has signed.

    It trusts `authorities`, the hub's CA, for all connections, and `server_authorities` for the broker and the object
    store.
    """

    name: Name
    group: Name
    revision: Sha256
    broker: Endpoint
    store: Endpoint
    certificate: str
    authorities: str
    server_authorities: str
    signing_keys: tuple[bytes, ...]
    sources: CameraSources = Field({}, repr=False)


class ObserverRequest(Model):
    """A request for a read-only MQTT certificate. If `name` is set, access lasts until that name is revoked."""

    csr: Csr
    name: Name | None = None


class ObserverCredentials(Model):
    """The broker's endpoint, a read-only certificate, and the CA certificates to trust (`authorities`)."""

    broker: Endpoint
    certificate: str
    authorities: str

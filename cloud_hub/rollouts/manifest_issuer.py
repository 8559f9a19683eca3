"""Builds and signs device manifests. A pin overrides a push, and a push overrides an expert that the hub trained."""

import threading
import time

from acclimate.transport import crypto
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.security.certificate_authority import CertificateAuthority
from cloud_hub.storage.expert_history import list_deployed_experts
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.tables import DeviceRow
from schemas.manifest import Manifest
from schemas.messages import DesiredState

MAX_LISTED_BANS = 64


class ManifestIssuer:
    """Tracks the last manifest of each device. Any thread may call its methods."""

    def __init__(self, devices: DeviceRegistry, registry: ModelRegistry, authority: CertificateAuthority) -> None:
        self._devices = devices
        self._registry = registry
        self._authority = authority
        self._lock = threading.Lock()
        self._issued_manifests: dict[str, Manifest] = {}
        self._reported_serials: dict[str, int] = {}
        self._serials_lock = threading.Lock()  # Never held during signing, because the messaging thread takes it.
        self._input_keys: dict[str, tuple[object, ...]] = {}  # By device, as of its last manifest build.
        self._revision: tuple[int, ...] = ()

    def get_manifest(self, device: str) -> Manifest | None:
        """Return the last manifest issued to `device`. This never waits for `issue_changed_manifests`."""
        return self._issued_manifests.get(device)

    def handle_serial(self, device: str, serial: int | None) -> None:
        """Make the next serial exceed the device's `serial`, even if the hub was restored or its clock moved back."""
        manifest = self.get_manifest(device)
        if serial and (manifest.serial if manifest else 0) < serial < 2**62:
            with self._serials_lock:
                self._reported_serials[device] = serial

    def issue_changed_manifests(self) -> list[tuple[str, DesiredState | None]]:
        """Return (device, desired state) for changes since the last call. The state is None for a removed device."""
        with self._lock:
            revision = self._registry.revision, self._devices.revision, self._devices.settings_overrides.revision
            with self._serials_lock:
                reported_serials = dict(self._reported_serials)
            if revision == self._revision and not reported_serials:
                return []
            devices = self._devices.joined_devices
            changes: list[tuple[str, DesiredState | None]] = []
            for name in self._input_keys.keys() - devices.keys():
                del self._input_keys[name]
                if self._issued_manifests.pop(name, None):
                    changes.append((name, None))
            for name, device in devices.items():
                # The device registry replaces a row when it changes, so the row itself is part of the key.
                settings = self._devices.settings_overrides.resolve_settings(device)
                key = device, self._registry.get_group_revision(device.group), settings
                if key != self._input_keys.get(name) or name in reported_serials:
                    if desired_state := self._issue_manifest(device, reported_serials.get(name, 0)):
                        changes.append((name, desired_state))
                    self._input_keys[name] = key
            self._revision = revision
            with self._serials_lock:  # Retain the serials that were reported in the meantime.
                self._reported_serials = dict(self._reported_serials.items() - reported_serials.items())
            return changes

    def _issue_manifest(self, device: DeviceRow, reported_serial: int) -> DesiredState | None:
        """Sign a manifest with a new serial, unless the last manifest of `device` is up to date."""
        previous_manifest = self.get_manifest(device.name)
        serial = max(previous_manifest.serial if previous_manifest else 0, reported_serial)
        if not (manifest := self._build_manifest(device, serial)) or manifest == previous_manifest:
            return None
        manifest = manifest.model_copy(update={"serial": max(serial + 1, time.time_ns() // 10**6)})
        self._issued_manifests[device.name] = manifest
        return DesiredState(manifest=crypto.sign_manifest(manifest, self._authority.signing_key))

    def _build_manifest(self, device: DeviceRow, serial: int) -> Manifest | None:
        if not (group := self._registry.groups.get(device.group)):
            return None
        history = self._registry.get_history(device.group)
        deployed_rows = list_deployed_experts(history, device)
        latest_rows = {domain: rows[-1] for domain, rows in sorted(deployed_rows.items())}
        current_hashes = {row.expert.hash for row in latest_rows.values()}
        banned_hashes = [row.expert.hash for row in history if row.rollout.stage == "rolled-back"]
        fallback_hashes = tuple(rows[-2].expert.hash for rows in deployed_rows.values() if len(rows) > 1)
        referenced_hashes = {*current_hashes, *fallback_hashes, *(pin.hash for pin in device.pins.values())}
        variant_rows = {
            digest: rows for digest in sorted(referenced_hashes) if (rows := self._registry.variants.get(digest))
        }
        return Manifest(
            device=device.name,
            serial=serial,
            probe=group.embedding_model,
            experts=tuple(row.expert for row in latest_rows.values()),
            choices=self._registry.list_expert_choices(device.group, latest_rows),
            pins=device.pins,
            trials=tuple(row.expert.hash for row in latest_rows.values() if row.rollout.is_active),
            kept=fallback_hashes,
            forms={digest: tuple(row.variant for row in rows.values()) for digest, rows in variant_rows.items()},
            banned=tuple(digest for digest in banned_hashes[-MAX_LISTED_BANS:] if digest not in current_hashes),
            tuning=group.mode == "automatic",
            settings=self._devices.settings_overrides.resolve_settings(device),
            erasures=device.erasure_count,
            credentials=self._devices.compute_credentials_revision(device),
        )

"""The rollout service and the manifest issuer, on real SQLite and MinIO, with a stub for the scoring worker."""

from unittest.mock import Mock

import pytest
from sqlalchemy.orm import sessionmaker

from acclimate.inference.model_comparison import ComparisonResult
from acclimate.transport import crypto
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.devices.state_tracker import DeviceStateTracker
from cloud_hub.rollouts.manifest_issuer import ManifestIssuer
from cloud_hub.rollouts.service import START_DELAY_S, RolloutService
from cloud_hub.security.certificate_authority import CertificateAuthority
from cloud_hub.settings import HubSettings
from cloud_hub.storage.audit_log import AuditLog
from cloud_hub.storage.database import open_engine
from cloud_hub.storage.frame_pool import FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import MODELS
from cloud_hub.storage.tables import ExpertRow, FrameRow, GroupRow
from schemas.api import TrainingExample, UploadBatch
from schemas.messages import Presence, StateReport
from schemas.provisioning import DeviceConfig, JoinRequest, ProvisionRequest
from schemas.rollouts import PushRequest, Rollout
from tests.harness.support import make_annotation, make_expert
from tests.harness.tiny_models import DAY, build_embedding_model, make_jpeg


class RolloutHub:
    """The group "g" has the online devices "a" and "b", and the group "other" has "c". Each has a root expert."""

    def __init__(self, directory, object_store):
        settings = HubSettings()
        self.engine = open_engine(directory / "records")
        self.session_factory = sessionmaker(self.engine, expire_on_commit=False)
        authority = CertificateAuthority(directory)
        self.devices = DeviceRegistry(settings, self.session_factory, authority, Mock())
        self.state_tracker = DeviceStateTracker(lambda device, event: None)
        self.pool = FramePool(settings.pool, self.session_factory, object_store)
        self.registry = ModelRegistry(self.session_factory, object_store)
        self.audit_log = AuditLog(self.session_factory)
        self.worker = Mock()
        self.set_comparison("published")
        self.issuer = ManifestIssuer(self.devices, self.registry, authority)
        self.service = RolloutService(
            settings.rollout.model_copy(update={"soak_s": 0}),
            self.devices,
            self.state_tracker,
            self.pool,
            self.registry,
            object_store,
            self.worker,
            self.audit_log,
        )
        embedding_model = object_store.put_object(MODELS, build_embedding_model())
        for group in "g", "other":
            self.registry.save_group(GroupRow(name=group, dimensions=("time",), embedding_model=embedding_model))
        self.first_rollout = self.push_expert(0)
        self.push_expert(100, group="other")
        for name, group in ("a", "g"), ("b", "g"), ("c", "other"):
            self.join_device(name, group)
        self.service.advance_rollouts(-START_DELAY_S)

    def join_device(self, name, group):
        self.devices.provision_devices(ProvisionRequest(devices=[DeviceConfig(name=name, group=group)]))
        csr = crypto.create_csr(crypto.generate_key())
        self.devices.join_device(JoinRequest(name=name, secret=self.devices.rows[name].secret, csr=csr))
        self.state_tracker.handle_message(name, Presence(status="online", boot="boot"))

    def set_comparison(self, outcome):
        self.worker.run.return_value = ComparisonResult(outcome, "scores"), None

    def push_expert(self, version, group="g", **options):
        return self.service.push_expert(group, make_expert(version=version), PushRequest(model=b"", **options), "user")

    def record_trained_expert(self, version):
        rollout = Rollout(group="g", expert=make_expert(version=version), stage="done", detail="trained", started=0)
        self.registry.record_result(None, ExpertRow(rollout=rollout, is_curated=False, has_user_labels=False))
        return rollout

    def add_held_out_frames(self, seeds, group="g", source="user"):
        annotation = make_annotation(source=source)
        examples = [TrainingExample(jpeg=make_jpeg(DAY, seed), annotation=annotation) for seed in seeds]
        self.pool.add_upload(self.registry.groups[group], "upload", UploadBatch(examples=examples, held_out=True))
        self.pool.update_frames([row.id for row in self.pool.list_frames(FrameRow.domain.is_(None))], domain=DAY)

    def report_state(self, name, **fields):
        report = StateReport(boot="boot", runtime=None, serial=None, cameras={}, held=(), **fields)
        self.state_tracker.handle_message(name, report)

    def finish_rollout(self, rollout):
        """Advance `rollout` through all of its waves, with devices that load its expert at once."""
        for name in "a", "b":
            self.report_state(name, fastest_ms={rollout.expert.hash: 10})
        for _ in range(4):
            self.service.advance_rollouts(0)
        return self.service.get_rollout(rollout.id)

    def get_assigned_hashes(self):
        """Return the hash of the root expert in the manifests of "a" and "b"."""
        self.issuer.issue_changed_manifests()
        return [self.issuer.get_manifest(name).experts[0].hash for name in ("a", "b")]


@pytest.fixture
def hub(object_store, tmp_path):
    return RolloutHub(tmp_path, object_store)

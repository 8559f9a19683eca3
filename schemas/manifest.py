"""The signed manifest, which lists by hash the model files that a device may run."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from schemas.base import ClassNames, Count, Model, Name, SettingsMap, Sha256, Text, UnitInterval
from schemas.domain import Domain, compute_distance_key

MAX_BLOB_BYTES = 2**31
ALL_CAMERAS = "*"
SideLength = Annotated[int, Field(ge=16, le=4096)]


class Blob(Model):
    """A file, identified by its hash. `size` is in bytes."""

    sha256: Sha256
    size: Annotated[int, Field(gt=0, le=MAX_BLOB_BYTES)]


class ModelSpec(Model):
    """The input and output format of a graph. The input is one RGB image in NCHW layout, with values from 0 to 1.

    `listed` means that a detector outputs a list of boxes, as YOLO does, instead of a grid. If `stride` is set, the
    graph also accepts smaller images whose sides are multiples of it. `crop` means that a classifier takes a center
    crop of the image.
    """

    task: Name
    classes: ClassNames
    width: SideLength
    height: SideLength
    listed: bool = False
    stride: SideLength | None = None
    crop: bool = False


class WeightDelta(Model):
    """A small `patch` file that converts the graph `base` into a bit-exact copy of the bundle's graph."""

    base: Blob
    patch: Blob


class ModelBundle(Model):
    """An ONNX graph and the metadata that a device needs to run it."""

    graph: Blob
    spec: ModelSpec
    deltas: tuple[WeightDelta, ...] = ()

    def list_blob_hashes(self) -> list[str]:
        return [self.graph.sha256, *(delta.patch.sha256 for delta in self.deltas)]


class GraphPartition(Model):
    """A graph in two parts. `front` runs on an accelerator. `back` is the remainder, if any, as an ONNX graph."""

    front: Blob
    back: Blob | None = None


class ModelVariant(Model):
    """An expert converted for one accelerator.

    `whole` is the partition for plain inference. If it is null, the conversion failed, and `detail` gives the reason.
    `tunable` is a partition whose `back` contains all the layers that an adapter changes. `version` is the converter's
    version.
    """

    accelerator: Name
    detail: Text
    whole: GraphPartition | None = None
    tunable: GraphPartition | None = None
    version: Text | None = None

    def list_blobs(self) -> list[Blob]:
        partitions = self.whole, self.tunable
        return [blob for partition in partitions if partition for blob in (partition.front, partition.back) if blob]


class Accuracy(Model):
    """A score and the number of `frames` that it was measured on.

    If `source` is not "user", the score is agreement with the teacher of that name. If the hub measured the score,
    `measured` is the hub's Unix time of the measurement.
    """

    metric: Name
    score: UnitInterval
    frames: Count
    source: Text
    measured: float | None = None


class Expert(Model):
    """A model for one domain."""

    domain: Domain
    bundle: ModelBundle
    validation: Accuracy | None = None

    @property
    def hash(self) -> str:
        return self.bundle.graph.sha256


class ExpertPreference(Model):
    """The hash of an `expert` that the hub measured to be more accurate on `domain` than the nearest expert."""

    domain: Domain
    expert: Sha256


def rank_experts(experts: Iterable[Expert], preferences: Iterable[ExpertPreference], domain: Domain) -> list[Expert]:
    """Sort `experts` from best to worst for `domain`: by preference, then by tree distance, then by input order."""
    preferred_hash = next((preference.expert for preference in preferences if preference.domain == domain), None)
    return sorted(
        experts, key=lambda expert: (expert.hash != preferred_hash, compute_distance_key(domain, expert.domain))
    )


class Manifest(Model):
    """Everything that one device is permitted to run. `device` and the increasing `serial` prevent replay attacks."""

    device: Name
    serial: Count
    probe: Blob  # The embedding model.
    experts: tuple[Expert, ...]
    choices: tuple[ExpertPreference, ...] = ()
    pins: dict[str, Expert] = {}  # Keyed by camera name or ALL_CAMERAS.
    trials: tuple[Sha256, ...] = ()  # Experts in a rollout. They are loaded even if no camera is in their domain.
    kept: tuple[Sha256, ...] = ()  # Experts to retain on disk, because a rollback would restore them.
    banned: tuple[Sha256, ...] = ()
    forms: dict[Sha256, tuple[ModelVariant, ...]] = {}  # Accelerator variants, keyed by expert hash.
    tuning: bool = True
    settings: SettingsMap = {}
    erasures: Count = 0  # When this count increases, the device deletes the frames that it stores for tuning.
    credentials: Sha256 | None = None  # The credentials revision that the device should have.

    def get_pinned_expert(self, camera: str) -> Expert | None:
        return self.pins.get(camera) or self.pins.get(ALL_CAMERAS)

    def rank_experts(self, domain: Domain) -> list[Expert]:
        return rank_experts(self.experts, self.choices, domain)

    def find_variant(self, expert_hash: str, accelerator: str) -> ModelVariant | None:
        variants = self.forms.get(expert_hash, ())
        return next((variant for variant in variants if variant.accelerator == accelerator), None)

    def collect_blob_hashes(self) -> set[str]:
        experts = *self.experts, *self.pins.values()
        variant_hashes = (
            blob.sha256 for variants in self.forms.values() for variant in variants for blob in variant.list_blobs()
        )
        bundle_hashes = (blob_hash for expert in experts for blob_hash in expert.bundle.list_blob_hashes())
        return {self.probe.sha256, *variant_hashes, *bundle_hashes}


class SignedManifest(Model):
    """A manifest's exact JSON text and the Ed25519 signature of that text."""

    manifest: str
    signature: bytes

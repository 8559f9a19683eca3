"""The frame pool: images in the object store, with their metadata and labels in the database."""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from threading import Lock

import numpy as np
from sqlalchemy import ColumnElement, Subquery, Text, delete, func, select, true, type_coerce, update
from sqlalchemy.orm import Session

from acclimate.errors import AcclimateError
from acclimate.inference.embeddings import EmbeddingModel
from acclimate.inference.model_comparison import MIN_TEACHER_FRAMES
from acclimate.media.camera_faults import detect_blank_fault, is_monochrome
from acclimate.media.images import JPEG_MAGIC, MAX_FRAME_SIDE, decode_image
from acclimate.utils.filesystem import describe_blob
from cloud_hub.settings import PoolSettings
from cloud_hub.storage.database import SessionFactory
from cloud_hub.storage.object_store import MODELS, ObjectStore, get_frames_directory
from cloud_hub.storage.tables import FrameRow, GroupRow
from schemas.api import UploadBatch
from schemas.domain import Domain
from schemas.messages import MAX_BATCH_FRAMES
from schemas.outputs import USER_SOURCE, Annotation
from schemas.teachers import FITTED_SOURCE_PREFIX

HELD_OUT_FRACTION = 0.2
MIN_LEAF_FRAMES = 32
MAX_EMBEDDINGS_PER_DEVICE = 100  # This limits one device's contribution to a domain's mean embedding.
MAX_FRAME_PIXELS = MAX_FRAME_SIDE**2
IS_LABELED = FrameRow.source.is_not(None)
# Reference frames define a group's classes: those that the user labeled, and uploads that a pretrained teacher did.
IS_REFERENCE = (FrameRow.source == USER_SOURCE) | (
    FrameRow.device.is_(None) & ~FrameRow.source.startswith(FITTED_SOURCE_PREFIX)
)


@dataclass(frozen=True)
class ValidatedImage:
    """A validated JPEG. The hub computes `embedding` itself, because it does not trust a device's embedding."""

    jpeg: bytes
    width: int
    height: int
    embedding: np.ndarray
    is_grayscale: bool
    is_blank: bool


@dataclass(frozen=True)
class FrameBatch:
    id: str
    group: str
    device: str
    images: dict[int, ValidatedImage]


def build_subtree_filter(group: str, domain: Domain) -> ColumnElement[bool]:
    """Return a condition that matches the frames of `domain` and its descendants in `group`."""
    prefix = "".join(f"{part}/" for part in domain)
    domain_text = type_coerce(FrameRow.domain, Text)
    return (FrameRow.group == group) & (domain_text >= prefix) & (domain_text < prefix + "\U0010ffff")


def stack_embeddings(rows: Sequence[FrameRow]) -> np.ndarray:
    return np.array([np.frombuffer(row.embedding, "<f4") for row in rows])


def should_hold_out_batch(
    branch_flags: Sequence[bool], domain_flags: Sequence[bool], device_flags: Sequence[bool]
) -> bool:
    """Return whether to hold out a device's next batch, given the held-out flags of the pooled device frames.

    `branch_flags` covers the batch's top-level branch, to which HELD_OUT_FRACTION applies, or a half until the gate
    has enough frames. `domain_flags` and `device_flags` cover the parts of that branch from the batch's domain and
    from its device. Each of these is only guaranteed one held-out batch, once it has MIN_LEAF_FRAMES frames.
    """
    required_count = max(HELD_OUT_FRACTION * len(branch_flags), min(len(branch_flags) / 2, MIN_TEACHER_FRAMES))
    return sum(branch_flags) < required_count or any(
        len(flags) >= MIN_LEAF_FRAMES and not any(flags) for flags in (domain_flags, device_flags)
    )


def _rank_evictable_frames(condition: ColumnElement[bool]) -> Subquery:
    """Rank the device frames that match `condition`, newest first. Frames with user labels are exempt from eviction.

    The rank is per device and domain, so that one device cannot evict the frames of another.
    """
    age_rank = func.row_number().over(partition_by=(FrameRow.device, FrameRow.domain), order_by=FrameRow.id.desc())
    is_evictable = condition & FrameRow.device.is_not(None) & FrameRow.source.is_distinct_from(USER_SOURCE)
    return select(FrameRow.id, FrameRow.size_bytes, age_rank.label("age_rank")).where(is_evictable).subquery()


@cache
def _load_embedding_model(object_store: ObjectStore, sha256: str) -> EmbeddingModel:
    return EmbeddingModel(object_store.get_object(MODELS, sha256))


class FramePool:
    def __init__(self, settings: PoolSettings, session_factory: SessionFactory, object_store: ObjectStore) -> None:
        self.revision = 0  # It changes with each write, so callers can cache values derived from the pool.
        self._settings = settings
        self._session_factory = session_factory
        self._object_store = object_store
        self._lock = Lock()
        self._revision_counter = count(1)
        self._group_revisions: dict[str, int] = {}

    def get_group_revision(self, group: str) -> int:
        """Return a value that changes whenever a frame of `group` is added, updated or removed."""
        return self._group_revisions.get(group, 0)

    def validate_image(self, group: GroupRow, jpeg: bytes) -> ValidatedImage:
        if not jpeg.startswith(JPEG_MAGIC):
            raise AcclimateError("invalid frame: the data is not a JPEG image")
        image = decode_image(jpeg, MAX_FRAME_PIXELS)
        return ValidatedImage(
            jpeg=jpeg,
            width=image.shape[1],
            height=image.shape[0],
            embedding=_load_embedding_model(self._object_store, group.embedding_model.sha256)(image),
            is_grayscale=is_monochrome(image),
            is_blank=bool(detect_blank_fault(image)),
        )

    def add_batch(self, batch: FrameBatch, assigned_domain: Domain, domain: Domain, labeler: str) -> None:
        """Store a device's frames. They are consecutive in time, so either all or none of them are held out."""
        with self._lock, self._session_factory.begin() as session:
            branch_filter = build_subtree_filter(batch.group, domain[:1])
            held_out = should_hold_out_batch(
                self._list_held_out_flags(session, branch_filter),
                self._list_held_out_flags(session, build_subtree_filter(batch.group, domain)),
                self._list_held_out_flags(session, branch_filter & (FrameRow.device == batch.device)),
            )
            fields = {"device": batch.device, "assigned_domain": assigned_domain, "domain": domain, "labeler": labeler}
            existing_ids = self._find_existing_ids(session, batch.group, batch.images.values())
            self._insert_frames(
                session, batch.group, batch.id, held_out, batch.images, existing_ids, [fields] * MAX_BATCH_FRAMES
            )
        self._update_revisions([batch.group])
        ranked_frames = _rank_evictable_frames((FrameRow.group == batch.group) & (FrameRow.domain == domain))
        ranked_ids = select(ranked_frames.c.id).order_by(ranked_frames.c.age_rank, ranked_frames.c.id.desc())
        self.remove_frames(FrameRow.id.in_(ranked_ids.offset(self._settings.max_frames)))

    def add_upload(self, group: GroupRow, upload_id: str, batch: UploadBatch) -> None:
        """Store a user's frames, which are exempt from expiry and size limits. A duplicate takes the new labels."""
        images = dict(enumerate(self.validate_image(group, example.jpeg) for example in batch.examples))
        fields_by_index = [_build_annotation_fields(example.annotation) for example in batch.examples]
        with self._lock, self._session_factory.begin() as session:
            existing_ids = self._find_existing_ids(session, group.name, images.values())
            # Store the images first, because an UPDATE takes the database's write lock until the commit.
            self._insert_frames(session, group.name, upload_id, batch.held_out, images, existing_ids, fields_by_index)
            for image, annotation_fields in zip(images.values(), fields_by_index, strict=True):
                if frame_id := existing_ids.get(describe_blob(image.jpeg).sha256):
                    fields = {"batch_id": upload_id, "device": None, **annotation_fields}
                    session.execute(update(FrameRow).where(FrameRow.id == frame_id).values(fields))
        self._update_revisions([group.name])

    def set_annotation(self, frame: FrameRow, annotation: Annotation) -> None:
        """Store a teacher's `annotation`, unless the user has labeled `frame` in the meantime."""
        condition = (FrameRow.id == frame.id) & FrameRow.source.is_distinct_from(USER_SOURCE)
        with self._session_factory.begin() as session:
            session.execute(update(FrameRow).where(condition).values(_build_annotation_fields(annotation)))
        self._update_revisions([frame.group])

    def update_frames(self, frame_ids: Iterable[int], **fields: object) -> None:
        id_filter = FrameRow.id.in_(list(frame_ids))
        with self._session_factory.begin() as session:
            session.execute(update(FrameRow).where(id_filter).values(fields))
            groups = self._list_groups(session, id_filter)
        self._update_revisions(groups)

    def apply_corrections(self, fields_by_id: Mapping[int, Mapping[str, object]]) -> None:
        """Update frames and give them new IDs. They then count as new, so enough corrections trigger retraining."""
        with self._lock, self._session_factory.begin() as session:
            last_id = session.scalar(select(func.max(FrameRow.id))) or 0
            for new_id, (old_id, fields) in enumerate(fields_by_id.items(), last_id + 1):
                session.execute(update(FrameRow).where(FrameRow.id == old_id).values({"id": new_id, **fields}))
            groups = self._list_groups(session, FrameRow.id > last_id)
        self._update_revisions(groups)

    def list_frames(
        self, *conditions: ColumnElement[bool], limit: int | None = None, newest_first: bool = False
    ) -> list[FrameRow]:
        sort_order = FrameRow.id.desc() if newest_first else FrameRow.id.asc()
        with self._session_factory() as session:
            return list(session.scalars(select(FrameRow).where(*conditions).order_by(sort_order).limit(limit)))

    def list_batch_ids(self, group: str) -> set[str]:
        with self._session_factory() as session:
            return set(session.scalars(select(FrameRow.batch_id).where(FrameRow.group == group).distinct()))

    def count_frames(self, *conditions: ColumnElement[bool]) -> int:
        with self._session_factory() as session:
            return session.scalar(select(func.count()).select_from(FrameRow).where(*conditions)) or 0

    def hash_labels(self, condition: ColumnElement[bool]) -> str:
        """Return a hash that changes whenever the set of frames that match `condition` or their labels change."""
        query = select(FrameRow.sha256, type_coerce(FrameRow.annotation, Text)).where(condition)
        digest = hashlib.sha256()
        with self._session_factory() as session:
            for sha256, annotation_json in session.execute(query.order_by(FrameRow.sha256)):
                digest.update(f"{sha256}{annotation_json}".encode())
        return digest.hexdigest()

    def count_frames_by_domain(self, group: str) -> dict[Domain, tuple[int, int]]:
        """Return the (total, labeled) frame counts of each domain."""
        query = (
            select(FrameRow.domain, func.count(), func.count(FrameRow.source))
            .where(build_subtree_filter(group, ()))
            .group_by(FrameRow.domain)
        )
        with self._session_factory() as session:
            return {
                domain or (): (total_count, labeled_count)
                for domain, total_count, labeled_count in session.execute(query)
            }

    def count_frames_by_assigned_domain(self, group: str) -> dict[Domain, int]:
        """Count the frames of each assigned domain except the root, at most MAX_EMBEDDINGS_PER_DEVICE per device."""
        query = (
            select(FrameRow.assigned_domain, FrameRow.device, func.count())
            .where(build_subtree_filter(group, ()))
            .group_by(FrameRow.assigned_domain, FrameRow.device)
        )
        frame_counts: Counter[Domain] = Counter()
        with self._session_factory() as session:
            for domain, device, frame_count in session.execute(query):
                frame_counts[domain or ()] += min(frame_count, MAX_EMBEDDINGS_PER_DEVICE) if device else frame_count
        return {domain: frame_count for domain, frame_count in frame_counts.items() if domain}

    def load_embeddings(self, group: str) -> dict[Domain, np.ndarray]:
        """Return the embeddings by assigned domain. The domain that a device reported never affects the taxonomy."""
        embeddings_by_domain = defaultdict(list)
        frame_counts = Counter[tuple]()
        query = (
            select(FrameRow.assigned_domain, FrameRow.device, FrameRow.embedding)
            .where(build_subtree_filter(group, ()))
            .order_by(FrameRow.sha256)  # Hash order is effectively random.
        )
        with self._session_factory() as session:
            for domain, device, embedding in session.execute(query):
                frame_counts[domain, device] += 1
                if not device or frame_counts[domain, device] <= MAX_EMBEDDINGS_PER_DEVICE:
                    embeddings_by_domain[domain or ()].append(np.frombuffer(embedding, "<f4"))
        return {domain: np.array(embeddings) for domain, embeddings in embeddings_by_domain.items()}

    def load_jpeg(self, frame: FrameRow) -> bytes | None:
        """Return the image of `frame`. If it is missing from the object store, remove the frame and return None."""
        if (jpeg := self._object_store.find_object(get_frames_directory(frame.group), frame.sha256)) is None:
            self.remove_frames(FrameRow.id == frame.id)
        return jpeg

    def remove_expired_frames(self) -> None:
        """Remove the device frames that are older than `keep_days`, and then those that exceed `max_gb`."""
        cutoff_timestamp_s = time.time() - self._settings.keep_days * 86_400
        self.remove_frames(FrameRow.device.is_not(None) & (FrameRow.received_timestamp_s < cutoff_timestamp_s))
        ranked_frames = _rank_evictable_frames(true())
        cumulative_bytes = func.sum(ranked_frames.c.size_bytes).over(
            order_by=(ranked_frames.c.age_rank, ranked_frames.c.id.desc())
        )
        totals = select(ranked_frames.c.id, cumulative_bytes.label("bytes")).subquery()
        self.remove_frames(FrameRow.id.in_(select(totals.c.id).where(totals.c.bytes > self._settings.max_gb * 1e9)))

    def delete_orphaned_images(self, group: str, older_than: timedelta) -> None:
        """Delete the images that have no row in the database, such as those left by a crash or a restore."""
        stored_hashes = self._object_store.list_hashes(get_frames_directory(group), older_than)
        with self._lock, self._session_factory() as session:
            referenced_hashes = session.scalars(select(FrameRow.sha256).where(FrameRow.group == group))
            for sha256 in set(stored_hashes) - set(referenced_hashes):
                self._object_store.delete_object(get_frames_directory(group), sha256)

    def _update_revisions(self, groups: Iterable[str]) -> None:
        """Call this after the commit. No value is used twice, so concurrent writers need no lock."""
        for group in groups:
            self.revision = self._group_revisions[group] = next(self._revision_counter)

    def _list_groups(self, session: Session, condition: ColumnElement[bool]) -> set[str]:
        return set(session.scalars(select(FrameRow.group).where(condition)))

    def _list_held_out_flags(self, session: Session, condition: ColumnElement[bool]) -> Sequence[bool]:
        return session.scalars(select(FrameRow.held_out).where(condition, FrameRow.device.is_not(None))).all()

    def _find_existing_ids(self, session: Session, group: str, images: Iterable[ValidatedImage]) -> dict[str, int]:
        """Return the frame IDs, by hash, of the `images` that are already in the pool."""
        hashes = [describe_blob(image.jpeg).sha256 for image in images]
        query = select(FrameRow.sha256, FrameRow.id).where(FrameRow.group == group, FrameRow.sha256.in_(hashes))
        return dict(session.execute(query).all())

    def _insert_frames(
        self,
        session: Session,
        group: str,
        batch_id: str,
        held_out: bool,
        images: dict[int, ValidatedImage],
        existing_hashes: Iterable[str],
        fields_by_index: Sequence[dict],
    ) -> None:
        """Skip duplicates, so that no image is both trained on and held out. Skip blank images that have no labels."""
        seen_hashes = set(existing_hashes)
        for index, image in images.items():
            is_usable = not image.is_blank or "annotation" in fields_by_index[index]
            if is_usable and (sha256 := describe_blob(image.jpeg).sha256) not in seen_hashes:
                seen_hashes.add(sha256)
                self._object_store.put_object(get_frames_directory(group), image.jpeg)
                row = FrameRow(
                    sha256=sha256,
                    received_timestamp_s=time.time(),
                    group=group,
                    batch_id=batch_id,
                    batch_index=index,
                    held_out=held_out,
                    width=image.width,
                    height=image.height,
                    size_bytes=len(image.jpeg),
                    is_grayscale=image.is_grayscale,
                    embedding=image.embedding.astype("<f4").tobytes(),
                    **fields_by_index[index],
                )
                session.add(row)

    def remove_frames(self, condition: ColumnElement[bool]) -> None:
        """Delete images before rows, so that a crash can leave a row without an image but never an untracked image."""
        with self._lock, self._session_factory.begin() as session:
            rows = session.execute(select(FrameRow.id, FrameRow.group, FrameRow.sha256).where(condition)).all()
            for _, group, sha256 in rows:
                self._object_store.delete_object(get_frames_directory(group), sha256)
            for row in rows:
                session.execute(delete(FrameRow).where(FrameRow.id == row.id))
        self._update_revisions({row.group for row in rows})


def _build_annotation_fields(annotation: Annotation | None) -> dict:
    return {"annotation": annotation, "source": annotation.source} if annotation else {}

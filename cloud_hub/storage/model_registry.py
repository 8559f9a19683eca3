"""Each group's experts, model variants, taxonomy and training history."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import numpy as np
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from acclimate.errors import AcclimateError
from cloud_hub.storage.database import SessionFactory
from cloud_hub.storage.expert_history import select_current_experts
from cloud_hub.storage.object_store import CHECKPOINTS, MODELS, ObjectStore
from cloud_hub.storage.tables import AttemptRow, ExpertRow, GroupRow, VariantRow
from cloud_hub.storage.taxonomy import fit_taxonomy
from schemas.api import DomainScores
from schemas.domain import Domain, is_ancestor, parse_domain, sort_by_distance
from schemas.manifest import ExpertPreference, ModelSpec, rank_experts
from schemas.rollouts import Rollout, RolloutMode
from schemas.teachers import FittedTeacher

RETAINED_EXPERT_COUNT = 3
RETAINED_ATTEMPT_COUNT = 20
MIN_HASH_PREFIX_LENGTH = 6


class ModelRegistry:
    """`groups`, `expert_rows` and `variants` cache the database, and can be read without a lock.

    A write reloads only the rows of the group that it changes, replaces the dictionaries instead of mutating them, and
    then increments `revision`. `_lock` serializes writes, and is never held during an object store request.
    """

    def __init__(self, session_factory: SessionFactory, object_store: ObjectStore) -> None:
        self.revision = 0
        self.groups: dict[str, GroupRow] = {}
        self.expert_rows: dict[int, ExpertRow] = {}
        self.variants: dict[str, dict[str, VariantRow]] = {}  # By expert hash, then by accelerator.
        self._history_by_group: dict[str, list[ExpertRow]] = {}
        self._group_revisions: Counter[str] = Counter()
        self._session_factory = session_factory
        self._object_store = object_store
        self._lock = threading.RLock()
        with session_factory() as session:
            self._reload_variants(session, session.scalars(select(VariantRow.expert_hash).distinct()).all())
            for group in session.scalars(select(GroupRow.name)).all():
                self._reload_group(session, group)

    def get_group_revision(self, group: str) -> int:
        """Return a counter that changes with each write to `group`, its experts, their variants or its attempts."""
        return self._group_revisions[group]

    def get_group(self, name: str) -> GroupRow:
        if name not in self.groups:
            raise AcclimateError(f"there is no group {name}; create it with `acclimate train` or `acclimate push`")
        return self.groups[name]

    def find_spec(self, group: str) -> ModelSpec | None:
        """Return None if `group` does not exist or has no expert yet."""
        return row.spec if (row := self.groups.get(group)) else None

    def get_spec(self, group: str) -> ModelSpec:
        if not (spec := self.get_group(group).spec):
            raise AcclimateError(f"the group {group} has no expert yet; run `acclimate train`")
        return spec

    def save_group(self, group: GroupRow) -> None:
        with self._begin_transaction(group.name) as session:
            session.merge(group)

    def set_mode(self, group: str, mode: RolloutMode) -> None:
        with self._begin_transaction(group) as session:
            session.get_one(GroupRow, self.get_group(group).name).mode = mode

    def save_teacher(self, group: str, teacher: FittedTeacher) -> None:
        """Replace the teacher of `group`. The retention service later deletes the previous one's weights."""
        with self._begin_transaction(group) as session:
            session.get_one(GroupRow, group).teacher = teacher

    def get_history(self, group: str) -> list[ExpertRow]:
        """Return all retained experts of `group`, oldest first."""
        return self._history_by_group.get(group, [])

    def get_current_experts(self, group: str) -> dict[Domain, ExpertRow]:
        """Return each domain's newest expert that has been rolled out to the entire group."""
        return select_current_experts(self.get_history(group))

    def list_expert_choices(self, group: str, experts: Mapping[Domain, ExpertRow]) -> tuple[ExpertPreference, ...]:
        """Return each domain's best-scoring expert, unless an operator pushed the domain's nearest expert."""
        return tuple(
            ExpertPreference(domain=scores.domain, expert=scores.best)
            for scores in self.groups[group].domain_scores
            if scores.best and experts and not experts[sort_by_distance(scores.domain, experts)[0]].rollout.pushed
        )

    def select_serving_expert(self, group: str, domain: Domain) -> ExpertRow | None:
        """Return the expert that a device would select for `domain`."""
        rows = self.get_current_experts(group)
        preferences = self.list_expert_choices(group, rows)
        ranked_experts = rank_experts((row.expert for row in rows.values()), preferences, domain)
        return rows[ranked_experts[0].domain] if ranked_experts else None

    def find_expert(self, group: str, model: str | None, stages: Collection[str]) -> ExpertRow:
        """Return the newest expert in `stages` that matches `model`: a domain, a hash prefix, or None for any."""
        for row in reversed(self.get_history(self.get_group(group).name)):
            matches_hash = model and len(model) >= MIN_HASH_PREFIX_LENGTH and row.expert.hash.startswith(model)
            if row.rollout.stage in stages and (
                model is None or matches_hash or row.expert.domain == parse_domain(model)
            ):
                return row
        problem = "has no expert in use" if model is None else f"has no such expert in use: {model}"
        raise AcclimateError(f"the group {group} {problem}; `acclimate status` lists them")

    def save_domain_scores(self, group: str, new_scores: DomainScores) -> None:
        with self._begin_transaction(group) as session:
            row = session.get_one(GroupRow, group)
            other_scores = (scores for scores in row.domain_scores if scores.domain != new_scores.domain)
            row.domain_scores = tuple(sorted([*other_scores, new_scores], key=lambda scores: scores.domain))

    def record_result(self, attempt: AttemptRow | None, expert: ExpertRow | None = None) -> None:
        """Record a training `attempt` and start the rollout of `expert`, in one transaction."""
        groups = {record.group for record in (attempt, expert.rollout if expert else None) if record}
        with self._begin_transaction(*groups) as session:
            if attempt:
                session.add(attempt)
                old_attempt_ids = (
                    select(AttemptRow.id)
                    .where((AttemptRow.group == attempt.group) & (AttemptRow.domain == attempt.domain))
                    .order_by(AttemptRow.id.desc())
                    .offset(RETAINED_ATTEMPT_COUNT)
                )
                session.execute(delete(AttemptRow).where(AttemptRow.id.in_(old_attempt_ids)))
            if expert:
                session.add(expert)
                session.flush()
                self._write_rollout(session, expert.rollout.model_copy(update={"id": expert.id}))

    def update_rollout(self, rollout: Rollout) -> None:
        with self._begin_transaction(rollout.group) as session:
            self._write_rollout(session, rollout)

    def save_variant(self, row: VariantRow) -> None:
        """Save `row`, and delete the blobs that only its previous version used. Groups can share an expert."""
        with self._lock:
            previous_objects = self._collect_variant_objects()
            groups = {
                other.rollout.group for other in self.expert_rows.values() if other.expert.hash == row.expert_hash
            }
            with self._begin_transaction(*groups, variant_hashes=[row.expert_hash]) as session:
                session.merge(row)
            unused_objects = previous_objects - self._collect_used_objects()
        self._delete_objects(unused_objects)

    def _collect_variant_objects(self) -> set[tuple[str, str]]:
        variants = (row.variant for rows in self.variants.values() for row in rows.values())
        return {(MODELS, blob.sha256) for variant in variants for blob in variant.list_blobs()}

    def _collect_used_objects(self) -> set[tuple[str, str]]:
        stored_rows = (row for row in self.expert_rows.values() if row.is_stored)
        return self._collect_variant_objects().union(*map(_list_expert_objects, stored_rows))

    def _delete_objects(self, object_keys: Iterable[tuple[str, str]]) -> None:
        """Delete objects whose rows are gone. If this fails, the retention service later deletes them as orphans."""
        for directory, sha256 in object_keys:
            self._object_store.delete_object(directory, sha256)

    def list_attempts(self, group: str) -> list[AttemptRow]:
        with self._session_factory() as session:
            return list(session.scalars(select(AttemptRow).where(AttemptRow.group == group).order_by(AttemptRow.id)))

    def refit_taxonomy(
        self,
        group: str,
        embeddings_by_domain: Mapping[Domain, np.ndarray],
        invalidated_domains: Collection[Domain] = (),
    ) -> None:
        """Refit the taxonomy. Discard the old nodes of `invalidated_domains`, whose frames were corrected or erased."""
        with self._begin_transaction(group) as session:
            row = session.get_one(GroupRow, group)
            taxonomy = row.taxonomy
            version = max(taxonomy.version + 1 if taxonomy else 0, int(time.time()))
            taxonomy = taxonomy and taxonomy.model_copy(
                update={"nodes": tuple(node for node in taxonomy.nodes if node.domain not in invalidated_domains)}
            )
            row.taxonomy = fit_taxonomy(
                taxonomy, embeddings_by_domain, version, row.dimensions, row.embedding_model.sha256
            )

    def retire_old_experts(self, pinned_hashes: Collection[str]) -> None:
        """Delete all but the last RETAINED_EXPERT_COUNT experts of each group, domain, set of targets and stage.

        Active and pinned experts are exempt. A rolled-back expert loses its objects but keeps its row, which bans it.
        """
        with self._lock:
            rows_by_key: dict[tuple, list[ExpertRow]] = defaultdict(list)
            for row in self.expert_rows.values():
                rows_by_key[row.rollout.group, row.expert.domain, row.rollout.targets, row.rollout.stage].append(row)
            old_rows = [row for rows in rows_by_key.values() for row in rows[:-RETAINED_EXPERT_COUNT]]
            retired_rows = {
                row.id: row for row in old_rows if not row.rollout.is_active and row.expert.hash not in pinned_hashes
            }
            if not (rows_to_delete := [row for row in retired_rows.values() if row.is_stored]):
                return
            retained_rows = (row for row in self.expert_rows.values() if row.id not in retired_rows)
            required_objects = {object_key for row in retained_rows for object_key in _list_expert_objects(row)}
            deleted_hashes = {row.expert.hash for row in rows_to_delete} - {sha256 for _, sha256 in required_objects}
            previous_objects = self._collect_used_objects()
            groups = {row.rollout.group for row in rows_to_delete}
            with self._begin_transaction(*groups, variant_hashes=deleted_hashes) as session:
                session.execute(delete(VariantRow).where(VariantRow.expert_hash.in_(deleted_hashes)))
                for session_row in (session.get_one(ExpertRow, row.id) for row in rows_to_delete):
                    session_row.is_stored = False
                    if session_row.rollout.stage != "rolled-back":
                        session.delete(session_row)
            unused_objects = previous_objects - self._collect_used_objects()
        self._delete_objects(unused_objects)

    def _write_rollout(self, session: Session, rollout: Rollout) -> None:
        session.get_one(ExpertRow, rollout.id).rollout = rollout
        group = session.get_one(GroupRow, rollout.group)
        group.spec = group.spec or rollout.expert.bundle.spec
        if rollout.waves or not rollout.is_active:
            group.domain_scores = tuple(
                scores for scores in group.domain_scores if not is_ancestor(rollout.expert.domain, scores.domain)
            )

    @contextmanager
    def _begin_transaction(self, *groups: str, variant_hashes: Collection[str] = ()) -> Iterator[Session]:
        """Yield a session. After the commit, reload `groups` and the variants of the experts in `variant_hashes`."""
        with self._lock:
            with self._session_factory.begin() as session:
                yield session
            with self._session_factory() as session:
                if variant_hashes:
                    self._reload_variants(session, variant_hashes)
                for group in groups:
                    self._reload_group(session, group)
            self.revision += 1

    def _reload_group(self, session: Session, group: str) -> None:
        group_row = session.get_one(GroupRow, group)
        is_in_group = func.json_extract(ExpertRow.rollout, "$.group") == group
        history = list(session.scalars(select(ExpertRow).where(is_in_group).order_by(ExpertRow.id)))
        self._history_by_group = self._history_by_group | {group: history}
        all_rows = sorted(chain(*self._history_by_group.values()), key=lambda row: row.id)
        self.expert_rows = {row.id: row for row in all_rows}
        self.groups = self.groups | {group: group_row}
        self._group_revisions[group] += 1

    def _reload_variants(self, session: Session, expert_hashes: Collection[str]) -> None:
        variants = {digest: rows for digest, rows in self.variants.items() if digest not in expert_hashes}
        query = select(VariantRow).where(VariantRow.expert_hash.in_(expert_hashes)).order_by(VariantRow.accelerator)
        for row in session.scalars(query):
            variants.setdefault(row.expert_hash, {})[row.accelerator] = row
        self.variants = variants


def list_referenced_objects(session: Session) -> set[tuple[str, str]]:
    """Return the (directory, hash) of each model and checkpoint that the database references."""
    blobs = [blob for variant in session.scalars(select(VariantRow.variant)) for blob in variant.list_blobs()]
    blobs += session.scalars(select(GroupRow.embedding_model))
    stored_rows = session.scalars(select(ExpertRow).where(ExpertRow.is_stored))
    expert_objects = {object_key for row in stored_rows for object_key in _list_expert_objects(row)}
    teacher_objects = {
        (CHECKPOINTS, teacher.checkpoint) for teacher in session.scalars(select(GroupRow.teacher)) if teacher
    }
    return expert_objects | {(MODELS, blob.sha256) for blob in blobs} | teacher_objects


def _list_expert_objects(row: ExpertRow) -> list[tuple[str, str]]:
    checkpoints = [(CHECKPOINTS, row.checkpoint)] if row.checkpoint else []
    return [(MODELS, sha256) for sha256 in row.expert.bundle.list_blob_hashes()] + checkpoints

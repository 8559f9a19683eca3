"""Gives a domain of its own to a condition that the labeler cannot tell from the one in the user's frames."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from acclimate.inference.embeddings import EmbeddingRegion
from acclimate.inference.gate import has_enough_user_labels
from acclimate.inference.model_comparison import MIN_TEACHER_FRAMES
from cloud_hub.storage.frame_pool import FramePool, build_subtree_filter, stack_embeddings
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.tables import FrameRow
from schemas.domain import MAX_DIMENSIONS, ROOT, UNNAMED, Domain, is_ancestor, is_unnamed, list_ancestors
from schemas.outputs import USER_SOURCE


def split_unnamed_domain(pool: FramePool, registry: ModelRegistry, group: str, domain: Domain) -> Domain | None:
    """Move the batches of `domain` that look unlike the user's frames to its unnamed child, and return that child.

    Return None, and move nothing, if they have too few frames for the gate. Frames that look like the user's stay,
    because the user's labels decide which expert serves those. So do the frames of another branch, and of a
    descendant that has an expert.
    """
    rows = pool.list_frames(build_subtree_filter(group, domain))
    user_rows = [row for row in rows if row.source == USER_SOURCE]
    if not has_enough_user_labels(user_rows) or is_unnamed(domain) or len(domain) == MAX_DIMENSIONS:
        return None
    child = (*domain, UNNAMED)
    fixed_domains = {child, *(node for node in registry.get_current_experts(group) if len(node) > len(domain))}
    rows_by_batch = defaultdict(list)
    for row in rows:
        ancestors = list_ancestors(row.domain or ROOT)
        is_movable = ancestors[0][:1] == domain[:1] and fixed_domains.isdisjoint(ancestors)
        if row.device and is_movable and USER_SOURCE not in (row.source, row.labeler):
            rows_by_batch[row.batch_id].append(row)
    moved_rows = _select_new_condition(user_rows, rows_by_batch.values())
    if len(moved_rows) < MIN_TEACHER_FRAMES:
        return None
    pool.update_frames((row.id for row in moved_rows), domain=child)
    # Frames that are in `domain` only by their camera's report must not affect the taxonomy.
    assigned_rows = [row for row in moved_rows if is_ancestor(domain, row.assigned_domain or ROOT)]
    pool.update_frames((row.id for row in assigned_rows), assigned_domain=child)
    registry.refit_taxonomy(group, pool.load_embeddings(group), {row.assigned_domain or ROOT for row in assigned_rows})
    return child


def _select_new_condition(user_rows: Sequence[FrameRow], batches: Iterable[Sequence[FrameRow]]) -> list[FrameRow]:
    """Return the rows of the `batches` that do not match `user_rows`, and are nearer to the median of such batches.

    The median leaves out a few batches that differ from `user_rows` in another way, such as daylight at a new location.
    """
    region = EmbeddingRegion.from_embeddings(stack_embeddings(user_rows))
    batch_means = ((rows, stack_embeddings(rows).mean(0)) for rows in batches)
    if not (outliers := [(rows, mean) for rows, mean in batch_means if not region.contains_embedding(mean)]):
        return []
    median = np.median([mean for _, mean in outliers], 0)
    return [
        row
        for rows, mean in outliers
        if region.compute_distance(mean, median) < region.compute_distance(mean, np.array(region.mean))
        for row in rows
    ]

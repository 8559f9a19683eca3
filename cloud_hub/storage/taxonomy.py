"""Fits a group's taxonomy to the embeddings of the frames that have an assigned domain. This module does no I/O."""

from collections.abc import Mapping

import numpy as np

from acclimate.inference import embeddings
from schemas.domain import ROOT, Domain
from schemas.taxonomy import MAX_DOMAINS, Taxonomy, TaxonomyNode

MIN_FRAMES = 4
REFIT_GROWTH_FACTOR = 1.5


def is_outdated(taxonomy: Taxonomy | None, frame_counts: Mapping[Domain, int]) -> bool:
    """Return whether a domain is new or has grown by REFIT_GROWTH_FACTOR. Every device downloads each refit."""
    if not taxonomy or not taxonomy.version:
        return True
    fitted_counts = {node.domain: node.frames for node in taxonomy.nodes}
    return any(
        frame_count >= max(MIN_FRAMES, REFIT_GROWTH_FACTOR * fitted_counts.get(domain, 0))
        for domain, frame_count in frame_counts.items()
        if domain != ROOT
    )


def create_empty_taxonomy(dimensions: tuple[str, ...], embedding_model_hash: str) -> Taxonomy:
    """Return the taxonomy of a group without frames. No embedding matches it, so the devices raise alarms."""
    whitening = np.eye(embeddings.EMBEDDING_SIZE, dtype="<f4").tobytes()
    return Taxonomy(version=0, dimensions=dimensions, probe=embedding_model_hash, whitening=whitening, nodes=())


def fit_taxonomy(
    previous_taxonomy: Taxonomy | None,
    embeddings_by_domain: Mapping[Domain, np.ndarray],
    version: int,
    dimensions: tuple[str, ...],
    embedding_model_hash: str,
) -> Taxonomy:
    """Return a refitted taxonomy. A domain keeps its node from `previous_taxonomy` after its frames expire.

    Frames of the root domain contribute to the whitening only if no other domain has MIN_FRAMES frames.
    """
    if not embeddings_by_domain:
        return (
            previous_taxonomy.model_copy(update={"version": version})
            if previous_taxonomy and previous_taxonomy.nodes
            else create_empty_taxonomy(dimensions, embedding_model_hash)
        )
    usable_embeddings = {
        domain: rows for domain, rows in embeddings_by_domain.items() if domain != ROOT and len(rows) >= MIN_FRAMES
    }
    nodes = {node.domain: node for node in previous_taxonomy.nodes} if previous_taxonomy else {}
    for domain, rows in usable_embeddings.items():
        if domain not in nodes or REFIT_GROWTH_FACTOR * len(rows) >= nodes[domain].frames:
            mean_embedding = rows.mean(0, dtype=float).round(4)
            nodes[domain] = TaxonomyNode(domain=domain, frames=len(rows), signature=tuple(mean_embedding.tolist()))
    return Taxonomy(
        version=version,
        dimensions=dimensions,
        probe=embedding_model_hash,
        whitening=embeddings.fit_whitening(usable_embeddings or embeddings_by_domain).tobytes(),
        nodes=tuple(sorted(nodes.values(), key=lambda node: -node.frames)[:MAX_DOMAINS]),
    )

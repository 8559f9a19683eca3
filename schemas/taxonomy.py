"""A group's known domains and their mean embeddings."""

from typing import Annotated

from pydantic import Field, model_validator

from schemas.base import Count, Model, Name, Sha256, StoredModel
from schemas.domain import Domain

MAX_EMBEDDING_SIZE = 512
MAX_DOMAINS = 1024

Embedding = Annotated[tuple[float, ...], Field(min_length=1, max_length=MAX_EMBEDDING_SIZE)]


class TaxonomyNode(Model):
    """A domain. `signature` is the mean embedding of the frames that the hub assigned to it; `frames` counts them."""

    domain: Domain
    frames: Count
    signature: Embedding


class Taxonomy(StoredModel):
    """A group's domains. The nodes' paths define the tree. `probe` is the embedding model's hash.

    All domains share one covariance. `whitening` is its square whitening matrix (little-endian float32, row-major),
    scaled so that a typical frame is at a squared distance of 1 from its domain's mean.
    """

    file_name = "taxonomy.json"

    version: Count
    dimensions: Annotated[tuple[Name, ...], Field(fail_fast=True)]
    probe: Sha256
    whitening: bytes
    nodes: Annotated[tuple[TaxonomyNode, ...], Field(max_length=MAX_DOMAINS, fail_fast=True)]

    @property
    def embedding_size(self) -> int:
        return round((len(self.whitening) / 4) ** 0.5)

    def get_structure(self) -> tuple[str, set[Domain]]:
        """Return the embedding model's hash and the domains. Unlike the statistics, these rarely change."""
        return self.probe, {node.domain for node in self.nodes}

    @model_validator(mode="after")
    def _validate_sizes(self) -> "Taxonomy":
        if not self.whitening or 4 * self.embedding_size**2 != len(self.whitening):
            raise ValueError(f"whitening is not a square float32 matrix: it has {len(self.whitening):,} bytes")
        if any(len(node.signature) != self.embedding_size for node in self.nodes):
            raise ValueError(f"a node's signature differs from the whitening matrix's size of {self.embedding_size}")
        return self

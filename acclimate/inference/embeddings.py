"""128-dimensional frame embeddings, and the whitened distance between them."""

from collections.abc import Mapping

import cv2
import numpy as np

from acclimate.media.images import Image
from acclimate.runtimes import OnnxRuntime
from schemas.base import Model
from schemas.domain import ROOT, Domain, is_ancestor, is_unnamed
from schemas.taxonomy import Embedding, Taxonomy

INPUT_SIZE = (256, 144)
# Each block holds channel means, then channel standard deviations: of the first layer (illumination and color), and of
# stride 16 (texture and layout). The blocks are whitened separately and weighted equally. Otherwise the 96 scene values
# would dominate the 32 illumination values, which are what separates night from day.
ILLUMINATION_BLOCK = slice(0, 32)
SCENE_BLOCK = slice(32, 128)
BLOCKS = ILLUMINATION_BLOCK, SCENE_BLOCK
EMBEDDING_SIZE = SCENE_BLOCK.stop
DOMAIN_RADIUS = 2.5  # A squared whitened distance. A typical frame is at 1 from its domain's mean.
MIN_SHRINKAGE = 0.1
# Frames from one fixed camera have almost no variance. These lower bounds keep a small change, such as a passing
# cloud, from being measured as a different domain.
MIN_RELATIVE_STD = 0.08
MIN_SCALE = 0.3


class EmbeddingModel:
    def __init__(self, graph: bytes) -> None:
        self._runtime = OnnxRuntime(graph, threads=1)

    def __call__(self, image: Image) -> np.ndarray:
        # INTER_AREA by an integer factor is several times faster than INTER_AREA directly to INPUT_SIZE.
        double_size_image = cv2.resize(image, (2 * INPUT_SIZE[0], 2 * INPUT_SIZE[1]))
        return self._runtime(cv2.resize(double_size_image, INPUT_SIZE, interpolation=cv2.INTER_AREA))[0][0]


def fit_whitening(embeddings_by_domain: Mapping[Domain, np.ndarray]) -> np.ndarray:
    """Return the block-diagonal matrix that whitens the within-domain covariance."""
    all_embeddings = np.concatenate(list(embeddings_by_domain.values()))
    centered_embeddings = [embeddings - embeddings.mean(0) for embeddings in embeddings_by_domain.values()]
    all_residuals = np.concatenate(centered_embeddings).astype(float)
    whitening = np.zeros((EMBEDDING_SIZE, EMBEDDING_SIZE))
    for block in BLOCKS:
        residuals = all_residuals[:, block]
        block_size = block.stop - block.start
        covariance = residuals.T @ residuals / len(residuals)
        shrinkage = max(MIN_SHRINKAGE, block_size / (block_size + len(residuals)))
        channel_stds = np.tile(all_embeddings[:, block][:, block_size // 2 :].mean(0), 2)
        min_variances = (MIN_RELATIVE_STD * np.maximum(channel_stds, 0.1 * channel_stds.mean() + 1e-3)) ** 2
        diagonal = np.maximum(shrinkage * covariance.diagonal(), min_variances)
        covariance = (1 - shrinkage) * covariance + np.diag(diagonal)
        block_whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        scale = max(MIN_SCALE, float(((residuals @ block_whitening) ** 2).mean()))
        whitening[block, block] = block_whitening / np.sqrt(scale * block_size * len(BLOCKS))
    return whitening.astype("<f4")


class EmbeddingRegion(Model):
    """The embeddings within DOMAIN_RADIUS of the mean of some frames, whitened by those frames' own covariance."""

    mean: Embedding
    whitening: bytes

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray) -> "EmbeddingRegion":
        return cls(mean=embeddings.mean(0).tolist(), whitening=fit_whitening({ROOT: embeddings}).tobytes())

    def contains_embedding(self, embedding: np.ndarray) -> bool:
        return self.compute_distance(embedding, np.array(self.mean)) < DOMAIN_RADIUS

    def compute_distance(self, embedding: np.ndarray, other_embedding: np.ndarray) -> float:
        whitening = np.frombuffer(self.whitening, "<f4").reshape(len(self.mean), -1)
        return float((((embedding - other_embedding).astype(np.float32) @ whitening) ** 2).sum())


def get_whitening_matrix(taxonomy: Taxonomy) -> np.ndarray:
    return np.frombuffer(taxonomy.whitening, "<f4").reshape(taxonomy.embedding_size, taxonomy.embedding_size)


def find_nearest_domain(taxonomy: Taxonomy, embedding: np.ndarray) -> Domain | None:
    """Return the domain nearest to `embedding`, or None if none is within DOMAIN_RADIUS."""
    offsets = np.array([node.signature for node in taxonomy.nodes]) - embedding
    distances = ((offsets @ get_whitening_matrix(taxonomy)) ** 2).sum(1)
    return taxonomy.nodes[distances.argmin()].domain if distances.min() < DOMAIN_RADIUS else None


def refine_domain(taxonomy: Taxonomy, embedding: np.ndarray, domain: Domain) -> Domain:
    """Return the unnamed domain that is nearest to `embedding`, if there is one, or else the labeler's `domain`.

    An unnamed domain never overrules the labeler's choice of a branch.
    """
    candidates = {
        node.domain for node in taxonomy.nodes if is_unnamed(node.domain) and is_ancestor(domain[:1], node.domain)
    }
    nearest_domain = find_nearest_domain(taxonomy, embedding) if candidates else None
    return nearest_domain if nearest_domain and nearest_domain in candidates else domain

"""A uniform reservoir sample of the embeddings computed since startup, for federated clustering of domains."""

import random

import numpy as np

RESERVOIR_SIZE = 2048


class EmbeddingReservoir:
    def __init__(self) -> None:
        self.embeddings: list[np.ndarray] = []
        self._seen_count = 0

    def add_embedding(self, embedding: np.ndarray) -> None:
        self._seen_count += 1
        if len(self.embeddings) < RESERVOIR_SIZE:
            self.embeddings.append(embedding)
        elif (index := random.randrange(self._seen_count)) < RESERVOIR_SIZE:
            self.embeddings[index] = embedding

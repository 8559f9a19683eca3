"""A labeler that selects among the configured dimension values by image-text similarity."""

from collections.abc import Collection, Sequence
from itertools import takewhile

import numpy as np
import torch
from torch.nn import functional as F
from transformers import AutoModel, AutoProcessor

from acclimate.errors import AcclimateError
from acclimate.media.images import Image
from acclimate.training.precision import select_device, use_mixed_precision
from cloud_hub.labeling import MIN_AGREEMENT_FRACTION
from cloud_hub.labeling.pretrained import load_pretrained
from schemas.domain import Dimension, Domain


def select_value(logits: np.ndarray, dimension: Dimension) -> str | None:
    """Return the value that leads by `dimension.margin` and on most frames, if any. `logits` is (frames, values)."""
    mean_logits = logits.mean(0)
    second_index, best_index = np.argsort(mean_logits)[-2:]
    is_confident = (
        mean_logits[best_index] - mean_logits[second_index] >= dimension.margin
        and (logits.argmax(1) == best_index).mean() >= MIN_AGREEMENT_FRACTION
    )
    return list(dimension.values)[best_index] if is_confident else None


def select_domain(logits: Sequence[np.ndarray], dimensions: Sequence[Dimension]) -> Domain:
    """Select a value for each dimension in order, and stop at the first dimension without a confident value."""
    return tuple(map(str, takewhile(bool, map(select_value, logits, dimensions))))


class SiglipLabeler:
    def __init__(self, model_name: str) -> None:
        self._device = select_device()
        self._model = load_pretrained(AutoModel, model_name, "labeler").to(self._device).eval()
        if not hasattr(self._model, "logit_scale"):
            raise AcclimateError(f"invalid labeler {model_name!r}: expected an image-text model such as SigLIP")
        self._processor = load_pretrained(AutoProcessor, model_name, "labeler")
        self._text_embeddings: dict[tuple[str, ...], torch.Tensor] = {}

    def classify_domain(
        self, frames: Sequence[Image], dimensions: Sequence[Dimension], existing_domains: Collection[Domain]
    ) -> Domain:
        return select_domain(self.compute_logits(frames, dimensions), dimensions)

    @torch.inference_mode()
    def compute_logits(self, frames: Sequence[Image], dimensions: Sequence[Dimension]) -> list[np.ndarray]:
        """Return an array of shape (frames, values) for each dimension."""
        rgb_images = [frame[..., ::-1].copy() for frame in frames]
        inputs = self._processor(images=rgb_images, return_tensors="pt", input_data_format="channels_last")
        with use_mixed_precision(self._device):
            image_features = self._model.get_image_features(**inputs.to(self._device)).pooler_output
        image_features = F.normalize(image_features.float()) * self._model.logit_scale.exp()
        dimension_logits = (
            [(image_features @ self._embed_prompts(tuple(prompts)).T).amax(1) for prompts in dimension.values.values()]
            for dimension in dimensions
        )
        return [torch.stack(value_logits, 1).cpu().numpy() for value_logits in dimension_logits]

    def _embed_prompts(self, prompts: tuple[str, ...]) -> torch.Tensor:
        if prompts not in self._text_embeddings:
            # SigLIP was trained on text padded to 64 tokens, and takes the embedding from the last token.
            tokens = self._processor(
                text=list(prompts), padding="max_length", max_length=64, truncation=True, return_tensors="pt"
            )
            text_features = self._model.get_text_features(**tokens.to(self._device)).pooler_output
            self._text_embeddings[prompts] = F.normalize(text_features)
        return self._text_embeddings[prompts]

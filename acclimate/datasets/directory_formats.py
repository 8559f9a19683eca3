"""Readers for directory-based labels: one directory per class, or parallel image and mask directories."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

from acclimate.datasets.dataset import Dataset, DatasetItem, check_aspect_ratio
from acclimate.errors import AcclimateError
from acclimate.media import images
from acclimate.media.video import find_files
from acclimate.tasks.segment import encode_mask
from acclimate.utils.file_readers import normalize_whitespace, read_bytes, read_class_list
from schemas.outputs import UNLABELED_INDEX, Classification, Mask


@dataclass(frozen=True)
class ClassLabel:
    class_name: str

    def to_output(self, size: tuple[int, int], classes: Sequence[str]) -> Classification:
        return Classification(names=[self.class_name], scores=[1]) if self.class_name in classes else Classification()


@dataclass(frozen=True)
class MaskFile:
    path: Path
    class_names: Sequence[str]

    def to_output(self, size: tuple[int, int], classes: Sequence[str]) -> Mask:
        data = read_bytes(self.path, images.MAX_BYTES)
        try:
            with images.open_image(data) as mask_image:
                ImageOps.exif_transpose(mask_image, in_place=True)
                scale = min(1, images.MAX_FRAME_SIDE / max(mask_image.size))
                width, height = (max(1, round(side * scale)) for side in mask_image.size)
                indices = np.asarray(mask_image.resize((width, height), Pillow.Resampling.NEAREST))
        except AcclimateError as error:
            raise AcclimateError(f"invalid mask {self.path}: {error}") from None
        check_aspect_ratio(size, mask_image.size)
        if indices.ndim == 3:
            if mask_image.mode != "LA" and (indices[..., :3] != indices[..., :1]).any():
                raise AcclimateError(
                    f"the mask {self.path} is a color image: expected class indices, in grayscale or with a palette"
                )
            indices = indices[..., 0]
        # Datasets mark unlabeled pixels with 255, or with the index after their last class.
        class_count = len(self.class_names)
        if invalid_indices := {*np.unique(indices).tolist()} - {*range(class_count + 1), UNLABELED_INDEX}:
            raise AcclimateError(
                f"invalid class index: the mask {self.path} holds {min(invalid_indices)}, "
                f"but there are only {class_count} classes"
            )
        return encode_mask(indices.astype(np.int32), [name if name in classes else None for name in self.class_names])


def read_class_directories(directory: Path, _: Sequence[str]) -> Dataset | None:
    """Label each image with the name of its parent directory. Return None if there are fewer than two classes."""
    image_paths = find_files(directory, images.IMAGE_SUFFIXES)
    class_names = sorted({normalize_whitespace(path.parent.name) for path in image_paths if path.parent != directory})
    if len(class_names) < 2:
        return None
    if unlabeled_path := next((path for path in image_paths if path.parent == directory), None):
        raise AcclimateError(f"{unlabeled_path} is not in a class directory")
    # Interleave the directories, so that a small class does not end up entirely in the held-out set.
    image_counts = Counter(path.parent for path in image_paths)
    relative_positions = {
        path: index / image_counts[parent]
        for parent, sibling_paths in groupby(image_paths, lambda path: path.parent)
        for index, path in enumerate(sibling_paths)
    }
    image_paths.sort(key=lambda path: relative_positions[path])
    items = [DatasetItem(path, ClassLabel(normalize_whitespace(path.parent.name))) for path in image_paths]
    return Dataset(items, tuple(class_names))


def read_mask_directory(directory: Path, class_names: Sequence[str]) -> Dataset | None:
    """Pair each file in `images` with the PNG of the same stem in `masks`. Return None if `masks` does not exist."""
    entries = {path.name.casefold(): path for path in directory.iterdir()}
    if "masks" not in entries:
        return None
    if "classes.txt" in entries:
        class_names = read_class_list(entries["classes.txt"])
    if not 0 < len(class_names) < UNLABELED_INDEX or "images" not in entries:
        raise AcclimateError(
            f"{directory} requires an images directory, and 1 to 254 classes in index order in classes.txt or --classes"
        )

    def index_by_stem(root: Path, suffixes: frozenset[str]) -> dict[Path, Path]:
        return {path.relative_to(root).with_suffix(""): path for path in find_files(root, suffixes)}

    image_paths = index_by_stem(entries["images"], images.IMAGE_SUFFIXES)
    mask_paths = index_by_stem(entries["masks"], frozenset({".png"}))
    if unmatched_path := next((path for stem, path in image_paths.items() if stem not in mask_paths), None):
        raise AcclimateError(f"{unmatched_path} has no PNG mask of the same name in {entries['masks']}")
    items = [DatasetItem(path, MaskFile(mask_paths[stem], class_names)) for stem, path in image_paths.items()]
    return Dataset(items, tuple(dict.fromkeys(class_names)))

"""Matches the class names of one model to those of another."""

from collections.abc import Mapping, Sequence

# Data sets use different names for the same class.
SYNONYMS = {"bike": "bicycle", "motor": "motorcycle", "motorbike": "motorcycle", "pedestrian": "person"}


def match_classes(
    source_classes: Sequence[str], target_classes: Sequence[str], explicit_mapping: Mapping[str, str]
) -> dict[str, str]:
    """Map each source class that has a match to its target class. If `target_classes` is empty, all of them match."""

    def normalize_name(name: str) -> str:
        name = name.casefold().replace("_", " ").replace("-", " ")
        return SYNONYMS.get(name, name)

    target_classes = target_classes or [explicit_mapping.get(name, name) for name in source_classes]
    # Exact names take precedence, so two target classes that are synonyms stay distinct.
    targets = {normalize_name(name): name for name in target_classes} | {name: name for name in target_classes}
    lookup_names = {name: explicit_mapping.get(name, name) for name in source_classes}
    return {
        source_class: target_class
        for source_class, lookup_name in lookup_names.items()
        if (target_class := targets.get(lookup_name) or targets.get(normalize_name(lookup_name)))
    }

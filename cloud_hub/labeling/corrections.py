"""Validates operators' corrections of domains and labels, and applies them to the frame pool."""

from collections.abc import Sequence

from acclimate.errors import AcclimateError
from cloud_hub.storage.frame_pool import FramePool, build_subtree_filter
from cloud_hub.storage.model_registry import ModelRegistry
from schemas.api import Correction
from schemas.domain import INFRARED, UNNAMED, Dimension, Domain, format_domain
from schemas.outputs import USER_SOURCE


def validate_domain(dimensions: Sequence[Dimension], domain: Domain) -> Domain:
    """Return `domain` in canonical case. Raise AcclimateError if a value is not in `dimensions`.

    Without this check, a typo would create a domain that matches no camera.
    """
    if domain and domain[-1].casefold() == UNNAMED:
        return *_validate_named_domain(dimensions, domain[:-1]), UNNAMED
    return _validate_named_domain(dimensions, domain)


def _validate_named_domain(dimensions: Sequence[Dimension], domain: Domain) -> Domain:
    if len(domain) > len(dimensions):
        dimension_names = "/".join(dimension.name for dimension in dimensions)
        raise AcclimateError(f"invalid domain {format_domain(domain)}: it has more levels than {dimension_names}")
    if format_domain(domain).casefold() == format_domain(INFRARED):
        return INFRARED
    canonical_values = []
    for value, dimension in zip(domain, dimensions, strict=False):
        allowed_values = {allowed_value.casefold(): allowed_value for allowed_value in dimension.values}
        if allowed_values and value.casefold() not in allowed_values:
            raise AcclimateError(f"invalid {dimension.name} {value!r}: expected one of {', '.join(dimension.values)}")
        canonical_values.append(allowed_values.get(value.casefold(), value.casefold()))
    return tuple(canonical_values)


def apply_corrections(
    pool: FramePool,
    registry: ModelRegistry,
    dimensions: Sequence[Dimension],
    group: str,
    corrections: Sequence[Correction],
) -> dict[str, int]:
    """Validate all `corrections` before applying any. Return the number of corrected labels and domains."""
    classes = set(registry.get_spec(group).classes)
    rows_by_hash = {row.sha256: row for row in pool.list_frames(build_subtree_filter(group, ()))}
    changes: dict[int, dict[str, object]] = {}
    misassigned_domains: set[Domain] = set()
    for correction in corrections:
        if not (row := rows_by_hash.get(correction.sha256)):
            raise AcclimateError(f"the group {group} has no frame {correction.sha256}")
        if correction.annotation:
            if unknown_classes := {*correction.annotation.output.names, *correction.annotation.known} - classes:
                raise AcclimateError(f"the group {group} has no class {min(unknown_classes)!r}")
            ground_truth = correction.annotation.model_copy(update={"source": USER_SOURCE, "soft_labels": None})
            changes.setdefault(row.id, {}).update(annotation=ground_truth, source=USER_SOURCE)
        if correction.domain is not None:
            domain = validate_domain(dimensions, correction.domain)
            changes.setdefault(row.id, {}).update(domain=domain, assigned_domain=domain, labeler=USER_SOURCE)
            misassigned_domains.add(row.assigned_domain or ())
    pool.apply_corrections(changes)
    if misassigned_domains:
        registry.refit_taxonomy(group, pool.load_embeddings(group), misassigned_domains)
    return {
        result_key: sum(column in change for change in changes.values())
        for result_key, column in (("labels", "source"), ("domains", "domain"))
    }

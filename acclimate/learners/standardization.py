"""Derives one feature standardization and one class list from device summaries, of which some may be false."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.learners.tables import Table
from schemas.federation import MAX_DEVICE_CLASSES, MAX_JOB_CLASSES, MAX_VALUE, DataSummary, FeatureSchema

MAX_Z_SCORE = 8.0
# These three limits are multiples of the median over the devices.
MAX_ROW_COUNT_RATIO = 2
MAX_DEVIATION_RATIO = 4  # A mean or standard deviation is clipped at this limit.
OUTLIER_DEVIATION_RATIO = 100  # Above this limit, it is ignored.


def compute_row_limit(row_counts: Sequence[int]) -> int:
    """Return the value at which a device's reported row count is capped."""
    return MAX_ROW_COUNT_RATIO * median_low(row_counts)


def summarize_table(table: Table) -> DataSummary:
    classes = {name.casefold(): name for name in sorted(set(table.labels), reverse=True)}
    if len(classes) > MAX_DEVICE_CLASSES:
        raise AcclimateError(f"the label column has {len(classes):,} classes, over the limit of {MAX_DEVICE_CLASSES}")
    return DataSummary(
        rows=len(table.values),
        features=table.features,
        means=table.values.mean(0, float).tolist(),
        spreads=table.values.std(0, float).tolist(),
        classes=tuple(classes.values()),
    )


def build_feature_schema(summaries: Sequence[DataSummary]) -> FeatureSchema:
    """Select the most common feature set, and pool its means and standard deviations, clipped around their medians."""
    features = Counter(tuple(sorted(summary.features)) for summary in summaries).most_common(1)[0][0]
    if not features:
        raise AcclimateError("cannot build the feature schema: the devices' data has no features")
    matching_summaries = [summary for summary in summaries if tuple(sorted(summary.features)) == features]
    device_stats = [
        np.array([summary.means, summary.spreads])[:, _find_column_indices(summary.features, features)]
        for summary in matching_summaries
    ]
    means, stds = np.stack(device_stats, 1)
    row_counts = [summary.rows for summary in matching_summaries]

    median_mean = np.median(means, 0)
    deviations = np.hypot(stds, means - median_mean)  # The RMS distance of each device's values from `median_mean`.
    median_deviation = np.median(deviations, 0)
    is_inlier = deviations <= OUTLIER_DEVIATION_RATIO * median_deviation
    weights = np.minimum(row_counts, compute_row_limit(row_counts))[:, None] * is_inlier
    max_deviation = MAX_DEVIATION_RATIO * median_deviation
    means = means.clip(median_mean - max_deviation, median_mean + max_deviation)
    stds = np.minimum(stds, max_deviation)

    pooled_mean = np.average(means, 0, weights).clip(-MAX_VALUE, MAX_VALUE)
    pooled_std = np.sqrt(np.average(stds**2 + (means - pooled_mean) ** 2, 0, weights))
    # A constant column gets a standard deviation of 1.
    pooled_std = np.where(pooled_std > 1e-9 * np.abs(pooled_mean) + 1e-30, pooled_std.clip(max=MAX_VALUE), 1)
    return FeatureSchema(
        features=features,
        means=pooled_mean.tolist(),
        spreads=pooled_std.tolist(),
        classes=_merge_classes(matching_summaries),
    )


def _merge_classes(summaries: Sequence[DataSummary]) -> tuple[str, ...]:
    """Return the sorted class names. Names that differ only in case become one class, with the most common spelling."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(name for summary in summaries for name in dict.fromkeys(summary.classes)).most_common():
        spellings.setdefault(name.casefold(), name)
    return tuple(sorted(list(spellings.values())[:MAX_JOB_CLASSES], key=str.casefold))


def validate_features(features: Sequence[str], feature_schema: FeatureSchema) -> None:
    if missing_features := sorted(set(feature_schema.features) - set(features)):
        suffix = f" and {len(missing_features) - 3} more" if missing_features[3:] else ""
        raise AcclimateError(f"the table lacks the job's columns {', '.join(missing_features[:3])}{suffix}")


def standardize_table(table: Table, feature_schema: FeatureSchema, max_z_score: float = MAX_Z_SCORE) -> np.ndarray:
    """Return the z-scores of `table`, clipped to ±`max_z_score`, in the column order of `feature_schema`."""
    validate_features(table.features, feature_schema)
    values = table.values[:, _find_column_indices(table.features, feature_schema.features)]
    z_scores = (values - feature_schema.means) / feature_schema.spreads
    return np.ascontiguousarray(z_scores.clip(-max_z_score, max_z_score), np.float32)


def _find_column_indices(features: Sequence[str], selected_features: Sequence[str]) -> list[int]:
    index_by_name = {name: index for index, name in enumerate(features)}
    return [index_by_name[name] for name in selected_features]

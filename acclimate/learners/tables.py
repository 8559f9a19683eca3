"""Numeric tables of a device's local data, built from a CSV file or from embeddings."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import ConfigDict

from acclimate.errors import AcclimateError
from acclimate.utils.csv_reader import CsvTable, normalize_column_name, read_csv
from schemas.base import Model, Text, to_single_line
from schemas.federation import MAX_FEATURES, MAX_VALUE

LIMIT_MULTIPLIER = 4  # A table may be this many times as large as other CSV files.
NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[+-]?(?=[{decimal_mark}]?\d)([1-9]\d{{0,2}}([{thousands_separator} '\u2019]\d{{3}})+|\d*)"
        rf"([{decimal_mark}]\d*)?([eE][+-]?\d+)?"
    )
    for decimal_mark, thousands_separator in (".,", ",.")
}
NUMERIC_NAME_PATTERN = re.compile(r"[_+]?[\d.,][\d.,_+e]*")  # `normalize_column_name` replaces a minus sign with _.


@dataclass(frozen=True)
class Table:
    """Numeric rows. `values` has a column for each name in `features`. `labels` has each row's class, or is empty."""

    features: tuple[str, ...]
    values: np.ndarray
    labels: Sequence[str] = ()


class TableOptions(Model):
    """Options for reading a CSV table.

    Attributes:
        ignore: The names of the columns that are not features.
        decimal: The decimal mark. It applies only to a file whose numbers are valid with either mark.
    """

    model_config = ConfigDict(extra="forbid")

    ignore: tuple[Text, ...] = ()
    decimal: Literal[".", ","] | None = None


def build_embedding_table(embeddings: np.ndarray) -> Table:
    if embeddings.ndim != 2 or not embeddings.size or not np.isfinite(embeddings).all():
        raise AcclimateError(f"invalid embeddings of shape {embeddings.shape}: expected a non-empty, finite 2D array")
    return Table(tuple(f"s{index:03}" for index in range(embeddings.shape[1])), embeddings)


def read(path: Path, options: TableOptions, label: str | None = None) -> Table:
    """Read a CSV file as a table. Every column is a feature, except `label` and those in `options.ignore`.

    Args:
        path: A UTF-8 CSV file with a header row.
        options: The columns to ignore, and the decimal mark for a file in which it is ambiguous.
        label: The name of the column that holds each row's class, or None for an unlabeled table.

    Returns:
        The table. Its feature names are in lower case, with `_` for spaces and dashes.

    Raises:
        AcclimateError: If the file is unreadable or over a size limit, has no header, rows or features, or has an
            invalid cell.
    """
    label = label and normalize_column_name(label)
    csv_table = _read_csv_table(path, label)
    column_names = [to_single_line(normalize_column_name(cell)) for cell in csv_table.header]
    excluded_names = {label, *map(normalize_column_name, options.ignore)}
    feature_indices = [index for index, name in enumerate(column_names) if name not in excluded_names]
    if not csv_table.rows:
        raise AcclimateError(f"{path} has no rows after its header")
    if not 1 <= len(feature_indices) <= MAX_FEATURES:
        raise AcclimateError(f"{path} has {len(feature_indices)} feature columns: expected 1 to {MAX_FEATURES}")
    values = _parse_values(path, csv_table, feature_indices, options.decimal)
    labels = []
    for line_number, row in csv_table.rows if label else ():
        if not (cell := row[column_names.index(label or "")]):
            raise AcclimateError(f"{path}, line {line_number}: {label} is empty")
        labels.append(cell)
    # The labels "1", "1.0" and "1,0" are the same class.
    class_by_label = {cell: to_single_line(re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)) for cell in set(labels)}
    features = tuple(column_names[index] for index in feature_indices)
    return Table(features, values, [class_by_label[cell] for cell in labels])


def _read_csv_table(path: Path, label: str | None) -> CsvTable:
    if label:
        return read_csv(path, lambda cells: label in cells, f"a column called {label}", LIMIT_MULTIPLIER)
    # Without a label to search for, the header is the row with the most names and no number. A title row has fewer
    # names. The first pass only counts the names in each candidate row.
    name_counts = [1]

    def record_name_count(cells: Sequence[str]) -> bool:
        name_counts.append(_count_names(cells))
        return False

    with suppress(AcclimateError):
        read_csv(path, record_name_count, "", LIMIT_MULTIPLIER)
    return read_csv(
        path, lambda cells: _count_names(cells) == max(name_counts), "a name for each column", LIMIT_MULTIPLIER
    )


def _count_names(cells: Sequence[str]) -> int:
    """Return the number of non-empty cells, or 0 if any cell is numeric."""
    return 0 if any(map(NUMERIC_NAME_PATTERN.fullmatch, cells)) else sum(map(bool, cells))


def _parse_values(
    path: Path, csv_table: CsvTable, feature_indices: Sequence[int], decimal_mark: str | None
) -> np.ndarray:
    """Parse the feature cells as numbers, with the same decimal mark for the entire file."""

    def build_cell_error(invalid_cells: Collection[str], reason: str) -> AcclimateError:
        line_number, cell, column_name = next(
            (line_number, row[index], csv_table.header[index])
            for line_number, row in csv_table.rows
            for index in feature_indices
            if row[index] in invalid_cells
        )
        return AcclimateError(f"{path}, line {line_number}: {cell[:40]!r} under {column_name[:40]!r} {reason}")

    cells = {row[index] for _, row in csv_table.rows for index in feature_indices}
    point_values, comma_values = ({cell: _parse_number(cell, mark) for cell in cells} for mark in ".,")
    point_failures, comma_failures = (
        {cell for cell in cells if parsed_values[cell] is None} for parsed_values in (point_values, comma_values)
    )
    if non_numeric_cells := point_failures & comma_failures:
        raise build_cell_error(
            non_numeric_cells, "is not a number; correct it, or add the column to the option `ignore`"
        )
    if point_failures and comma_failures:
        minority_cells = min(point_failures, comma_failures, key=len)
        raise build_cell_error(minority_cells, "has another decimal mark than the rest of the file")
    if not (point_failures or comma_failures or decimal_mark) and point_values != comma_values:
        ambiguous_cells = {cell for cell in cells if point_values[cell] != comma_values[cell]}
        raise build_cell_error(ambiguous_cells, "can be read two ways; set the option `decimal` to . or ,")
    values = comma_values if point_failures or (decimal_mark == "," and not comma_failures) else point_values
    if out_of_range_cells := {cell for cell, value in values.items() if abs(value or 0) > MAX_VALUE / 2}:
        raise build_cell_error(out_of_range_cells, f"is too large: the maximum magnitude is {MAX_VALUE / 2:g}")
    return np.array([[values[row[index]] for index in feature_indices] for _, row in csv_table.rows])


def _parse_number(cell: str, decimal_mark: str) -> float | None:
    cell = cell.replace("\u2212", "-")
    if not NUMBER_PATTERNS[decimal_mark].fullmatch(cell):
        return None
    return float(re.sub(rf"[^\deE+{decimal_mark}-]", "", cell).replace(",", "."))

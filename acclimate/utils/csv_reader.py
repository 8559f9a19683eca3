"""Read CSV files that spreadsheets export, with any common separator, title rows above the header and empty rows."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from acclimate.errors import AcclimateError
from acclimate.utils.file_readers import read_text

MAX_FILE_BYTES = 2**24
MAX_LINES = 2**20  # The row limit of common spreadsheet programs.
MAX_CELLS = 2_000_000
MAX_COLUMNS = 256
MAX_ROW_CELLS = 16_384  # Includes empty cells, of which a spreadsheet program can export this many per row.
SEPARATORS = ",;\t|"
MAX_HEADER_LINES = 30


@dataclass(frozen=True)
class CsvTable:
    """Each item of `rows` is a line number and one cell for each column of `header`."""

    header: list[str]
    rows: list[tuple[int, list[str]]]


def normalize_column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().casefold())


def read_csv(
    path: Path, is_header: Callable[[Sequence[str]], bool], header_description: str, limit_multiplier: int = 1
) -> CsvTable:
    """Read the table that starts at the first row for which `is_header` is true.

    `is_header` receives a row's cells after `normalize_column_name`. `header_description` describes the expected header
    in the error message. `limit_multiplier` scales the limits on bytes, columns and cells.
    """
    text = read_text(path, limit_multiplier * MAX_FILE_BYTES)
    try:
        header_candidates = []
        for separator in SEPARATORS:
            leading_rows = enumerate(islice(_iterate_rows(text, separator, strict=False), MAX_HEADER_LINES))
            header_candidates += [
                (-len(row), row_index, separator)
                for row_index, (_, row) in leading_rows
                if is_header([*map(normalize_column_name, row)])
            ][:1]
        if not header_candidates:
            raise AcclimateError(f"{path} has no header row with {header_description}")
        _, header_index, separator = min(header_candidates)  # Use the separator that yields the most columns.
        rows = islice(_iterate_rows(text, separator, strict=True), header_index, None)
        return _build_table(path, rows, separator, limit_multiplier)
    except csv.Error as error:
        raise AcclimateError(f"{path} is not a readable CSV file: {error}") from None


def _iterate_rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t", strict=strict)
    for row in reader:
        if len(row) > MAX_ROW_CELLS:
            raise csv.Error(f"line {reader.line_num} is over the limit of {MAX_ROW_CELLS:,} cells")
        yield reader.line_num, [" ".join(cell.split()) for cell in row]


def _build_table(path: Path, rows: Iterator[tuple[int, list[str]]], separator: str, limit_multiplier: int) -> CsvTable:
    """Use the first of `rows` as the header. Drop unnamed columns, empty rows and repeats of the header."""
    _, header = next(rows)
    column_names = [normalize_column_name(cell) for cell in header]
    named_indices = [index for index, name in enumerate(column_names) if name]
    max_columns = limit_multiplier * MAX_COLUMNS
    max_cells = limit_multiplier * MAX_CELLS
    if len(named_indices) > max_columns:
        raise AcclimateError(f"{path} is over the limit of {max_columns:,} columns")
    if duplicate_name := next((name for name in column_names if name and column_names.count(name) > 1), None):
        raise AcclimateError(f"{path} has two columns called {duplicate_name!r}")
    data_rows: list[tuple[int, list[str]]] = []
    for line_number, row in rows:
        if any(row[len(header) :]):
            raise AcclimateError(
                f"{path}, line {line_number}: it has more cells than the header; quote cells that contain {separator!r}"
            )
        if any(row) and row != header:
            data_rows.append((line_number, [row[index] if index < len(row) else "" for index in named_indices]))
        if line_number > MAX_LINES or len(data_rows) * len(named_indices) > max_cells:
            raise AcclimateError(f"{path} is over the limit of {MAX_LINES:,} lines or {max_cells:,} cells")
    return CsvTable([header[index] for index in named_indices], data_rows)

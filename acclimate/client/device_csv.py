"""Read a CSV file of devices to provision."""

import difflib
import logging
import re
from pathlib import Path
from typing import Any

from acclimate.config.remote_settings import REMOTE_SETTING_KEYS, validate_changes
from acclimate.errors import AcclimateError
from acclimate.utils.csv_reader import normalize_column_name, read_csv
from acclimate.utils.validation import DEFAULT_CAMERA, validate_fields, validate_name
from schemas.provisioning import MAX_NAMES, DeviceConfig

log = logging.getLogger(__name__)
FIELD_BY_COLUMN = {
    **dict.fromkeys(("name", "device", "device_name"), "name"),
    **dict.fromkeys(("tags", "tag"), "tags"),
    **dict.fromkeys(("source", "camera"), "source"),
    **{name: name for name in ("group", "hardware", *REMOTE_SETTING_KEYS)},
}


def read_devices(path: Path) -> list[DeviceConfig]:
    table = read_csv(path, lambda cells: "name" in map(FIELD_BY_COLUMN.get, cells), "a column called name")
    if len(table.rows) > MAX_NAMES:
        raise AcclimateError(f"{path} is over the limit of {MAX_NAMES:,} devices")
    field_names = [_resolve_column(path, header_cell) for header_cell in table.header]
    if duplicate_field := next((name for name in field_names if name and field_names.count(name) > 1), None):
        raise AcclimateError(f"{path} has two columns for the field {duplicate_field}")
    devices = []
    line_by_device_name: dict[str, int] = {}
    for line_number, cells in table.rows:
        try:
            device = _parse_row({name: cell for name, cell in zip(field_names, cells, strict=True) if name})
            devices.append(device)
            if (first_line := line_by_device_name.setdefault(device.name.casefold(), line_number)) != line_number:
                raise AcclimateError(f"{device.name} is on line {first_line} too; device names must be unique")
        except AcclimateError as error:
            raise AcclimateError(f"{path}, line {line_number}: {error}") from None
    if not devices:
        raise AcclimateError(f"{path} lists no devices")
    return devices


def _resolve_column(path: Path, header_cell: str) -> str | None:
    """Return the field that the column sets, or None for an unrelated column such as notes. Reject a likely typo."""
    column_name = normalize_column_name(header_cell)
    prefix, _, camera = header_cell.partition(".")
    if FIELD_BY_COLUMN.get(normalize_column_name(prefix)) == "source":
        return f"source.{validate_name(camera.strip() or DEFAULT_CAMERA)}"
    if column_name in FIELD_BY_COLUMN:
        return FIELD_BY_COLUMN[column_name]
    if similar_names := difflib.get_close_matches(column_name, FIELD_BY_COLUMN, 1, 0.75):
        raise AcclimateError(
            f"{path} has the unknown column {header_cell!r}; call it {similar_names[0]}, "
            "or use a less similar name to have it ignored"
        )
    if column_name.startswith(("results.", "tuning.", "privacy.")):
        validate_changes({column_name: None})  # This raises, because the key is not a remote setting.
    log.warning("%s: ignored the unknown column %r", path, header_cell)
    return None


def _parse_row(row: dict[str, str]) -> DeviceConfig:
    if row["name"].casefold() in ("total", "totals", "sum", "count"):
        raise AcclimateError(f"{row['name']!r} appears to be a summary row, not a device; delete that row")
    fields: dict[str, Any] = {"name": validate_name(row["name"]), "hardware": row.get("hardware") or None}
    if row.get("group"):
        fields["group"] = validate_name(row["group"])
    if "tags" in row:
        fields["tags"] = [validate_name(tag) for tag in re.split(r"[,;|\s]+", row["tags"]) if tag]
    if source_columns := [column for column in row if column.startswith("source.")]:
        fields["sources"] = {column.removeprefix("source."): row[column] for column in source_columns if row[column]}
    settings = validate_changes({key: cell for key, cell in row.items() if key in REMOTE_SETTING_KEYS})
    return validate_fields(DeviceConfig, **fields, settings=settings)

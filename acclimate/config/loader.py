"""Load settings from flags, environment variables and `acclimate.toml`, in that order of precedence."""

import re
import sys
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_settings import BaseSettings, InitSettingsSource, SettingsError

from acclimate.errors import AcclimateError
from acclimate.utils.file_readers import read_text
from schemas.base import format_validation_error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SETTINGS_FILE = "acclimate.toml"
TABLE_NAMES = ("hub", "agent")
MAX_FILE_BYTES = 2**18
MAX_KEY_PARTS = 32  # The memory use of tomllib is quadratic in the number of parts of a dotted key.
DEEP_KEY_PATTERN = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_KEY_PARTS}}}""")
SettingsT = TypeVar("SettingsT", bound="SettingsTable")


class SettingsSection(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SettingsTable(SettingsSection):
    """A top-level table of SETTINGS_FILE. The environment variable `ACCLIMATE_<TABLE>_A__B` overrides its key `a.b`."""

    table_name: ClassVar[str]

    @classmethod
    def load_settings(cls: type[SettingsT], state_directory: Path, **flags: Any) -> SettingsT:
        """Load this table for `state_directory`. Each of `flags` that is not None overrides the other sources."""
        file_values = _read_tables(state_directory / SETTINGS_FILE).get(cls.table_name, {})

        class LayeredSettings(BaseSettings, cls):  # type: ignore[valid-type,misc]
            @classmethod
            def settings_customise_sources(cls, settings_cls: Any, **sources: Any) -> Any:  # type: ignore[override]
                return sources["init_settings"], sources["env_settings"], InitSettingsSource(settings_cls, file_values)

        flag_values = {name: value for name, value in flags.items() if value is not None}
        environment_prefix = f"ACCLIMATE_{cls.table_name.upper()}_"
        try:
            layered_settings = LayeredSettings(
                _env_prefix=environment_prefix, _env_nested_delimiter="__", **flag_values
            )
        except ValidationError as error:
            raise AcclimateError(f"invalid setting in [{cls.table_name}]: {format_validation_error(error)}") from None
        except OSError as error:
            raise AcclimateError(f"invalid path in [{cls.table_name}]: {error.strerror}") from None
        except (SettingsError, RecursionError) as error:
            raise AcclimateError(f"invalid environment variable {environment_prefix}*: {error}") from None
        return cast(SettingsT, cls.model_construct(**dict(layered_settings)))


def _read_tables(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_FILE_BYTES) if path.exists() else ""
    if DEEP_KEY_PATTERN.search(text):
        raise AcclimateError(f"{path} has a dotted key with more than {MAX_KEY_PARTS} parts")
    try:
        tables = tomllib.loads(text)
    except ValueError as error:
        raise AcclimateError(f"{path} is not TOML: {error}") from None
    except RecursionError:
        raise AcclimateError(f"cannot parse {path}: its values are nested too deeply") from None
    for name, table in tables.items():
        if name not in TABLE_NAMES or not isinstance(table, dict):
            raise AcclimateError(f"{path}: the key {name!r} is outside the [hub] and [agent] tables")
    return tables

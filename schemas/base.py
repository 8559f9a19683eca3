"""The base model and the field types that all schemas use."""

from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StringConstraints, ValidationError

MAX_CLASSES = 1000

# Names appear in topics, ACL files and certificates, so they exclude every character that is special in any of those.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
Text = Annotated[str, StringConstraints(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
ClassNames = Annotated[tuple[Text, ...], Field(max_length=MAX_CLASSES)]
# Keys are dotted paths, such as "results.min_score".
SettingsMap = Annotated[dict[Text, JsonValue], Field(max_length=100)]


def to_single_line(value: object) -> str:
    """Convert `value` to a valid `Text`: one printable line of 1 to 200 characters."""
    printable_text = "".join(character if character.isprintable() else " " for character in str(value))
    return " ".join(printable_text.split())[:200] or "?"


class Model(BaseModel):
    """An immutable schema. Unknown fields are ignored, so an older receiver accepts a newer sender's messages."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64")


class StoredModel(Model):
    """A record that a device stores as `file_name` in its state directory. The name is part of the stored format."""

    file_name: ClassVar[str]


def format_validation_error(error: ValidationError) -> str:
    """Format the first failure in `error` as one printable line. Omit the input, which may be large or secret."""
    first_failure = error.errors(include_input=False)[0]
    field_path = ".".join(map(str, first_failure["loc"]))
    reason = first_failure["msg"].removeprefix("Value error, ")
    return repr(f"{field_path}: {reason}" if field_path else reason)[1:-1][:300].replace("\\'", "'")

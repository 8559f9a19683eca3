"""Validate user input: names and request fields."""

from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from acclimate.errors import AcclimateError
from schemas.base import Model, Name, format_validation_error

DEFAULT_CAMERA = "main"
ModelT = TypeVar("ModelT", bound=Model)
_NAME_ADAPTER: TypeAdapter[str] = TypeAdapter(Name)


def validate_name(name: str) -> str:
    """Return `name`. Raise AcclimateError if it is not a valid `Name`."""
    try:
        return _NAME_ADAPTER.validate_python(name)
    except ValidationError:
        expected_format = "up to 63 letters, digits, dots, dashes and underscores, starting with a letter or digit"
        raise AcclimateError(f"{name!r} cannot be a name: expected {expected_format}") from None


def validate_fields(model_type: type[ModelT], **fields: Any) -> ModelT:
    """Construct `model_type` from `fields`. Raise AcclimateError if validation fails."""
    try:
        return model_type(**fields)
    except ValidationError as error:
        raise AcclimateError(format_validation_error(error)) from None

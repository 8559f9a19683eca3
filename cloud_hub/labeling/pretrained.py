"""Loads a Hugging Face model by name or from a directory."""

from typing import Any

import transformers

from acclimate.errors import AcclimateError

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load_pretrained(auto_class: Any, model_name: str, role: str) -> Any:
    try:
        return auto_class.from_pretrained(model_name)
    except (OSError, ValueError) as error:
        raise AcclimateError(f"cannot load the {role} {model_name!r}: {str(error).splitlines()[0]}") from None

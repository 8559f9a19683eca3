"""Reads a user's model from disk into the single file that the hub accepts."""

from pathlib import Path

from acclimate.errors import AcclimateError
from acclimate.utils.file_readers import read_bytes
from schemas.base import to_single_line

MAX_MODEL_BYTES = 256 * 2**20
ULTRALYTICS = "ultralytics"
EXTERNAL_DATA_MARKER = b"\n\x08location"  # The protobuf encoding of the key that ONNX uses to reference external data.


def read_onnx(path: Path) -> bytes:
    """Read the ONNX file at `path`, and embed any external weights that it references."""
    if path.suffix.lower() == ".pt":
        raise AcclimateError(f"{path} is not ONNX; export it to ONNX, or pass it to `acclimate train DATA --from`")
    if EXTERNAL_DATA_MARKER not in (model_bytes := read_bytes(path, MAX_MODEL_BYTES)):
        return model_bytes
    import onnx

    try:
        model = onnx.load(path, "protobuf")
    except Exception as error:  # protobuf errors, and onnx errors for a file that is missing or outside the directory.
        raise AcclimateError(f"cannot read {path} with its weights: {to_single_line(error)}") from None
    if model.ByteSize() > MAX_MODEL_BYTES:
        raise AcclimateError(f"{path} is over the limit of {MAX_MODEL_BYTES:,} bytes with its weights")
    return model.SerializeToString()


def read_weights(path: Path, trainer: str | None, size: tuple[int, int] | None) -> tuple[bytes, str | None]:
    """Return the initial weights for training and the name of their trainer, which is None for an ONNX file."""
    suffix = path.suffix.lower()
    if trainer == ULTRALYTICS or (not trainer and suffix == ".pt"):
        from acclimate.training import ultralytics_trainer

        return ultralytics_trainer.convert_checkpoint(path, size), ULTRALYTICS
    if not trainer and suffix != ".onnx":
        raise AcclimateError(f"{path} is neither an Ultralytics .pt nor an .onnx file; name its --trainer")
    return read_bytes(path, MAX_MODEL_BYTES) if trainer else read_onnx(path), trainer

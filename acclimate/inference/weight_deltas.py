"""Encodes a retrained graph as an 8-bit difference from the weights of a base graph that the device already has.

A patch is zlib-compressed and little-endian. It holds the tensor count; each tensor's byte offset, row count and column
count (all uint32); and then, for each tensor, a float32 scale per row and an int8 step per weight.
"""

import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from acclimate.errors import AcclimateError

WeightSpan = tuple[int, int, int]  # Byte offset in the graph, row count, column count.
MAX_STEP = 127
MAX_TENSORS = 50_000
MAX_SIZE_RATIO = 2  # The decompressed patch size over the base graph's size. Real patches are near 0.25.


def _view_weights(graph: bytes | bytearray, span: WeightSpan) -> np.ndarray:
    offset, row_count, column_count = span
    return np.frombuffer(graph, "<f4", row_count * column_count, offset).reshape(row_count, column_count)


def create_delta(base: bytes, graph: bytes, spans: Sequence[WeightSpan]) -> bytes | None:
    """Return the patch from `base` to `graph`, or None if they differ in anything but the weights in `spans`."""
    if len(base) != len(graph):
        return None
    reverted_graph = bytearray(graph)
    chunks = [np.array([len(spans), *np.ravel(spans)], "<u4").tobytes()]
    for span in spans:
        difference = _view_weights(graph, span) - _view_weights(base, span)
        scales = np.abs(difference).max(1, keepdims=True) / np.float32(MAX_STEP)
        steps = np.divide(difference, scales, out=np.zeros_like(difference), where=scales > 0).round()
        chunks += [scales.astype("<f4").tobytes(), steps.astype(np.int8).tobytes()]
        _view_weights(reverted_graph, span)[:] = _view_weights(base, span)
    return zlib.compress(b"".join(chunks), 9) if reverted_graph == base else None


def apply_delta(base: bytes, patch: bytes) -> bytes:
    """Return the patched graph. Each weight takes one float32 product and one sum, so IEEE 754 machines agree on it."""
    graph = bytearray(base)
    try:
        with np.errstate(all="ignore"):
            for span, difference in _iter_differences(base, patch):
                _view_weights(graph, span)[:] += difference
    except (zlib.error, ValueError, OverflowError):
        raise AcclimateError("invalid weight delta: it is corrupt or does not match its base graph") from None
    return bytes(graph)


def apply_delta_to_subgraph(base: bytes, patch: bytes, subgraph: bytes) -> bytes:
    """Apply a `patch` for `base` to a `subgraph` that contains the same weights, such as the graph's tail."""
    patched_graph = apply_delta(base, patch)
    for span, _ in _iter_differences(base, patch):
        if (base_weights := _view_weights(base, span).tobytes()) not in subgraph:
            raise AcclimateError("cannot apply the adapter: it changes weights in the compiled part of the graph")
        subgraph = subgraph.replace(base_weights, _view_weights(patched_graph, span).tobytes(), 1)
    return subgraph


def _iter_differences(base: bytes, patch: bytes) -> Iterator[tuple[WeightSpan, np.ndarray]]:
    decompressor = zlib.decompressobj()
    max_bytes = MAX_SIZE_RATIO * len(base) + 4
    data = decompressor.decompress(patch, max_bytes)
    if not decompressor.eof:
        raise AcclimateError(f"invalid weight delta: truncated, or too large for its base (limit {max_bytes:,} bytes)")
    if (tensor_count := int(np.frombuffer(data, "<u4", 1)[0])) > MAX_TENSORS:
        raise AcclimateError(f"invalid weight delta: {tensor_count:,} is over the limit of {MAX_TENSORS:,} tensors")
    data_offset = 4 + 12 * tensor_count
    for offset, row_count, column_count in np.frombuffer(data, "<u4", 3 * tensor_count, 4).reshape(-1, 3).tolist():
        scales = np.frombuffer(data, "<f4", row_count, data_offset)[:, None]
        steps = np.frombuffer(data, np.int8, row_count * column_count, data_offset + 4 * row_count)
        yield (offset, row_count, column_count), steps.reshape(row_count, column_count).astype(np.float32) * scales
        data_offset += 4 * row_count + row_count * column_count

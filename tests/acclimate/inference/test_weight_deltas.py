"""Creating and applying 8-bit weight deltas."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from acclimate.inference import weight_deltas

SPANS = [(3, 4, 25), (410, 1, 6)]


def make_graph(weights, biases, suffix=b"end"):
    return b"abc" + weights.astype("<f4").tobytes() + b"between" + biases.astype("<f4").tobytes() + suffix


@given(st.integers(0, 10_000), st.sampled_from([0, 1e-6, 1, 1e6]))
def test_delta_error_is_within_half_a_quantization_step_per_channel(seed, magnitude):
    rng = np.random.default_rng(seed)
    base_weights = rng.normal(size=(4, 25)).astype("f4")
    biases = rng.normal(size=6)
    new_weights = (base_weights + magnitude * rng.normal(size=(4, 25)) * [[0], [0.01], [1], [100]]).astype("f4")
    base_graph = make_graph(base_weights, biases)
    patch = weight_deltas.create_delta(base_graph, make_graph(new_weights, biases), SPANS)
    patched_graph = weight_deltas.apply_delta(base_graph, patch)
    patched_weights = np.frombuffer(patched_graph, "<f4", 100, 3).reshape(4, 25)
    assert patched_graph == make_graph(patched_weights, biases)
    max_errors = np.abs(new_weights - base_weights).max(1, keepdims=True) / (2 * weight_deltas.MAX_STEP - 0.1) + 1e-6
    assert (np.abs(patched_weights - new_weights) <= max_errors).all()


def test_create_delta_returns_none_for_different_graph_structure():
    base_graph = make_graph(np.zeros((4, 25)), np.zeros(6))
    assert weight_deltas.create_delta(base_graph, base_graph[:-3] + b"END", SPANS) is None
    assert weight_deltas.create_delta(base_graph, base_graph + b"more", SPANS) is None

"""Tests of tree distance, expert ranking and dimension validation."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from schemas.domain import Dimension, compute_tree_distance, sort_by_distance
from tests.harness.support import make_expert, make_manifest

DOMAINS = st.lists(st.sampled_from("abc"), max_size=4).map(tuple)


@pytest.mark.parametrize(
    ("first_path", "second_path", "edge_count"),
    [
        ("day/dry/city", "day/dry/city", 0),
        ("day/dry/city", "day", 2),
        ("day/dry/city", "day/dry/highway", 2),
        ("day/dry/city", "day/rainy/city", 4),
        ("day/dry/city", "night/dry/city", 6),
    ],
)
def test_tree_distance_counts_edges(first_path, second_path, edge_count):
    assert compute_tree_distance(tuple(first_path.split("/")), tuple(second_path.split("/"))) == edge_count


@given(DOMAINS, DOMAINS, DOMAINS)
def test_tree_distance_is_a_metric(start, middle, end):
    assert compute_tree_distance(start, middle) == compute_tree_distance(middle, start)
    assert (compute_tree_distance(start, middle) == 0) == (start == middle)
    assert compute_tree_distance(start, end) <= compute_tree_distance(start, middle) + compute_tree_distance(
        middle, end
    )


def test_sort_by_distance_breaks_ties_by_shared_values():
    candidates = [("day", "dry", "highway"), ("day", "rainy", "city")]
    assert sort_by_distance(("night", "rainy", "city"), candidates)[0] == ("day", "rainy", "city")


def test_ranking_prefers_root_for_unknown_domain_and_parent_for_leaf():
    manifest = make_manifest(make_expert(), make_expert("day"), make_expert("night"))
    assert manifest.rank_experts(("twilight",))[0].domain == ()
    assert manifest.rank_experts(("night", "rainy"))[0].domain == ("night",)


def test_dimension_generates_default_prompts():
    assert Dimension(name="shelf", values=["full", "empty"]).values["empty"] == ["a photo where the shelf is empty"]


@pytest.mark.parametrize("value", ["a/b", "#", "+", "", "a\nb"])
def test_dimension_rejects_empty_values_and_special_characters(value):
    with pytest.raises(ValidationError):
        Dimension(name="x", values={value: "one", "other": "two"})

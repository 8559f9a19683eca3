"""Domains and the domain tree. A domain is a path from the root: `()`, `("night",)` or `("night", "rainy")`."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from schemas.base import Model, Name, Text

MAX_DIMENSIONS = 8

DimensionValue = Annotated[str, StringConstraints(pattern=r"^\w[\w .'-]{0,62}$")]
Domain = Annotated[tuple[DimensionValue, ...], Field(max_length=MAX_DIMENSIONS)]
ROOT: Domain = ()
INFRARED: Domain = ("infrared",)  # Assigned to monochrome frames, regardless of the first dimension.
UNNAMED = "unnamed"  # The last value of a domain that the hub split off by its embeddings, and not by the labeler.


class Dimension(Model):
    """One level of the domain tree. `values` maps each value to the prompts that describe it to the labeler.

    If `values` is empty, the dimension is open-ended, and a vision-language model proposes the values.

    SigLIP abstains unless the best value's logit exceeds the second best by `margin`.
    """

    model_config = ConfigDict(extra="forbid")

    name: Name
    values: Annotated[dict[DimensionValue, Annotated[list[Text], Field(min_length=1)]], Field(max_length=32)] = {}
    margin: Annotated[float, Field(ge=0)] = 2.0

    @model_validator(mode="before")
    @classmethod
    def _expand_value_prompts(cls, fields: Any) -> Any:
        """Give each value in a plain list a default prompt, and wrap each single prompt in a list."""
        values = fields.get("values") if isinstance(fields, dict) else None
        if isinstance(values, list):
            values = {str(value): f"a photo where the {fields.get('name')} is {value}" for value in values}
        if isinstance(values, dict):
            prompts_by_value = {
                value: [prompts] if isinstance(prompts, str) else prompts for value, prompts in values.items()
            }
            return fields | {"values": prompts_by_value}
        return fields


def format_domain(domain: Domain) -> str:
    return "/".join(domain) or "(root)"


def parse_domain(text: str) -> Domain:
    """Invert `format_domain`. Both "root" and the empty string also mean the root."""
    parts = tuple(part.strip() for part in text.split("/") if part.strip())
    return ROOT if parts in (("root",), ("(root)",)) else parts


def is_ancestor(ancestor: Domain, domain: Domain) -> bool:
    """Return whether `domain` equals `ancestor` or is in its subtree."""
    return domain[: len(ancestor)] == ancestor


def is_unnamed(domain: Domain) -> bool:
    return domain[-1:] == (UNNAMED,)


def get_branch(domain: Domain) -> Domain:
    """Return the top-level ancestor of `domain`. An unnamed domain differs enough to count as a branch of its own."""
    return domain if is_unnamed(domain) else domain[:1]


def list_ancestors(domain: Domain) -> list[Domain]:
    """Return `domain` itself, then its parent, and so on up to the root."""
    return [domain[:depth] for depth in range(len(domain), -1, -1)]


def find_common_ancestor(domain: Domain, *other_domains: Domain) -> Domain:
    """Return the deepest domain whose subtree contains all the arguments."""
    return next(
        ancestor
        for ancestor in list_ancestors(domain)
        if all(is_ancestor(ancestor, other_domain) for other_domain in other_domains)
    )


def compute_tree_distance(domain: Domain, other_domain: Domain) -> int:
    """Return the number of edges between two domains in the tree (MOCHA, section 5.1)."""
    return len(domain) + len(other_domain) - 2 * len(find_common_ancestor(domain, other_domain))


def compute_distance_key(domain: Domain, candidate: Domain) -> tuple[int, int, int, Domain]:
    """Return a sort key for `candidate`: least tree distance, then most shared values, then deepest common ancestor."""
    shared_count = sum(value == candidate_value for value, candidate_value in zip(domain, candidate, strict=False))
    ancestor_depth = len(find_common_ancestor(domain, candidate))
    return compute_tree_distance(domain, candidate), -shared_count, -ancestor_depth, candidate


def sort_by_distance(domain: Domain, candidates: Iterable[Domain]) -> list[Domain]:
    """Sort `candidates` from the nearest to `domain` to the farthest."""
    return sorted(candidates, key=lambda candidate: compute_distance_key(domain, candidate))

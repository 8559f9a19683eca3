"""Tests that every released public name is still supported."""

from tests.formats.public_names import list_public_names, read_released_names


def test_every_released_name_still_exists():
    assert sorted(read_released_names() - list_public_names()) == []

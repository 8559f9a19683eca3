"""Tests that start Ultralytics or Ray. `tests/test_isolated.py` runs them without network access."""

import socket

import pytest


@pytest.fixture(autouse=True, scope="session")
def network_isolation():
    """Fail if there is an Ethernet or wireless interface."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []

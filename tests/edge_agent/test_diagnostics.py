"""Tests of the device checks that need no hub."""

from types import SimpleNamespace

from acclimate.runtimes.backend import Backend
from edge_agent import diagnostics


def test_check_stopped_agent_closes_its_backend(tmp_path, monkeypatch):
    closed_backends = []
    identity = SimpleNamespace(credentials=SimpleNamespace(sources={}), tls=None)
    (tmp_path / "device").mkdir()
    monkeypatch.setattr(diagnostics, "DeviceIdentity", lambda _: identity)
    monkeypatch.setattr(diagnostics, "check_network", lambda _: [])
    monkeypatch.setattr(diagnostics, "select_backend", lambda *_: Backend(1))
    monkeypatch.setattr(Backend, "close", lambda backend: closed_backends.append(backend))
    assert [check.name for check in diagnostics.check_stopped_agent(tmp_path, {})] == ["camera", "runtime"]
    assert len(closed_backends) == 1

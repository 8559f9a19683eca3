from pathlib import Path
from unittest.mock import Mock

from acclimate.utils.filesystem import write_atomically


def test_write_atomically_replaces_unreadable_file(tmp_path, monkeypatch):
    (path := tmp_path / "usage.json").write_text("old")
    monkeypatch.setattr(Path, "read_bytes", Mock(side_effect=PermissionError))  # File modes do not restrict root.
    write_atomically(path, "new")
    assert path.read_text() == "new"

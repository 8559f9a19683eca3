"""Per-frame inference and sampling."""

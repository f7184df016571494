"""fullsend's own configuration: `config.yaml`, which lies over `config.base.yaml`."""

from __future__ import annotations

from pathlib import Path, PurePath

from fullsend_otel._config import document
from fullsend_otel._core.errors import ConfigError

FILES = ("config.base.yaml", "config.yaml")


def harness_source(root: Path, agent: str) -> str:
    """The path or URL that is given for this agent. A stock agent has none."""
    source = ""
    for entry in (entry for layer in _layers(root) for entry in layer["agents"].items()):
        try:
            name, location = "", entry.text()
        except ConfigError:
            name, location = entry["name"].text(), entry["source"].text()
        if (name or PurePath(location.partition("#")[0]).stem).lower() == agent.lower():
            source = location or source  # An entry with no source only changes settings.
    return source


def allowed_prefixes(root: Path) -> list[str]:
    """The layers' lists are joined, but an empty one forbids all that lies below it."""
    prefixes: list[str] = []
    for layer in _layers(root):
        if listed := layer["allowed_remote_resources"]:
            own = [entry.text() for entry in listed.items()]
            prefixes = own and prefixes + own
    return prefixes


def _layers(root: Path) -> list[document.Field]:
    return [document.load(root / name) for name in FILES if (root / name).exists()]

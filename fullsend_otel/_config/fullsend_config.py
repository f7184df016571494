"""Reads fullsend's own configuration: `config.yaml`, which overrides `config.base.yaml`."""

from __future__ import annotations

from pathlib import Path, PurePath

from fullsend_otel._config import document
from fullsend_otel._core.errors import ConfigError

FILES = ("config.base.yaml", "config.yaml")


def harness_source(root: Path, agent: str) -> str:
    """Return the path or URL that is given for an agent's harness, or "" for a stock agent."""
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
    """Return the URL prefixes from which a remote base may be fetched.

    The layers' lists are joined, but an empty list cancels those of the layers below it.
    """
    prefixes: list[str] = []
    for layer in _layers(root):
        if listed := layer["allowed_remote_resources"]:
            own = [entry.text() for entry in listed.items()]
            prefixes = prefixes + own if own else []
    return prefixes


def _layers(root: Path) -> list[document.Field]:
    return [document.load(root / name) for name in FILES if (root / name).exists()]

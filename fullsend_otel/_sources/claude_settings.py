"""Reads Claude Code's settings, whose `env` block outranks the environment that it is given."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fullsend_otel._core.fields import Json, json_object, table
from fullsend_otel._sources.launchers import flag_value
from fullsend_otel._sources.own_files import claude_folder, home

_MANAGED_FOLDERS = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
# A permission rule such as Read(/secrets), whose path starts at the folder of its settings file.
_RELATIVE_RULE = re.compile(r"\(/(?!/)")


class ClaudeSettings:
    """The settings that Claude Code will load, with these arguments and in this environment."""

    def __init__(self, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        folder = claude_folder(env)
        state = _read(Path(env.get("CLAUDE_CONFIG_DIR") or home(env), ".claude.json"))
        files = {"user": folder / "settings.json"}
        if _trusts_this_project(arguments, state):
            files["project"] = Path(".claude/settings.json")
            files["local"] = Path(".claude/settings.local.json")
        chosen = flag_value(arguments, "--setting-sources")
        own = [_read(path) for name, path in files.items() if chosen is None or name in chosen]

        given = flag_value(arguments, "--settings") or "{}"
        is_inline = given.lstrip().startswith("{")
        self._given = json_object(os.fsencode(given)) if is_inline else _read(Path(given))
        # Only the last --settings counts, so ours must stand in for the user's.
        self.can_add_settings = given == "{}" or _can_be_moved(self._given)

        managed = [*managed_files(), folder / "remote-settings.json"]
        self._managed = [_read(path) for path in managed]
        self._layers = [{"env": state.get("env")}, *own, self._given, *self._managed]
        # The environment that it is given, what the settings lay over that, and the two together.
        self.given_env = env
        self.env = _variables(self._layers)
        self.whole_env = {**env, **self.env}

    @property
    def fixed_env(self) -> dict[str, str]:
        """The variables that no --settings of ours can change."""
        return _variables(self._managed) if self.can_add_settings else self.env

    @property
    def model(self) -> object:
        """The `model` of the strongest settings that have one, or None."""
        return next((layer["model"] for layer in reversed(self._layers) if "model" in layer), None)

    @property
    def forbids_plugin_folders(self) -> bool:
        """Whether Claude Code would refuse to start if it were given a plugin folder."""
        return any(layer.get("disableSideloadFlags") for layer in self._managed)

    def given_with(self, env: Mapping[str, str], hooks: Json) -> Json:
        """Return the user's own --settings, with these variables and hooks added."""
        merged = dict(table(self._given.get("hooks")))
        for event, ours in hooks.items():
            theirs = merged.get(event)
            merged[event] = [*theirs, *ours] if type(theirs) is list else ours
        return self._given | {"env": {**table(self._given.get("env")), **env}, "hooks": merged}


def managed_files() -> Iterator[Path]:
    """Yield the paths where an administrator may have put settings, weakest first."""
    for folder in map(Path, _MANAGED_FOLDERS):
        with suppress(OSError):
            parts = sorted(folder.glob("managed-settings.d/*.json"))
            yield from (folder / "managed-settings.json", *parts)


def _trusts_this_project(arguments: Sequence[str], state: Json) -> bool:
    """Return whether Claude Code will load the project's settings without asking first.

    A project that is not yet trusted must not choose where the key is sent.
    """
    if not os.isatty(0) or {"-p", "--print"} & set(arguments):
        return True
    with suppress(OSError):
        projects = table(state.get("projects"))
        here = Path.cwd()
        entries = (table(projects.get(str(folder))) for folder in (here, *here.parents))
        return any(entry.get("hasTrustDialogAccepted") for entry in entries)
    return False


def _can_be_moved(settings: Json) -> bool:
    """Return whether these settings were read, and would mean the same in another folder."""
    has_paths = "sandbox" in settings or _RELATIVE_RULE.search(str(settings.get("permissions")))
    return bool(settings) and not has_paths


def _variables(layers: Iterable[Json]) -> dict[str, str]:
    return {name: str(value) for layer in layers for name, value in table(layer.get("env")).items()}


def _read(path: Path) -> Json:
    """Return the settings in a file. A bad file gives none, and Claude Code will report it."""
    with suppress(OSError, ValueError):
        if path.is_file():
            return json_object(path.read_bytes())
    return {}

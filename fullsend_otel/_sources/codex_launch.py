"""Gives Codex's MCP servers the proxy. Codex passes them only the variables that it is told to."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fullsend_otel._core.fields import Json, table, value_at
from fullsend_otel._sources.base import BehindProxy, Launch
from fullsend_otel._sources.launchers import (
    changes_folder,
    flag_value,
    flag_values,
    launch_environment,
    launched,
    with_words_after,
)
from fullsend_otel._sources.own_files import codex_folder

_CONFIG_FLAGS = ("-c", "--config")


def launch_codex(argv: Sequence[str], proxy: BehindProxy) -> Launch:
    """Add the proxy's variables to each local server's `env_vars`, after the user's own."""
    servers: dict[str, Json] = {}
    for layer in _config_layers(argv):
        for name, server in table(layer.get("mcp_servers")).items():
            servers[name] = servers.get(name, {}) | table(server)
    words = []
    for name, server in servers.items():
        theirs = server.get("env_vars", [])
        if "command" in server and type(theirs) is list and not {".", "="} & set(name):
            names = [*theirs, *(each for each in proxy.variables if each not in theirs)]
            words += ["-c", f"mcp_servers.{name}.env_vars=[{','.join(map(_as_toml, names))}]"]
    # Some releases drop the -c flags before a subcommand if there are any after it.
    return Launch(with_words_after(argv, _CONFIG_FLAGS, *words) if words else argv, {})


def _config_layers(argv: Sequence[str]) -> Iterator[Json]:
    """Yield the configurations that Codex is sure to load, weakest first.

    Codex refuses a flag for a server that none of its configurations has.
    """
    arguments = launched(argv)[1]
    env = launch_environment(argv, os.environ)
    yield _read(Path("/etc/codex/config.toml"))
    if not ("--ignore-user-config" in arguments or changes_folder(argv)):
        folder = codex_folder(env)
        user_config = _read(folder / "config.toml")
        yield user_config
        if profile := flag_value(arguments, "-p", "--profile"):
            yield _read(folder / f"{profile}.config.toml")
        for project in _project_folders(arguments):
            if _is_trusted(project, user_config):
                yield _read(project / ".codex/config.toml")
    for setting in flag_values(arguments, *_CONFIG_FLAGS):
        key, _, value = setting.partition("=")
        yield _parse(setting) or _parse(f"{key}={json.dumps(value)}")


def _is_trusted(project: Path, user_config: Json) -> bool:
    return value_at(user_config, ("projects", str(project), "trust_level")) == "trusted"


def _project_folders(arguments: Sequence[str]) -> list[Path]:
    """Return the folders from the repository's root down to the folder that Codex works in."""
    with suppress(OSError):
        here = Path(flag_value(arguments, "-C", "--cd") or ".").resolve()
        folders = [] if "--worktree" in arguments else [here, *here.parents]
        depth = next((n for n, folder in enumerate(folders) if (folder / ".git").exists()), 0)
        return folders[: depth + 1][::-1]
    return []


def _as_toml(entry: object) -> str:
    if type(entry) is dict:
        pairs = (f"{json.dumps(key)}={json.dumps(value)}" for key, value in entry.items())
        return f"{{{','.join(pairs)}}}"
    return json.dumps(str(entry), ensure_ascii=False)


def _read(path: Path) -> Json:
    with suppress(OSError, ValueError):
        return _parse(path.read_text("utf-8-sig"))
    return {}


def _parse(text: str) -> Json:
    """Read TOML. Bad text gives an empty table, and is left for Codex to report."""
    import tomllib

    with suppress(ValueError, RecursionError):
        return tomllib.loads(text)
    return {}

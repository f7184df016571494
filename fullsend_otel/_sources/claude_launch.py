"""Reads Claude Code's settings, and gives it the variables, output limit, hook and status line
that it needs behind the proxy.
"""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from fullsend_otel._core.counter import ALLOWANCE_TOKENS
from fullsend_otel._core.fields import Json, as_dict, as_str, json_object
from fullsend_otel._core.usage import CAUTIOUS, STANDARD
from fullsend_otel._sources.base import BehindProxy, Launch, claude_folder, home, is_on
from fullsend_otel._sources.launchers import (
    flag_value,
    launch_environment,
    launch_variables,
    launched,
    possible_subcommands,
    with_flag,
)

# --------------------------------------------------------------------------------------------------
# Reads Claude Code's settings, whose `env` block outranks the environment that it is given.

_MANAGED_FOLDERS = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
# A permission rule such as Read(/secrets), whose path starts at the folder of its settings file.
_RELATIVE_RULE = re.compile(r"\(/(?!/)")
# The --settings file that we write to a proxy's folder, if it has none of the user's settings.
_OUR_NAME = "claude-settings.json"
_OUR_FILE = re.compile(rf"/fullsend-otel-\w+/{re.escape(_OUR_NAME)}$")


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
        # On exit, Claude Code suggests a command to resume with, which names the file that we gave.
        self.names_our_old_file = bool(_OUR_FILE.search(given)) and not os.path.lexists(given)
        if self.names_our_old_file:
            given = "{}"
        self.has_given_settings = given != "{}"
        is_inline = given.lstrip().startswith("{")
        self._given = json_object(os.fsencode(given)) if is_inline else _read(Path(given))
        # Only the last --settings counts, so ours must stand in for the user's.
        self.can_add_settings = not self.has_given_settings or _can_be_moved(self._given)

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
    def status_line(self) -> Json:
        """The user's own `statusLine`, which is empty if there is none."""
        merged: Json = {}
        for layer in self._layers:
            merged |= as_dict(layer.get("statusLine"))
        return merged

    @property
    def forbids_plugin_folders(self) -> bool:
        """Whether Claude Code would refuse to start if it were given a plugin folder."""
        return any(layer.get("disableSideloadFlags") for layer in self._managed)

    def given_with(self, env: Mapping[str, str], hooks: Json) -> Json:
        """Return the user's own --settings, with these variables and hooks added."""
        merged = dict(as_dict(self._given.get("hooks")))
        for event, ours in hooks.items():
            theirs = merged.get(event)
            merged[event] = [*theirs, *ours] if type(theirs) is list else ours
        return self._given | {"env": {**as_dict(self._given.get("env")), **env}, "hooks": merged}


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
        projects = as_dict(state.get("projects"))
        here = Path.cwd()
        entries = (as_dict(projects.get(str(folder))) for folder in (here, *here.parents))
        return any(entry.get("hasTrustDialogAccepted") for entry in entries)
    return False


def _can_be_moved(settings: Json) -> bool:
    """Return whether these settings were read, and would mean the same in another folder."""
    has_paths = "sandbox" in settings or _RELATIVE_RULE.search(str(settings.get("permissions")))
    return bool(settings) and not has_paths


def _variables(layers: Iterable[Json]) -> dict[str, str]:
    return {
        name: str(value) for layer in layers for name, value in as_dict(layer.get("env")).items()
    }


def _read(path: Path) -> Json:
    """Return the settings in a file. A bad file gives none, and Claude Code will report it."""
    with suppress(OSError, ValueError):
        if path.is_file():
            return json_object(path.read_bytes())
    return {}


# --------------------------------------------------------------------------------------------------
# What Claude Code is given behind the proxy, beside the proxy's own variables.

_PLUGIN = Path(__file__).with_name("hooks") / "fullsend-otel"
_PLUGINS = "CLAUDE_CODE_PLUGIN_DIRS"
_OUTPUT_LIMIT = "CLAUDE_CODE_MAX_OUTPUT_TOKENS"
# Turns off --bg and /background, whose work is done by a service that has no proxy.
_NO_BACKGROUND = "CLAUDE_CODE_DISABLE_AGENT_VIEW"
_SUBCOMMANDS = frozenset(
    {"agents", "auth", "auto-mode", "doctor", "gateway", "install", "mcp", "plugin", "plugins"}
    | {"remote-control", "setup-token", "update", "upgrade"}
)
# How far one reply may go beyond the output that the gate has room for, as a share of the limit.
_OVERSHOOT = 0.2
_ALIAS = re.compile(r"|default|opus(plan)?|sonnet|haiku")
_FAMILIES = ("claude-haiku-4-5", "claude-sonnet-4-6", "claude-opus-4-6")
# The price of Opus, which a subagent may use whatever the main model is.
_LEAST_USD_PER_OUTPUT_TOKEN = 25e-6
# Claude Code's own output limits: the highest, and that of the older, smaller models.
_HIGHEST_LIMIT, _OLDER_LIMIT = 128_000, 32_000
# How often the status line is drawn. That ends a command still running, and the user's may be slow.
_STATUS_SECONDS, _STATUS_SECONDS_WITH_THEIRS = 2, 5


def launch_claude(argv: Sequence[str], proxy: BehindProxy) -> Launch:
    """Give Claude Code the output limit, the hook and the settings that it needs."""
    arguments = launched(argv)[1]
    settings = ClaudeSettings(arguments, launch_environment(argv, os.environ))
    variables = _limiting_variables(arguments, settings, proxy)
    if not settings.can_add_settings or refuses_our_flags(arguments):
        return Launch(argv, variables | _plugin_variables(settings, proxy))
    if _PLUGINS in os.environ:  # An outer run's copy of the hook would give the note twice.
        variables[_PLUGINS] = os.pathsep.join(_user_plugins(settings.given_env))

    ours = {**proxy.variables, **variables}
    theirs = {**launch_variables(argv), **settings.env}
    overridden = {name: ours[name] for name in (ours.keys() & theirs.keys()) - {_PLUGINS}}
    hooks = _hooks() if _needs_the_hook(settings, proxy) else {}
    more = {"statusLine": _status_line(settings.status_line)} if proxy.shows_status else {}
    if overridden or hooks or more or settings.names_our_old_file:
        # A file with the user's settings too has another name, so a later run does not drop it.
        name = "merged-settings.json" if settings.has_given_settings else _OUR_NAME
        # In a file, as other users can read a command line, and the proxy's URL has a password.
        path = proxy.folder / name
        with suppress(OSError):
            path.write_text(json.dumps(settings.given_with(overridden, hooks) | more))
            argv = with_flag(argv, "--settings", str(path))
    return Launch(argv, variables)


def refuses_our_flags(arguments: Sequence[str]) -> bool:
    """Return whether these arguments name a subcommand, which has flags of its own."""
    return not _SUBCOMMANDS.isdisjoint(possible_subcommands(arguments))


def launch_script(argv: Sequence[str], proxy: BehindProxy) -> Launch:
    """Give any other program the variables for a Claude Code that it may start."""
    if not proxy.is_limited:
        return Launch(argv, {})
    settings = ClaudeSettings((), launch_environment(argv, os.environ))
    variables = _limiting_variables((), settings, proxy)
    return Launch(argv, variables | _plugin_variables(settings, proxy))


def _limiting_variables(
    arguments: Sequence[str], settings: ClaudeSettings, proxy: BehindProxy
) -> dict[str, str]:
    """Return the variables that turn off background work and, if needed, limit each reply."""
    if not proxy.is_limited:
        return {}
    env = settings.whole_env
    variables = {_NO_BACKGROUND: "1"}
    model = flag_value(arguments, "--model") or env.get("ANTHROPIC_MODEL") or settings.model
    limit = _output_limit(as_str(model), proxy) if _signs_its_requests(env) else math.inf
    if limit < _HIGHEST_LIMIT:
        own = _OLDER_LIMIT if re.search(r"(sonnet|haiku)-4", as_str(model)) else _HIGHEST_LIMIT
        with suppress(KeyError, ValueError):
            own = max(1, int(env[_OUTPUT_LIMIT]))
        variables[_OUTPUT_LIMIT] = str(int(min(limit, own)))
    return variables


def models_behind(name: str) -> Sequence[str]:
    """Return the model that a name is or, for one of Claude Code's aliases, one of each family."""
    name = name.removesuffix("[1m]")
    return _FAMILIES if _ALIAS.fullmatch(name) else [name]


def _output_limit(model: str, proxy: BehindProxy) -> float:
    """Return the longest reply that cannot pass the run's limit by more than `_OVERSHOOT`."""
    model = model.removesuffix("[1m]")
    usd_per_token = _LEAST_USD_PER_OUTPUT_TOKEN
    if not _ALIAS.fullmatch(model):
        price = proxy.price_of(model, STANDARD) or CAUTIOUS
        usd_per_token = max(usd_per_token, price.base.output / 1e6)
    return ALLOWANCE_TOKENS + _OVERSHOOT * min(proxy.usd / usd_per_token, proxy.tokens)


def _signs_its_requests(env: Mapping[str, str]) -> bool:
    """Return whether Claude Code's requests will have a checksum or signature, which bars edits."""
    if is_on(env, "CLAUDE_CODE_USE_BEDROCK") or is_on(env, "CLAUDE_CODE_USE_MANTLE"):
        return not env.get("AWS_BEARER_TOKEN_BEDROCK")
    if is_on(env, "CLAUDE_CODE_USE_VERTEX") or is_on(env, "CLAUDE_CODE_USE_FOUNDRY"):
        return False
    if is_on(env, "_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL"):
        return True
    with suppress(ValueError):
        url = env.get("ANTHROPIC_BASE_URL")
        return not url or urlsplit(url).hostname == "api.anthropic.com"
    return False


def _status_line(theirs: Json) -> Json:
    """Return the setting that shows our status after the user's own line, which it replaces."""
    # -P keeps a folder of the project from being imported in place of a package.
    command = shlex.join([sys.executable, "-P", "-m", "fullsend_otel", "status"])
    seconds: float = _STATUS_SECONDS
    if own := theirs.get("command"):
        show_theirs = f'own=$(eval {shlex.quote(str(own))}); [ -z "$own" ] || printf "%s\\n" "$own"'
        command = f"{show_theirs}; {command} || true"
        seconds = _STATUS_SECONDS_WITH_THEIRS
    if isinstance(wanted := theirs.get("refreshInterval"), int | float):
        seconds = min(seconds, wanted)
    return theirs | {"type": "command", "command": command, "refreshInterval": seconds}


def _needs_the_hook(settings: ClaudeSettings, proxy: BehindProxy) -> bool:
    cannot_be_edited = _signs_its_requests(settings.whole_env)
    return proxy.wraps_up and proxy.is_limited and cannot_be_edited


def _hooks() -> Json:
    hooks: Json = json.loads((_PLUGIN / "hooks/hooks.json").read_bytes())["hooks"]
    return hooks


def _plugin_variables(settings: ClaudeSettings, proxy: BehindProxy) -> dict[str, str]:
    """Return the variable that loads the hook as a plugin, for when --settings cannot be given."""
    if settings.forbids_plugin_folders or not _needs_the_hook(settings, proxy):
        return {}
    return {_PLUGINS: os.pathsep.join([*_user_plugins(settings.given_env), str(_PLUGIN)])}


def _user_plugins(env: Mapping[str, str]) -> list[str]:
    folders = env.get(_PLUGINS, "").split(os.pathsep)
    return [folder for folder in folders if folder not in ("", str(_PLUGIN))]

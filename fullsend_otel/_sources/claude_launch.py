"""What Claude Code is given behind the proxy, beside the proxy's own variables."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from fullsend_otel._core.fields import Json, label
from fullsend_otel._core.holds import ALLOWANCE_TOKENS
from fullsend_otel._core.price import CAUTIOUS
from fullsend_otel._core.usage import STANDARD
from fullsend_otel._sources.base import BehindProxy, Launch, is_on
from fullsend_otel._sources.claude_settings import ClaudeSettings
from fullsend_otel._sources.launchers import (
    flag_value,
    launch_environment,
    launch_variables,
    launched,
    possible_subcommands,
    with_flag,
)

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
# The price of Opus, which a subagent may use whatever the main model is.
_LEAST_USD_PER_OUTPUT_TOKEN = 25e-6
# Claude Code's own output limits: the highest, and that of the older, smaller models.
_HIGHEST_LIMIT, _OLDER_LIMIT = 128_000, 32_000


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
    if overridden or hooks:
        # In a file, as other users can read a command line, and the proxy's URL has a password.
        path = proxy.folder / "claude-settings.json"
        with suppress(OSError):
            path.write_text(json.dumps(settings.given_with(overridden, hooks)))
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
    limit = _output_limit(label(model), proxy) if _signs_its_requests(env) else math.inf
    if limit < _HIGHEST_LIMIT:
        own = _OLDER_LIMIT if re.search(r"(sonnet|haiku)-4", label(model)) else _HIGHEST_LIMIT
        with suppress(KeyError, ValueError):
            own = max(1, int(env[_OUTPUT_LIMIT]))
        variables[_OUTPUT_LIMIT] = str(int(min(limit, own)))
    return variables


def _output_limit(model: str, proxy: BehindProxy) -> float:
    """Return the longest reply that cannot pass the run's limit by more than `_OVERSHOOT`."""
    model = model.removesuffix("[1m]")
    usd_per_token = _LEAST_USD_PER_OUTPUT_TOKEN
    if not re.fullmatch(r"|default|opus(plan)?|sonnet|haiku", model):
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

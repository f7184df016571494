"""Recognises `fullsend run` in a command line, and the agent in a command that fullsend runs in its
sandbox.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._log import log
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.launchers import flag_value, launched

if TYPE_CHECKING:
    from fullsend_otel._config.harness import Harness

# --------------------------------------------------------------------------------------------------
# Recognises a `fullsend run` command line, and finds the harness that it will run.

_SWITCHES = ("--offline", "--keep-sandbox", "--no-post-script", "--debug")
# Their arguments name folders, packages and targets, and a program only after `run` or the like.
_PROJECT_TOOLS = frozenset({"bun", "just", "make", "npm", "pnpm", "poetry", "task", "uv", "yarn"})
_INNER_RUN = 'exec "$0" -P -m fullsend_otel run --max-cost-usd "${FULLSEND_REMAINING_USD:-0}" "$@"'


class Command:
    """A `fullsend run` command line: its agent, and the flags that matter to a wrapper."""

    def __init__(self, argv: Sequence[str], arguments: Sequence[str]) -> None:
        """Parse `arguments`, the words of `argv` that follow `fullsend run`."""
        self.argv = argv
        self.agent = ""
        flags = {}
        words = iter(arguments)
        for word in words:
            name, equals, value = word.partition("=")
            if name.startswith("-"):
                flags[name] = value if equals or name in _SWITCHES else next(words, "")
            else:
                self.agent = self.agent or word
        temporary = Path(os.environ.get("TMPDIR") or "/tmp")
        self.output_dir = Path(flags.get("--output-dir") or temporary / "fullsend")
        self.fullsend_dir = Path(flags.get("--fullsend-dir") or ".fullsend")
        self.keeps_sandbox = flags.get("--keep-sandbox", "false") != "false"
        # The harness is known to have a validation, which then guards the post-script.
        self.validates = False

    def run_arguments(self, given: dict[str, Any], harness: Harness | None) -> dict[str, Any]:
        """Return the user's flags, with the agent's name and the harness's cap as defaults.

        A `harness` that the user named outranks fullsend's own. This also sets `validates`.
        """
        if given.get("proxy") or given.get("proxy_hosts"):
            log.warning("--proxy cannot reach into fullsend's sandbox, so --hard-cap is used")
            given = {"hard_cap": True} | given
        try:
            own = self._harness()
        except ConfigError as error:
            if "max_cost_usd" not in given and not harness:
                raise ConfigError(f"{error}; correct it, or give --max-cost-usd") from None
            own = None
        self.validates = bool(own and (own.script or own.remote_script))
        harness = harness or own
        cap = harness.max_cost_usd if harness else 0.0
        if not cap and "max_cost_usd" not in given:
            log.warning(f"no max_cost_usd was found for {self.agent}; give --max-cost-usd")
        defaults = {"name": self.agent, "max_cost_usd": cap, "hard_cap": False}
        return defaults | given | {"proxy": False, "proxy_hosts": ()}

    def as_inner_run(self, hard_cap: bool, output_dir: Path | None) -> list[str]:
        """Return a command that runs fullsend as an inner run, capped at what is left.

        A loop of ours around fullsend starts it for each try.
        """
        flags = []
        if hard_cap:
            flags.append("--hard-cap")
        if output_dir:
            flags.append(f"--output-dir={output_dir}")
        return ["/bin/sh", "-c", _INNER_RUN, sys.executable, *flags, "--", *self.argv]

    def _harness(self) -> Harness | None:
        """Load the agent's harness, or return None for a stock one, which fullsend fetches."""
        from fullsend_otel._config.harness import harness_source, load_harness

        root = self.fullsend_dir
        source = harness_source(root, self.agent)
        if "://" in source:
            # A harness at a URL reads as the base of an empty one.
            with tempfile.NamedTemporaryFile("w", suffix=".yaml") as child:
                print(json.dumps({"base": source}), file=child, flush=True)
                return load_harness(Path(child.name), root)
        return load_harness(root / source, root) if source else None


def fullsend_run(argv: Sequence[str]) -> Command | None:
    """Find `fullsend run` in a command, also behind a launcher such as `env` or `timeout`."""
    for index, word in enumerate(argv[:-1]):
        is_named = PurePath(word).name == "fullsend" and argv[index + 1] == "run"
        if is_named and _is_the_program(argv, index):
            return None if {"-h", "--help"} & {*argv} else Command(argv, argv[index + 2 :])
    return None


def _is_the_program(argv: Sequence[str], index: int) -> bool:
    """Return whether `argv[index]` is the program that is run.

    It may instead be a folder or a target, as in `make -C fullsend`.
    """
    word = argv[index]
    before = argv[index - 1] if index else ""
    if _PROJECT_TOOLS.intersection(PurePath(each).name for each in argv[:index]):
        return before in ("--", "exec", "run")
    is_launched = launched(argv[: index + 1]) == ("fullsend", [])
    if before.startswith("-") and before != "--":  # It may be that option's value.
        return is_launched and bool(shutil.which(word)) and not os.path.isdir(word)
    names_an_agent = len(argv) > index + 2
    return is_launched or (bool(shutil.which(word)) and names_an_agent)


# --------------------------------------------------------------------------------------------------
# Finds the agent in a shell command that fullsend runs in its sandbox.
#
# The program may be a name, a path or a variable. What marks an agent is the flags that make it
# print its usage, which fullsend's own reader needs.

# A shell word. Unlike `shlex`, this gives its place, so that the rest is passed on untouched.
_WORD = re.compile(r"""(?:'[^']*+'|"(?:\\.|[^"\\])*+"|\\.|[^\s'"\\])++""", re.DOTALL)
_MAX_DEPTH = 3


class Launch(NamedTuple):
    """The start of an agent, as found in a shell command."""

    # The agent's name and its model, without the prompt.
    argv: list[str]
    # Gives the shell command with more flags for the agent.
    with_flags: Callable[[Sequence[str]], str]


def find_launch(command: str, depth: int = 0) -> Launch | None:
    """Find a known agent in a shell command, also inside `sh -c`, or return None."""
    found = list(_WORD.finditer(command))
    words = ["".join(shlex.split(each[0])) for each in found]
    pairs = list(pairwise(words))
    for name, runtime in RUNTIMES.items():
        first, second, *others = runtime.output_flags.split()
        if (first, second) in pairs and set(others) <= set(words):
            index = pairs.index((first, second)) + 1
            model = flag_value(words[index:], "--model") or ""
            end = found[index].end()
            argv = [name, first, second, *others, "--model", model]
            return Launch(argv, _inserter(command[:end], command[end:]))
    for (flag, script), place in zip(pairs, found[1:], strict=True):
        if flag == "-c" and depth < _MAX_DEPTH and (inner := find_launch(script, depth + 1)):
            return _quoted(inner, command[: place.start()], command[place.end() :])
    return None


def _inserter(before: str, after: str) -> Callable[[Sequence[str]], str]:
    """Return a function that puts flags between two parts of a shell command."""
    return lambda flags: f"{before} {shlex.join(flags)}{after}"


def _quoted(inner: Launch, before: str, after: str) -> Launch:
    """Return the launch of a shell command that has `inner`'s command as one quoted word."""
    return Launch(inner.argv, lambda flags: before + shlex.quote(inner.with_flags(flags)) + after)

"""Finds the agent in a shell command that fullsend runs in its sandbox.

The program may be a name, a path or a variable. What marks an agent is the flags that make it print
its usage, which fullsend's own reader needs.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.launchers import flag_value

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

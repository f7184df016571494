from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar

from fullsend_otel._core.usage import UsageEvent
from fullsend_otel._sources.fields import Json

_MODEL_NAME = re.compile(r"[\w.:/@\[\]-]{1,100}")


@dataclass
class Invocation:
    """What is known of one start of an agent, apart from its output."""

    argv: Sequence[str] = ()
    # None for output that was recorded elsewhere: the agent's own files are then not read.
    env: Mapping[str, str] | None = None
    start_ns: int = 0
    # Lasts for the whole run, so that a resumed conversation can be told from a new one.
    memory: dict[str, Any] = field(default_factory=dict)
    # Limits are to hold while it runs, so usage that is not seen in time needs a warning.
    hard_cap: bool = False

    def arguments_of(self, program: str) -> Sequence[str] | None:
        """What follows `program` on the command line, or None if it is behind a script."""
        names = [PurePath(word).name for word in self.argv]
        return self.argv[names.index(program) + 1 :] if program in names else None

    def model_argument(self, program: str) -> str:
        model, own = "", self.arguments_of(program)
        words = ["", *(self.argv if own is None else own), ""]
        for before, word, after in zip(words, words[1:], words[2:], strict=False):
            if word == "--model" or (word == "-m" and "python" not in PurePath(before).name):
                model = after
            elif word.startswith("--model="):
                model = word.removeprefix("--model=")
        # Other programs take a message after -m, and that must not reach a span.
        return model if _MODEL_NAME.fullmatch(model) else ""


class Runtime(ABC):
    """Reads one iteration's output of one agent CLI."""

    name: ClassVar[str]
    # What makes the CLI print its usage.
    output_flags: ClassVar[str]
    provider = ""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation
        self.model = ""
        # Never the agent's own words: they can quote a prompt or a secret.
        self.error = ""
        # The agent has said its last word, and should exit by itself.
        self.finished = False
        # It stopped itself at a budget given on its command line.
        self.out_of_budget = False

    @staticmethod
    @abstractmethod
    def recognises(kind: str, event: Json) -> bool:
        """Whether no other runtime prints such an event. `kind` is its `type`."""

    @abstractmethod
    def read(self, kind: str, event: Json) -> Iterable[UsageEvent]: ...

    def poll(self) -> Iterable[UsageEvent]:
        """Usage that has become known by other means than the output."""
        return ()

    def close(self) -> Iterable[UsageEvent]:
        if not self.finished and not self.error:
            self.error = f"{self.name}'s output ended before its result"
        return ()

    def traces_itself(self) -> bool:
        """Whether the agent exports usage spans of its own into our trace."""
        return False

    @staticmethod
    def with_budget(argv: Sequence[str], remaining_usd: float) -> Sequence[str]:
        """The command line that makes the CLI itself stop at `remaining_usd`."""
        return argv

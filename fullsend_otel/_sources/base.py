"""What all agent CLIs' readers share: the `Runtime` base class, access to agents' own files, and
the failures that no retry can mend.
"""

from __future__ import annotations

import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from fullsend_otel._core.fields import Json, as_dict, as_str, json_object
from fullsend_otel._core.usage import PriceOf, UsageEvent
from fullsend_otel._sources.launchers import (
    flag_value,
    is_script,
    launched,
    with_words,
    without_flags,
)

# --------------------------------------------------------------------------------------------------
# `Runtime`, the base class of the agent CLIs' readers, and the values that it takes and gives.

_MODEL_NAME = re.compile(r"[\w.:/@\[\]-]{1,100}")
_MAIN_INPUTS = "command", "file_path", "filePath", "path", "pattern", "query", "url"


class Invocation(msgspec.Struct):
    """What is known of one start of an agent, apart from its output."""

    argv: Sequence[str] = ()
    # None for output that was recorded elsewhere: the agent's own files are then not read.
    env: Mapping[str, str] | None = None
    start_ns: int = 0
    # Lasts for the whole run, so that a resumed conversation can be told from a new one.
    memory: dict[str, Any] = msgspec.field(default_factory=dict)
    # Limits are to hold while the agent runs, so usage that is not seen in time needs a warning.
    hard_cap: bool = False
    proxied: bool = False

    def arguments_of(self, program: str) -> Sequence[str] | None:
        """Return what follows `program` on the command line, or None if it is behind a script."""
        name, arguments = launched(self.argv)
        if name == program:
            return arguments
        names = [PurePath(word).name for word in self.argv]
        return self.argv[names.index(program) + 1 :] if program in names else None

    def model_argument(self, program: str) -> str:
        """Return the model that the command line names for `program`, or "" if there is none."""
        model = ""
        own = self.arguments_of(program)
        words = ["", *(self.argv if own is None else own), ""]
        for before, word, after in zip(words, words[1:], words[2:], strict=False):
            if word == "--model" or (word == "-m" and "python" not in PurePath(before).name):
                model = after
            elif word.startswith("--model="):
                model = word.removeprefix("--model=")
        # Other programs take a message after -m, and that must not reach a span.
        return model if _MODEL_NAME.fullmatch(model) else ""


class BehindProxy(msgspec.Struct):
    """What an agent's launch may depend on, when its requests go through the proxy."""

    variables: Mapping[str, str]
    # For files that the agent is given. No other user can read it.
    folder: Path
    # The size of the limits that hold before each request. Each may be infinite.
    usd: float
    tokens: float
    price_of: PriceOf
    wraps_up: bool
    # A person is at its terminal, and there is a limit to show them.
    shows_status: bool = False
    limits_plan: bool = False

    @property
    def is_limited(self) -> bool:
        """Whether a limit on dollars, tokens or a plan holds before each request."""
        return self.limits_plan or min(self.usd, self.tokens) < math.inf


class Launch(NamedTuple):
    """A command line, and the variables to add to its environment."""

    argv: Sequence[str]
    variables: dict[str, str]


def is_on(env: Mapping[str, str], variable: str) -> bool:
    """Return whether an environment variable is set to 1, true, yes or on."""
    return env.get(variable, "").lower() in ("1", "true", "yes", "on")


class ProgressLine(NamedTuple):
    """Something to show a person who watches the agent. It never reaches a span."""

    # A "fragment" is a piece of a message, and "text" is a line of output that is no event.
    kind: Literal["message", "fragment", "tool", "answer", "text"]
    text: str


def said(kind: Literal["message", "fragment", "answer"], text: object) -> list[ProgressLine]:
    """Return a list of one `ProgressLine`, or an empty one if `text` is empty or is no string."""
    return [ProgressLine(kind, text)] if type(text) is str and text else []


def tool_said(name: object, inputs: object) -> ProgressLine:
    """Describe a tool call by its name and its main input, such as a command or a path."""
    subjects = (as_str(as_dict(inputs).get(key)) for key in (*_MAIN_INPUTS, "description"))
    return ProgressLine("tool", f"{as_str(name)} {next(filter(None, subjects), '')}")


class ToolPart(NamedTuple):
    """A tool's call or its result, for the search for loops."""

    call_id: object
    content: object
    is_result: bool = False
    # The subagent that made the call, or empty for the main agent.
    agent: str = ""


class Runtime(ABC):
    """Reads one iteration's output of one agent CLI."""

    name: ClassVar[str]
    # The flags that make the CLI print its usage, and those that let it change files.
    output_flags: ClassVar[str]
    permission_flags: ClassVar[str] = ""
    # Arguments with which the CLI runs unattended. With none of them it wants the terminal.
    unattended_words: ClassVar[tuple[str, ...]] = ()
    # A pattern for the start of the arguments with which it asks no model.
    free_subcommands: ClassVar[str] = ""
    # With any of these it hands the work to a service.
    background_subcommands: ClassVar[tuple[str, ...]] = ()
    background_flags: ClassVar[tuple[str, ...]] = ()
    # Keeps an interactive session from handing its requests to a daemon, which has no proxy.
    no_daemon_flag: ClassVar[str] = ""
    # What it prints, in place of JSON, when it stops at a budget from its command line.
    out_of_budget_text: ClassVar[str] = ""
    # The flags that choose a conversation, and whether each takes a value. The first resumes one.
    session_flags: ClassVar[Mapping[str, bool]] = {}
    # The flags with which it saves no conversation, or cannot go on with one.
    unresumable_flags: ClassVar[tuple[str, ...]] = ()
    # The header of its requests that has the conversation's id.
    session_header: ClassVar[str] = ""
    provider = ""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation
        self.model = ""
        # This reaches a span, so it is never the agent's own words: they can quote a secret.
        self.error = ""
        # The agent's own words for that error, and when the limit behind it resets, in Unix time.
        self.error_text = ""
        self.resets_at = 0.0
        # The agent has given its result, and should exit by itself.
        self.finished = False
        # The agent stopped itself at a budget given on its command line.
        self.out_of_budget = False
        # The tools that the agent asked for and was not permitted to use.
        self.denied: set[str] = set()
        # The agent was told that it may change no file, so it may not even have tried.
        self.read_only = False

    @staticmethod
    @abstractmethod
    def recognises(kind: str, event: Json) -> bool:
        """Return whether only this runtime prints such an event. `kind` is the event's `type`."""

    @abstractmethod
    def read(self, kind: str, event: Json) -> Iterable[UsageEvent]:
        """Return the usage events in one event of the output, and note the agent's state."""

    def identity(self, kind: str, event: Json) -> Hashable:
        """Return a key that the event shares only with a second printing of itself, or None."""
        return None

    def narrate(self, kind: str, event: Json) -> Iterable[ProgressLine]:
        """Return the messages and tool calls in an event. It is called before `read`."""
        return ()

    def tool_parts(self, kind: str, event: Json) -> Iterable[ToolPart]:
        """Return the tool calls and tool results in an event, for loop detection."""
        return ()

    def poll(self) -> Iterable[UsageEvent]:
        """Return the usage that has become known outside the output, as in the agent's files."""
        return ()

    def close(self) -> Iterable[UsageEvent]:
        """Return the last events once the output has ended, and set `error` if it ended early."""
        if not self.finished and not self.error:
            self.error = f"{self.name}'s output ended before its result"
        return ()

    @property
    def idle(self) -> bool:
        """Whether the agent has given its last result, and has nothing left to wait for."""
        return self.finished

    @property
    def usage_pending(self) -> bool:
        """Whether requests have been made whose usage only a later event will show."""
        return False

    def traces_itself(self) -> bool:
        """Return whether the agent exports usage spans of its own into our trace."""
        return False

    @staticmethod
    def prints_usage(arguments: Sequence[str]) -> bool:
        """Return whether these arguments of the CLI turn on the output that `read` needs."""
        return True

    @staticmethod
    def with_budget(argv: Sequence[str], remaining_usd: float) -> Sequence[str]:
        """Return the command line that makes the CLI itself stop at `remaining_usd`."""
        return argv

    @staticmethod
    def behind_proxy(argv: Sequence[str], proxy: BehindProxy) -> Launch:
        """Return the command line and variables with which a limit holds on all the CLI's work.

        The caller adds the proxy's own variables.
        """
        return Launch(argv, {})

    @classmethod
    def resuming(cls, argv: Sequence[str], session: str) -> Sequence[str]:
        """Return the command line that resumes a conversation, and adds its stdin to the prompt."""
        resume_flag = next(iter(cls.session_flags))
        return with_words(without_flags(argv, cls.session_flags), resume_flag, session)

    @classmethod
    def forbids_resuming(cls, argv: Sequence[str], session: str) -> str:
        """Return the word of a command line that keeps its conversation from going on, or ""."""
        own = launched(argv)[1]
        for flag in cls.unresumable_flags:
            if flag_value(own, flag) is not None:
                return flag
        return "-- in a script" if is_script(argv) and "--" in own else ""

    @staticmethod
    def as_input(argv: Sequence[str], prompt: str) -> str:
        """Return a prompt in the form in which this command line reads it from stdin."""
        return prompt

    @staticmethod
    def session_in_files(argv: Sequence[str], env: Mapping[str, str], since_ns: int) -> str:
        """Return the id of the first conversation in this directory since `since_ns`, or "".

        It is read from the CLI's own files.
        """
        return ""


# --------------------------------------------------------------------------------------------------
# Reads the files in which an agent CLI keeps its conversations.


def home(env: Mapping[str, str]) -> Path:
    """Return the home folder of a program that runs in this environment."""
    return Path(env.get("HOME") or os.path.expanduser("~"))


def claude_folder(env: Mapping[str, str]) -> Path:
    """Return the folder of Claude Code's settings and transcripts."""
    return Path(env.get("CLAUDE_CONFIG_DIR") or home(env) / ".claude")


def codex_folder(env: Mapping[str, str]) -> Path:
    """Return the folder of Codex's configuration and rollout files."""
    return Path(env.get("CODEX_HOME") or home(env) / ".codex")


def gemini_folder(env: Mapping[str, str]) -> Path:
    """Return the folder in which Gemini CLI has one for each project's conversations."""
    return Path(env.get("GEMINI_CLI_HOME") or home(env), ".gemini/tmp")


def pi_folder(argv: Sequence[str], env: Mapping[str, str]) -> Path:
    """Return the folder of pi's conversations in the current directory."""
    chosen = flag_value(launched(argv)[1], "--session-dir")
    if chosen := chosen or env.get("PI_CODING_AGENT_SESSION_DIR"):
        return Path(os.path.expanduser(chosen))
    project = re.sub(r"[/\\:]", "-", os.getcwd().removeprefix("/"))
    agent = os.path.expanduser(env.get("PI_CODING_AGENT_DIR") or home(env) / ".pi/agent")
    return Path(agent, "sessions", f"--{project}--")


def first_lines(folder: Path, pattern: str, since_ns: int) -> Iterator[Json]:
    """Yield the first line, as JSON, of each matching file changed since `since_ns`, by name."""
    for path in sorted(folder.glob(pattern)):
        with suppress(OSError):
            if path.is_file() and path.stat().st_mtime_ns >= since_ns:
                with path.open("rb") as file:
                    yield json_object(file.readline(2**20))


class Tail:
    """Follows files that only grow."""

    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}

    def new_lines(self, path: Path) -> Iterator[bytes]:
        """Yield the whole lines that the file has gained since it was last read."""
        with path.open("rb") as file:
            file.seek(self._offsets.setdefault(path, 0))
            for line in file:
                if line.endswith(b"\n"):
                    self._offsets[path] += len(line)
                    yield line
                else:
                    return


# --------------------------------------------------------------------------------------------------
# A bounded count of recent keys, by which readers drop events that are printed twice.

_REMEMBERED = 20_000


class Recent:
    """Counts how often each of the latest keys has been seen, in bounded memory."""

    def __init__(self) -> None:
        self._seen: dict[int, int] = {}

    def count(self, key: Hashable) -> int:
        """Count `key` once more, and return how often it has been seen."""
        digest = hash(key)
        seen = self._seen[digest] = self._seen.get(digest, 0) + 1
        if len(self._seen) > 2 * _REMEMBERED:
            self._seen = dict(islice(self._seen.items(), _REMEMBERED, None))
        return seen


# --------------------------------------------------------------------------------------------------
# Recognises the failures of an agent that no retry can mend.

# A limit that resets sooner than this is an ordinary rate limit, which a retry may get past.
_SHORT_WAIT_SECONDS = 120
# These patterns are compiled on first use, as most runs need none and they would slow each start.
_BAD_KEY = (
    r"(?i)(?:^|status |code\W{1,3}|Error: )401\b|authentication_(?:error|failed)|ProviderAuthError"
    r"|(?:invalid|incorrect|no)[ _](?:x-)?api[ _-]key|API[ _]key[ _](?:not valid|invalid|expired)"
    r"|not logged in|please run /login|oauth_org_not_allowed|(?:log|sign) in again"
)
_NO_CREDIT = (
    r"(?i)(?:^|status |code\W{1,3}|Error: )402\b|billing_error|credit balance|out of credits"
    r"|insufficient[ _](?:quota|credits|balance)|quota exceeded\. check your plan"
)
_USAGE_LIMIT = (
    r"(?i)usage[ _]limit|hit your (?:\w+ )?limit|(?:hour|weekly) limit|daily quota|quota will reset"
)
# Only words that tell a time are taken from the agent's text, as they reach a span.
_RESET = (
    r"(?i)(?:try again|resets?|regain access)"
    r"((?:[ ,]+(?:at|in|on|after|[AP]M|UTC|days?|hours?|minutes?"
    r"|seconds?|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
    r"|\d[\d:hms-]{0,10}(?:[ap]m|st|nd|rd|th)?|\([A-Za-z_/]{3,30}\))(?!\w)){1,8})"
)


class PermanentFailure(NamedTuple):
    """A failure that no retry can mend: its cause, and what the user can do about it."""

    cause: str
    advice: str


def permanent_failure(error_text: str, resets_at: float = 0) -> PermanentFailure | None:
    """Return the failure that an agent's error tells of, or None if a retry may get past it.

    `resets_at` is when the limit that the agent hit resets, in Unix time, or 0 if it is not known.
    """
    text = error_text[:4000].strip()
    if re.search(_BAD_KEY, text):
        return PermanentFailure(
            "its key or login was refused", "correct the key or log in, then run again"
        )
    if re.search(_NO_CREDIT, text):
        return PermanentFailure("its account has no credit left", "add credit, then run again")
    if time.time() + _SHORT_WAIT_SECONDS < resets_at < 1e11:
        when = f" at {datetime.fromtimestamp(resets_at, UTC):%Y-%m-%d %H:%M} UTC"
    elif re.search(_USAGE_LIMIT, text) and not resets_at:
        reset = re.search(_RESET, text)
        when = reset[1] if reset and re.search(r"\d", reset[1]) else ""
    else:
        return None
    cause = "it has reached a usage limit" + (f", which resets{when}" if when else "")
    return PermanentFailure(cause, "run again once the limit has reset")

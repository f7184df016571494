"""Reads Codex's output and rollout files, and gives its MCP servers the proxy."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise, takewhile
from pathlib import Path

from msgspec.structs import replace

from fullsend_otel._apis.base import ToolCalls, subagent_type
from fullsend_otel._core.fields import (
    Json,
    as_count,
    as_dict,
    as_dicts,
    as_str,
    json_object,
    value_at,
)
from fullsend_otel._core.usage import (
    NO_TOKENS,
    STANDARD,
    Billing,
    Context,
    Counts,
    DoubtfulTotal,
    MissingUsage,
    Notice,
    Request,
    Tokens,
    ToolEnd,
    ToolStart,
    UsageEvent,
)
from fullsend_otel._sources.base import (
    BehindProxy,
    Invocation,
    Launch,
    ProgressLine,
    Recent,
    Runtime,
    Tail,
    ToolPart,
    codex_folder,
    said,
    tool_said,
)
from fullsend_otel._sources.launchers import (
    changes_folder,
    flag_value,
    flag_values,
    is_script,
    launch_environment,
    launched,
    program_words,
    with_words,
    with_words_after,
)

# --------------------------------------------------------------------------------------------------
# Codex's rollout files: one for each thread, with a line for all that happens in it.

# There can be many sessions to search through.
_SEARCH_SECONDS = 0.2
_WANTED = re.compile(
    rb'"(session_meta|turn_context|thread_settings_applied|task_started|task_complete|token_count'
    rb'|token_usage_record|model_reroute|\w+_call(_output)?|receiver_thread_ids|agent_thread_id)"'
)
# Stands for a line that held usage and is not JSON.
TORN: Json = {"type": "torn"}


class Rollout:
    """Finds and follows one thread's rollout file.

    With no `env`, the output was recorded elsewhere, and there is no file to find.
    """

    def __init__(self, thread_id: str, env: Mapping[str, str] | None) -> None:
        self.path: Path | None = None
        self._id = thread_id
        self._sessions: Path | None = None
        self._tail = Tail()
        self._next_search = 0.0
        self._examined: set[str] = set()
        if env is not None and re.fullmatch(r"[\w-]+", thread_id):
            self._sessions = codex_folder(env) / "sessions"

    def may_search(self, now: bool) -> bool:
        """Return whether a search for files is due, as it always is with `now`.

        If it is, the wait for the next one starts.
        """
        if not now and time.monotonic() < self._next_search:
            return False
        self._next_search = time.monotonic() + _SEARCH_SECONDS
        return True

    def new_entries(self, search: bool) -> Iterator[Json]:
        """Yield the new entries that matter. With `search`, look for the file if it is unknown."""
        try:
            if self.path is None and self._sessions and search:
                self.path = next(self._sessions.glob(f"**/rollout-*-{self._id}.jsonl"), None)
            if self.path is None or not self.path.is_file():
                self.path = None
                return
            for line in self._tail.new_lines(self.path):
                if wanted := _WANTED.search(line):
                    yield json_object(line) or (TORN if wanted[1].startswith(b"token") else {})
        except OSError:
            self.path = None

    def new_subagents(self, since_ns: int) -> Iterator[str]:
        """Yield the ids of new threads whose files name this one as their parent.

        No event tells of the subagent that a review starts.
        """
        if not (self.path and self._sessions):
            return
        for folder in {self.path.parent, self._sessions / time.strftime("%Y/%m/%d")}:
            with suppress(OSError):
                for name in set(os.listdir(folder)) - self._examined:
                    path = folder / name
                    header = b"{}\n"
                    if path.is_file() and path.stat().st_mtime_ns > since_ns - 10**9:
                        with path.open("rb") as file:
                            header = file.readline()
                    if header.endswith(b"\n"):
                        self._examined.add(name)
                        meta = as_dict(json_object(header).get("payload"))
                        if meta.get("parent_thread_id") == self._id:
                            yield as_str(meta.get("id"))


def written_before(entry: Json, time_ns: int) -> bool:
    """Return whether an entry's timestamp is before `time_ns`. With none, it is not."""
    try:
        written = datetime.fromisoformat(as_str(entry.get("timestamp"))).timestamp()
    except ValueError:
        return False
    return written + 0.001 < time_ns / 1e9


# --------------------------------------------------------------------------------------------------
# One Codex thread's usage, from its rollout file and from the totals in the output.

_REFUSED_WRITE = re.compile("Read-only file system|Operation not permitted|patch rejected")
_TORN = MissingUsage(
    "a line of Codex's rollout file that held usage is torn, and could not be read"
)


class Conversation:
    """Counts one Codex thread's usage once, though its rollout file and the output both show it."""

    def __init__(
        self, thread_id: str, invocation: Invocation, model: str, is_subagent: bool = False
    ) -> None:
        self.model = model
        self.charged_model = ""
        self.billing: Billing = STANDARD
        self.is_subagent = is_subagent
        self.mid_turn = not is_subagent
        self.rollout = Rollout(thread_id, invocation.env)
        self.rollout_total = self._before_last_turn = NO_TOKENS
        self.subagents: set[str] = set()
        # The model that answers in this turn, by the model that was asked for.
        self.rerouted: dict[str, str] = {}
        self.read_only = self.write_refused = False
        self._id = thread_id
        self._invocation = invocation
        # The part of its total that is already charged, or is not ours to charge.
        self._counted: Tokens = invocation.memory.get(f"codex {thread_id}", NO_TOKENS)
        self._charged_this_turn = self._ended_with_total = self._has_records = False
        self._awaits_response = True
        # The totals that were charged from the rollout file, and that the output has yet to show.
        # Output that is held back can be turns behind the file.
        self._charged_ahead: set[Tokens] = set()
        self._records = Recent()
        self._tool_calls = ToolCalls()
        self._role = ""

    @property
    def lacks_usage(self) -> bool:
        """Whether the thread may have made a request whose usage has not been seen."""
        if self.rollout.path is None:
            return self.mid_turn or not self._ended_with_total
        return self._awaits_response and (self.mid_turn or self.is_subagent)

    @property
    def rollout_has_usage(self) -> bool:
        """Whether the rollout file has shown any usage."""
        return self._has_records or bool(self.rollout_total.total)

    def poll(self, *, must_exist: bool = False) -> Iterator[UsageEvent]:
        """Yield the usage that the rollout file has gained, and note the thread's new subagents.

        With `must_exist`, the search for files does not wait for its interval.
        """
        search = self.rollout.may_search(now=must_exist)
        entries = list(self.rollout.new_entries(search))
        self._has_records |= any(entry.get("type") == "token_usage_record" for entry in entries)
        for entry in entries:
            payload = as_dict(entry.get("payload"))
            kind = as_str(payload.get("type") or entry.get("type"))
            ours = not written_before(entry, self._invocation.start_ns)
            if kind == "token_usage_record":
                yield from self._record(payload, ours)
            elif kind == "token_count":
                yield from self._total(as_dict(payload.get("info")), ours)
            elif entry is TORN:
                yield _TORN
            else:
                self._note_settings(kind, payload)
                if ours:
                    self._note_progress(kind, payload)
        if search:
            self.subagents.update(self.rollout.new_subagents(self._invocation.start_ns))

    def end_turn(self, total: Tokens) -> Iterator[UsageEvent]:
        """End a turn, and yield the part of the output's `total` that is not yet charged."""
        self._ended_with_total = bool(total.total)
        if total in self._charged_ahead:
            self._charged_ahead = {each for each in self._charged_ahead if not total.covers(each)}
            self._charged_this_turn = True
        elif total.total:
            if not self._charged_this_turn and self._counted.covers(total):
                # A turn is never free, so this total does not build on the one that we know.
                earlier = self._before_last_turn
                self._counted = NO_TOKENS if earlier.covers(total) else earlier
            yield from self._charge(total.beyond(self._counted), total, self.model, summed=True)
        if not self._charged_this_turn:
            yield Counts(turns=1)
        self._charged_this_turn = self.mid_turn = False
        self.rerouted = {}

    def note_subagents(self, item: Json) -> None:
        """Remember the ids of the subagents' threads that an item names."""
        receivers = item.get("receiver_thread_ids")
        ids = [item.get("agent_thread_id"), *(receivers if type(receivers) is list else ())]
        self.subagents.update(filter(None, map(as_str, ids)))

    def _record(self, record: Json, ours: bool) -> Iterator[Request]:
        """Charge one request's own usage record.

        A fork's file may repeat the records of the thread that it forked.
        """
        tokens = tokens_in(as_dict(record.get("usage")))
        total = tokens_in(as_dict(record.get("thread_token_usage")))
        response_id = as_str(record.get("response_id"))
        if (response_id or total.total) and self._records.count((response_id, tokens, total)) > 1:
            return
        if ours and record.get("thread_id", self._id) == self._id:
            model = as_str(record.get("model")) or self.model
            total = total if total.total else self._counted + tokens
            for request in self._charge(tokens, total, model, summed=False):
                yield replace(request, id=response_id)

    def _total(self, info: Json, ours: bool) -> Iterator[Request]:
        """Charge the growth of the thread's total, which is all that older Codex versions write."""
        total = tokens_in(as_dict(info.get("total_token_usage")))
        if not total.total:
            return
        self.rollout_total = total
        tokens = total.beyond(self._counted)
        if not ours:
            self._counted = total
            return
        self._charged_ahead.add(total)
        # The first total of a fork includes the history that it inherited.
        last = tokens_in(as_dict(info.get("last_token_usage")))
        if last.total and tokens.covers(last):
            tokens = last
        yield from self._charge(NO_TOKENS if self._has_records else tokens, total, self.model)

    def _charge(
        self, tokens: Tokens, total: Tokens, model: str, summed: bool = False
    ) -> Iterator[Request]:
        """Yield a request for `tokens`, and remember that the thread is counted up to `total`."""
        self._counted += total.beyond(self._counted)
        if self._id:
            self._invocation.memory[f"codex {self._id}"] = self._counted
        if tokens.total:
            self._charged_this_turn = True
            self._awaits_response = False
            self.charged_model = self.rerouted.get(model, model)
            context = Context(
                f"codex {self._id}",
                subagent_id=self._id if self.is_subagent else "",
                subagent_type=self._role,
                results=self._tool_calls.take(),
            )
            yield Request(
                self.charged_model,
                tokens,
                turns=0 if self.is_subagent else 1,
                summed=summed,
                billing=self.billing,
                context=context,
            )

    def _note_settings(self, kind: str, payload: Json) -> None:
        if kind == "task_started":
            self._before_last_turn = self.rollout_total
        elif kind == "session_meta":
            self.billing = replace(self.billing, provider=as_str(payload.get("model_provider")))
            role = {"agent_type": payload.get("agent_role")}
            self._role = subagent_type("", role) if self.is_subagent else ""
        elif kind == "turn_context":
            self.model = as_str(payload.get("model")) or self.model
            self.read_only = as_dict(payload.get("sandbox_policy")).get("type") == "read-only"
        elif kind == "thread_settings_applied":
            settings = as_dict(payload.get("thread_settings"))
            self.model = as_str(settings.get("model")) or self.model
            provider = as_str(settings.get("model_provider_id")) or self.billing.provider
            self.billing = Billing(provider, as_str(settings.get("service_tier")))

    def _note_progress(self, kind: str, payload: Json) -> None:
        self.note_subagents(as_dict(payload.get("item")) or payload)
        if kind in ("task_started", "task_complete"):
            self._awaits_response = kind == "task_started"
        elif kind == "model_reroute":
            self.rerouted[as_str(payload.get("from_model"))] = as_str(payload.get("to_model"))
        elif kind.endswith("_call"):
            self._tool_calls.called(payload.get("call_id"), payload.get("name") or kind)
        elif kind.endswith("_call_output"):
            self._tool_calls.returned(payload.get("call_id"), payload.get("output"))
            self._awaits_response = True
            if self.read_only and _REFUSED_WRITE.search(str(payload.get("output"))):
                self.write_refused = True


def tokens_in(usage: Json) -> Tokens:
    """Return the tokens in one of Codex's usage objects, whose input includes the cache."""
    return Tokens.from_prompt(
        prompt=as_count(usage.get("input_tokens")),
        output=as_count(usage.get("output_tokens")),
        cache_read=as_count(usage.get("cached_input_tokens")),
        cache_write=as_count(usage.get("cache_write_input_tokens")),
        reasoning=as_count(usage.get("reasoning_output_tokens")),
    )


# --------------------------------------------------------------------------------------------------
# Gives Codex's MCP servers the proxy. Codex passes them only the variables that it is told to.

_CONFIG_FLAGS = ("-c", "--config")


def launch_codex(argv: Sequence[str], proxy: BehindProxy) -> Launch:
    """Add the proxy's variables to each local server's `env_vars`, after the user's own."""
    servers: dict[str, Json] = {}
    for layer in _config_layers(argv):
        for name, server in as_dict(layer.get("mcp_servers")).items():
            servers[name] = servers.get(name, {}) | as_dict(server)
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


# --------------------------------------------------------------------------------------------------
# Reads Codex's output, and the rollout files of its threads and their subagents.
#
# The output has no cost or model, and usage only at a turn's end, summed over the thread. A rollout
# file has the model and every request.

_KINDS = frozenset(
    {"thread.started", "turn.started", "turn.completed", "turn.failed"}
    | {"item.started", "item.updated", "item.completed"}
)
_TOOLS = frozenset(
    {"command_execution", "mcp_tool_call", "collab_tool_call", "web_search", "file_change"}
)
_NO_ROLLOUT = DoubtfulTotal(
    "Codex's rollout file is missing or unreadable, so usage is known only when a turn completes, "
    "and includes a resumed thread's turns from before this run; set CODEX_HOME as Codex has it"
)
_SUBAGENT = MissingUsage(
    "Codex ran a subagent, whose rollout file is missing or stops in mid-request"
)
_UNFINISHED = MissingUsage("a start of Codex ended before it gave its usage")
_REROUTED = re.compile(r"model rerouted: ([\w.:/-]+) -> ([\w.:/-]+)")

_IMAGE_FLAGS = ("-i", "--image")
_GOING_ON = ("resume", "fork")
# The flags whose value might be taken for a subcommand or a prompt.
_VALUE_FLAGS = (
    *("-c", "--config", "--enable", "--disable", "-m", "--model", "-p", "--profile", "-C", "--cd"),
    *("-s", "--sandbox", "-a", "--ask-for-approval", "--add-dir", "--local-provider", "--color"),
    *("-o", "--output-last-message", "--output-schema", "--thread-source"),
)


def _subcommands(arguments: Sequence[str]) -> list[str]:
    """Return the arguments before any `--` that may be subcommands: they are no flag's values."""
    own = takewhile(lambda word: word != "--", arguments)
    return [word for before, word in pairwise(["", *own]) if before not in _VALUE_FLAGS]


def _lasting_arguments(arguments: Sequence[str]) -> list[str]:
    """Return the arguments without the first prompt's images, or a choice of conversation.

    A prompt after `--` goes too. The conversation has all of these.
    """
    kept = []
    in_images = goes_on = False
    for before, word in pairwise(["", *takewhile(lambda word: word != "--", arguments)]):
        is_flag = word.startswith("-") and word != "-"
        if is_flag:
            in_images = word.partition("=")[0] in _IMAGE_FLAGS
        if before in _VALUE_FLAGS:
            kept.append(word)
        elif word in _GOING_ON:
            goes_on = True
        elif not (in_images or word in ("--last", "--all") or (goes_on and not is_flag)):
            kept.append(word)
        in_images = in_images and "=" not in word
    return kept


class Codex(Runtime):
    """The reader of the output of `codex exec --json`."""

    name = "codex"
    output_flags = "exec --json"
    permission_flags = "--sandbox workspace-write"
    unattended_words = ("exec", "e", "review")
    free_subcommands = (
        "archive|completion|delete|features|help|login|logout|mcp|plugin|unarchive|update"
    )
    background_subcommands = ("agents", "cloud", "queue", "remote-control")
    background_flags = ("--cloud", "--remote")
    no_daemon_flag = "--no-daemon"
    unresumable_flags = ("--ephemeral", "--worktree")
    session_header = "session-id"
    provider = "openai"

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._running: set[str] = set()
        self._answered = False
        self._turns = 0
        # A script may run several at once, and only their first events say which is which.
        self._threads: dict[str, Conversation] = {}
        self._subagents: dict[str, Conversation] = {}

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        return kind in _KINDS

    @staticmethod
    def prints_usage(arguments: Sequence[str]) -> bool:
        return "--json" in arguments or "--experimental-json" in arguments

    behind_proxy = staticmethod(launch_codex)

    @classmethod
    def resuming(cls, argv: Sequence[str], session: str) -> Sequence[str]:
        own = launched(argv)[1]
        if not is_script(argv):
            argv = [*program_words(argv), *_lasting_arguments(own)]
        if flag_value(own, "-C", "--cd") is None:
            argv = with_words(argv, "--cd", ".")  # or it works where the conversation began
        if set(own).isdisjoint(cls.unattended_words):
            return with_words(argv, "resume", session)
        return with_words(argv, "resume", session, "-")

    @classmethod
    def forbids_resuming(cls, argv: Sequence[str], session: str) -> str:
        own = launched(argv)[1]
        if "review" in _subcommands(own):
            return "review"
        if is_script(argv) and "--" not in own and _lasting_arguments(own) != list(own):
            return "--image, resume or fork in a script"
        return super().forbids_resuming(argv, session)

    def identity(self, kind: str, event: Json) -> Hashable:
        # Ids start again in each turn, and agents that run at once use the same ones.
        if kind == "turn.completed" or "id" in as_dict(event.get("item")):
            return (self._turns, repr(event)) if len(self._mid_turn()) < 2 else None
        return None

    def narrate(self, kind: str, event: Json) -> Iterable[ProgressLine]:
        item = as_dict(event.get("item"))
        tool = as_str(item.get("type"))
        if tool in ("web_search", "file_change") and kind == "item.completed":
            paths = " ".join(as_str(change.get("path")) for change in as_dicts(item.get("changes")))
            return [tool_said(tool, {"path": paths, **item})]
        if tool in _TOOLS - {"web_search", "file_change"}:
            begins = as_str(item.get("id")) not in self._running
            return [tool_said(item.get("tool") or "shell", item)] if begins else ()
        answers = tool == "agent_message" and kind == "item.completed"
        return said("message", item.get("text")) if answers else ()

    def tool_parts(self, kind: str, event: Json) -> Iterator[ToolPart]:
        item = as_dict(event.get("item"))
        if kind == "item.completed" and as_str(item.get("type")) in _TOOLS:
            # Only these show both the call and its result. The others keep their ids, so that no
            # two of them look like a repeat.
            is_whole = item["type"] in ("command_execution", "mcp_tool_call")
            yield ToolPart("", item | {"id": None} if is_whole else item)
            yield ToolPart("", None, is_result=True)

    def read(self, kind: str, event: Json) -> Iterator[UsageEvent]:
        if kind == "thread.started" or not self._threads:
            thread_id = as_str(event.get("thread_id"))
            self._answered = False
            known = self._threads.pop(thread_id, None)
            self._threads[thread_id] = known or Conversation(thread_id, self.invocation, self.model)
        latest = next(reversed(self._threads.values()))
        if kind in ("thread.started", "turn.started"):
            self.finished = False
            latest.mid_turn = True
            self._turns += 1
        elif kind in ("item.started", "item.completed"):
            yield from self._item(kind, as_dict(event.get("item")), latest)
        elif kind in ("turn.completed", "turn.failed"):
            self.error = "codex reported a failed turn" if kind == "turn.failed" else ""
            self.error_text = str(as_dict(event.get("error")).get("message") or "")
            yield from self._turn_end(
                self._mid_turn() or [latest], tokens_in(as_dict(event.get("usage")))
            )
            self.finished = True

    def poll(self) -> Iterator[UsageEvent]:
        for thread in self._mid_turn():
            yield from thread.poll()
            self.model = thread.charged_model or thread.model or self.model
        yield from self._poll_subagents(must_exist=False)

    def close(self) -> Iterator[UsageEvent]:
        super().close()
        yield from self._catch_up(self._threads.values())
        yield from self._poll_subagents(must_exist=True)
        if any(thread.write_refused for thread in self._threads.values()):
            self.denied.add("writing files")
        self.read_only = any(thread.read_only for thread in self._threads.values())
        if any(thread.lacks_usage for thread in self._threads.values()):
            yield _UNFINISHED
        elif any(thread.lacks_usage for thread in self._subagents.values()):
            yield _SUBAGENT

    def _item(self, kind: str, item: Json, thread: Conversation) -> Iterator[UsageEvent]:
        tool, item_id = as_str(item.get("type")), as_str(item.get("id"))
        if tool == "error" and (route := _REROUTED.match(as_str(item.get("message")))):
            thread.rerouted[route[1]] = route[2]
            thread.model = thread.model or route[1]
            yield Notice(f"Codex was rerouted from {route[1]} to {route[2]}, whose price counts")
        elif tool != "error" and not self._answered:
            self._answered = True
            yield from self._catch_up([thread])
        if tool not in _TOOLS:
            return
        thread.note_subagents(item)
        if item_id not in self._running:
            self._running.add(item_id)
            yield ToolStart(item_id, as_str(item.get("tool")) or tool)
        if kind == "item.completed":
            self._running.discard(item_id)
            yield ToolEnd(item_id, failed=item.get("status") in ("failed", "declined"))
            yield Counts(tool_calls=max(0, len(as_dicts(item.get("changes"))) - 1))
            if item.get("status") == "declined":
                self.denied.add(tool)
            # Opening a page that was found has no fee.
            if (
                tool == "web_search"
                and as_dict(item.get("action")).get("type", "search") == "search"
            ):
                search = {"web_searches": 1}
                yield Request(thread.model, turns=0, billing=thread.billing, details=search)

    def _turn_end(self, candidates: list[Conversation], total: Tokens) -> Iterator[UsageEvent]:
        """End the turn of the thread that `total` fits best, as the event names no thread."""
        yield from self._catch_up(candidates)
        if not total.total and len(candidates) > 1:
            return  # nothing says which one has ended, so all are still followed
        thread = max(
            reversed(candidates),
            key=lambda each: (each.rollout_total == total, not each.rollout_total.total),
        )
        if total.total and not thread.rollout_has_usage and self.invocation.env is not None:
            yield _NO_ROLLOUT
        yield from thread.end_turn(total)

    def _mid_turn(self) -> list[Conversation]:
        return [thread for thread in self._threads.values() if thread.mid_turn]

    def _poll_subagents(self, must_exist: bool) -> Iterator[UsageEvent]:
        threads = [*self._threads.values(), *self._subagents.values()]
        for thread in threads:  # the list grows, as subagents start subagents
            if thread.is_subagent:
                yield from thread.poll(must_exist=must_exist)
            for new in sorted(thread.subagents - self._subagents.keys() - self._threads.keys()):
                subagent = Conversation(new, self.invocation, thread.model, is_subagent=True)
                subagent.billing = thread.billing
                self._subagents[new] = subagent
                threads.append(subagent)

    def _catch_up(self, threads: Iterable[Conversation]) -> Iterator[UsageEvent]:
        """Read the rollout files at a moment when they must exist."""
        for thread in threads:
            yield from thread.poll(must_exist=True)
            self.model = thread.charged_model or thread.model or self.model
            if thread.rollout.path is None and self.invocation.env is not None:
                yield _NO_ROLLOUT

"""Reads Codex's output, and the rollout files of its threads and their subagents.

The output has no cost or model, and usage only at a turn's end, summed over the thread. A rollout
file has the model and every request.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence

from fullsend_otel._core.fields import Json, label, table, tables
from fullsend_otel._core.usage import (
    Counts,
    DoubtfulTotal,
    Notice,
    Request,
    Tokens,
    ToolEnd,
    ToolStart,
    Unseen,
    UsageEvent,
)
from fullsend_otel._sources.base import Invocation, Runtime, Said, ToolPart, said, tool_said
from fullsend_otel._sources.codex_conversation import Conversation, tokens_in
from fullsend_otel._sources.codex_launch import launch_codex
from fullsend_otel._sources.launchers import launched, with_words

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
_SUBAGENT = Unseen("Codex ran a subagent, whose rollout file is missing or stops in mid-request")
_UNFINISHED = Unseen("a start of Codex ended before it gave its usage")
_REROUTED = re.compile(r"model rerouted: ([\w.:/-]+) -> ([\w.:/-]+)")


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
        if "resume" in own:
            return argv
        if not set(own) & set(cls.unattended_words):
            return with_words(argv, "resume", session)
        # The old prompt, after `--`, is in the conversation.
        if "--" in own and list(argv[-len(own) :]) == list(own):
            argv = argv[: len(argv) - len(own) + own.index("--")]
        return with_words(argv, "resume", session, "-")

    def identity(self, kind: str, event: Json) -> Hashable:
        # Ids start again in each turn, and agents that run at once use the same ones.
        if kind == "turn.completed" or "id" in table(event.get("item")):
            return (self._turns, repr(event)) if len(self._mid_turn()) < 2 else None
        return None

    def narrate(self, kind: str, event: Json) -> Iterable[Said]:
        item = table(event.get("item"))
        tool = label(item.get("type"))
        if tool in ("web_search", "file_change") and kind == "item.completed":
            paths = " ".join(label(change.get("path")) for change in tables(item.get("changes")))
            return [tool_said(tool, {"path": paths, **item})]
        if tool in _TOOLS - {"web_search", "file_change"}:
            begins = label(item.get("id")) not in self._running
            return [tool_said(item.get("tool") or "shell", item)] if begins else ()
        answers = tool == "agent_message" and kind == "item.completed"
        return said("message", item.get("text")) if answers else ()

    def tool_parts(self, kind: str, event: Json) -> Iterator[ToolPart]:
        item = table(event.get("item"))
        if kind == "item.completed" and label(item.get("type")) in _TOOLS:
            # Only these show both the call and its result. The others keep their ids, so that no
            # two of them look like a repeat.
            is_whole = item["type"] in ("command_execution", "mcp_tool_call")
            yield ToolPart("", item | {"id": None} if is_whole else item)
            yield ToolPart("", None, is_result=True)

    def read(self, kind: str, event: Json) -> Iterator[UsageEvent]:
        if kind == "thread.started" or not self._threads:
            thread_id = label(event.get("thread_id"))
            self._answered = False
            known = self._threads.pop(thread_id, None)
            self._threads[thread_id] = known or Conversation(thread_id, self.invocation, self.model)
        latest = next(reversed(self._threads.values()))
        if kind in ("thread.started", "turn.started"):
            self.finished = False
            latest.mid_turn = True
            self._turns += 1
        elif kind in ("item.started", "item.completed"):
            yield from self._item(kind, table(event.get("item")), latest)
        elif kind in ("turn.completed", "turn.failed"):
            self.error = "codex reported a failed turn" if kind == "turn.failed" else ""
            self.error_text = str(table(event.get("error")).get("message") or "")
            yield from self._turn_end(
                self._mid_turn() or [latest], tokens_in(table(event.get("usage")))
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
        tool, item_id = label(item.get("type")), label(item.get("id"))
        if tool == "error" and (route := _REROUTED.match(label(item.get("message")))):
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
            yield ToolStart(item_id, label(item.get("tool")) or tool)
        if kind == "item.completed":
            self._running.discard(item_id)
            yield ToolEnd(item_id, failed=item.get("status") in ("failed", "declined"))
            yield Counts(tool_calls=max(0, len(tables(item.get("changes"))) - 1))
            if item.get("status") == "declined":
                self.denied.add(tool)
            # Opening a page that was found has no fee.
            if tool == "web_search" and table(item.get("action")).get("type", "search") == "search":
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

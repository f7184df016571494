"""Reads pi's output.

Every request has its tokens and cost in `message_end`, and other events repeat them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from fullsend_otel._apis.base import ToolCalls
from fullsend_otel._core.fields import Json, as_count, as_dict, as_dicts, as_str, as_usd
from fullsend_otel._core.usage import (
    Billing,
    Context,
    Failure,
    MissingUsage,
    Request,
    Tokens,
    ToolEnd,
    ToolStart,
    UsageEvent,
)
from fullsend_otel._sources.base import (
    Invocation,
    ProgressLine,
    Recent,
    Runtime,
    ToolPart,
    first_lines,
    pi_folder,
    said,
    tool_said,
)
from fullsend_otel._sources.launchers import flag_value

_KINDS = frozenset(
    {"agent_start", "agent_end", "message_update", "compaction_start", "compaction_end"}
    | {"tool_execution_start", "tool_execution_end", "entry_appended"}
)
# The usual names of extensions' tools that start another pi.
_SUBAGENT_TOOLS = ("subagent", "agent", "task")
_SUBAGENT = MissingUsage("pi ran a subagent, whose spend is not in its output")
_UNFINISHED = MissingUsage("pi began a request, and ended before it gave that request's usage")


class Pi(Runtime):
    """The reader of the output of `pi --mode json` and `pi --mode rpc`."""

    name = "pi"
    output_flags = "--mode json"
    unattended_words = ("-p", "--print", "--mode")
    free_subcommands = "auth|config|install|list|mcp|remove|uninstall|update"
    session_flags = {  # noqa: RUF012
        **dict.fromkeys(("--session", "--session-id", "--fork"), True),
        **dict.fromkeys(("--continue", "-c", "--resume", "-r"), False),
    }
    unresumable_flags = ("--no-session",)

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        # A script may run several agents at once. Each open request is beside its timestamp.
        self._open: list[tuple[object, Request]] = []
        self._seen = Recent()
        self._requests = self._compacting = self._subagents = 0
        self._copies = 1
        self._tool_calls = ToolCalls()
        self._conversation = os.urandom(8).hex()
        self._is_pi = self._answered = self._ended = False

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        if kind in ("message_start", "message_end"):
            message = as_dict(event.get("message"))
            return "timestamp" in message or "stopReason" in message
        return kind in _KINDS or (kind == "session" and "version" in event and "cwd" in event)

    @staticmethod
    def prints_usage(arguments: Sequence[str]) -> bool:
        return flag_value(arguments, "--mode") in ("json", "rpc")

    @staticmethod
    def session_in_files(argv: Sequence[str], env: Mapping[str, str], since_ns: int) -> str:
        headers = first_lines(pi_folder(argv, env), "*.jsonl", since_ns)
        return next((as_str(h.get("id")) for h in headers if h.get("cwd") == os.getcwd()), "")

    def tool_parts(self, kind: str, event: Json) -> Iterator[ToolPart]:
        if kind == "tool_execution_start":
            yield ToolPart(event.get("toolCallId"), [event.get("toolName"), event.get("args")])
        elif kind == "tool_execution_end":
            content = as_dict(event.get("result")).get("content")
            yield ToolPart(event.get("toolCallId"), content, is_result=True)

    def narrate(self, kind: str, event: Json) -> Iterable[ProgressLine]:
        message = as_dict(event.get("message"))
        if kind == "tool_execution_start":
            return [tool_said(event.get("toolName"), event.get("args"))]
        if kind == "message_end" and message.get("role") == "assistant":
            texts = (block.get("text") for block in as_dicts(message.get("content")))
            return said("message", "".join(text for text in texts if type(text) is str))
        return ()

    def read(self, kind: str, event: Json) -> Iterable[UsageEvent]:
        self._is_pi |= kind in ("session", "message_start", "message_end")
        if kind == "message_update":
            return self._in_flight(as_dict(event.get("usage")))
        if kind == "agent_start":
            self.finished = self._ended = False
        elif kind == "agent_end":
            self.finished = self._ended = event.get("willRetry") is not True
        elif kind == "compaction_start":
            self._compacting += 1
        elif kind == "session":
            # pi's events name no session. Agents that print the same header may agree in all else.
            self._copies = max(self._copies, self._seen.count(repr(event)))
            self._conversation = as_str(event.get("id")) or self._conversation
        elif self.recognises(kind, event) and not self._is_repeat(kind, event):
            return self._read_new_event(kind, event)
        return ()

    def close(self) -> list[UsageEvent]:
        if not self._is_pi:
            return []  # other programs log an `agent_start` too
        self.finished = self._answered and self._ended
        super().close()
        if self._subagents > 0:
            return [_SUBAGENT]
        return [_UNFINISHED] if self._open or self._compacting > 0 else []

    @property
    def idle(self) -> bool:
        awaits_input = flag_value(self.invocation.arguments_of(self.name) or (), "--mode") == "rpc"
        return self._ended and self._compacting <= 0 and not awaits_input

    def _is_repeat(self, kind: str, event: Json) -> bool:
        """Return whether an event is a second printing, and not another agent's identical one."""
        inner = as_dict(event.get("message") or event.get("entry") or event.get("result"))
        stamp = inner.get("timestamp") or inner.get("firstKeptEntryId") or event.get("toolCallId")
        if not stamp or self._seen.count(repr(event)) <= self._copies:
            return False
        if inner.get("role") != "assistant":
            return True
        # A response that begins and ends again is another one, however alike it looks.
        still_open = sum(begun == stamp for begun, _ in self._open)
        return still_open >= self._copies if kind == "message_start" else not still_open

    def _read_new_event(self, kind: str, event: Json) -> Iterable[UsageEvent]:
        if kind == "tool_execution_start":
            if as_str(event.get("toolName")).lower() in _SUBAGENT_TOOLS:
                self._subagents += 1
            self._tool_calls.called(event.get("toolCallId"), event.get("toolName"))
            return [ToolStart(as_str(event.get("toolCallId")), as_str(event.get("toolName")))]
        if kind == "tool_execution_end":
            content = as_dict(event.get("result")).get("content")
            self._tool_calls.returned(event.get("toolCallId"), content)
            return [ToolEnd(as_str(event.get("toolCallId")), failed=event.get("isError") is True)]
        if kind == "compaction_end":
            self._compacting -= 1
            return self._side_request(as_dict(event.get("result")))
        if kind == "entry_appended":
            return self._side_request(as_dict(event.get("entry")))
        message = as_dict(event.get("message"))
        if message.get("role") == "assistant":
            return self._start(message) if kind == "message_start" else self._end(message)
        if kind == "message_end" and message.get("role") == "toolResult" and message.get("usage"):
            if as_str(message.get("toolName")).lower() in _SUBAGENT_TOOLS:
                self._subagents -= 1
            return self._side_request(message)
        return ()

    def _start(self, message: Json) -> Iterable[UsageEvent]:
        self.finished = False
        self._open.append((message.get("timestamp"), self._new_request(message)))
        return self._in_flight(as_dict(message.get("usage")), new=True)

    def _in_flight(self, usage: Json, new: bool = False) -> Iterable[UsageEvent]:
        """Return a provisional request for an open request's input, once that is known.

        The input is paid for even if the answer never ends.
        """
        waiting = [index for index, (_, each) in enumerate(self._open) if not each.tokens.total]
        if not waiting:
            return ()
        tokens = replace(_tokens(usage), output=0)
        if not tokens.total:
            return ()
        if not new and any(each.tokens == tokens for _, each in self._open):
            return ()  # an update of another agent's request
        stamp, request = self._open[waiting[-1]]
        request = replace(request, tokens=tokens)
        self._open[waiting[-1]] = stamp, request
        return [replace(request, turns=0, provisional=True)]

    def _end(self, message: Json) -> Iterable[UsageEvent]:
        stop, usage = as_str(message.get("stopReason")), as_dict(message.get("usage"))
        self.error = f"pi stopped with {stop}" if stop in ("error", "aborted") else ""
        self.error_text = str(message.get("errorMessage") or "")
        self.finished = stop == "stop"
        self._answered = True
        request = replace(self._new_request(message), tokens=_tokens(usage), cost_usd=_cost(usage))
        if self._open:
            stamps = [stamp for stamp, _ in self._open]
            stamp = message.get("timestamp")
            _, begun = self._open.pop(stamps.index(stamp) if stamp in stamps else -1)
            request = replace(request, id=begun.id, context=begun.context)
        if stop == "error" and not request.tokens.total:
            return [request, Failure(Request(self.model, turns=0, error="failed"))]
        return [request]

    def _new_request(self, message: Json) -> Request:
        self.model = as_str(message.get("responseModel") or message.get("model")) or self.model
        self.provider = as_str(message.get("provider")) or self.provider
        self._requests += 1
        asked = as_str(message.get("model")) or self.model
        return Request(
            self.model,
            id=f"pi {self._requests}",
            id_is_made_up=True,
            billing=Billing(self.provider, names=() if asked == self.model else (asked,)),
            context=Context(self._conversation, results=self._tool_calls.take()),
        )

    def _side_request(self, holder: Json) -> Iterable[UsageEvent]:
        """Return usage that is no turn: a compaction, a tool's model calls, or cache warming."""
        if not (usage := as_dict(holder.get("usage"))):
            return ()
        model = as_str(holder.get("model")) or self.model
        billing = Billing(as_str(holder.get("provider")) or self.provider)
        summed = "toolCallId" in holder
        return [
            Request(model, _tokens(usage), _cost(usage), turns=0, summed=summed, billing=billing)
        ]


def _cost(usage: Json) -> float | None:
    return as_usd(as_dict(usage.get("cost")).get("total"))


def _tokens(usage: Json) -> Tokens:
    return Tokens(
        input=as_count(usage.get("input")),
        output=as_count(usage.get("output")),
        cache_read=as_count(usage.get("cacheRead")),
        cache_write=as_count(usage.get("cacheWrite")),
        cache_write_1h=as_count(usage.get("cacheWrite1h")),
        reasoning=as_count(usage.get("reasoning")),
    )

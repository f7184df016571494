"""Reads opencode's output. Each request has its tokens and cost in `step_finish`, but no model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from time import time

from fullsend_otel._apis.base import ToolCalls
from fullsend_otel._core.fields import Json, as_count, as_dict, as_str, as_usd
from fullsend_otel._core.usage import (
    Billing,
    Context,
    MissingUsage,
    Request,
    Tokens,
    ToolEnd,
    ToolStart,
    UsageEvent,
)
from fullsend_otel._sources.base import Invocation, ProgressLine, Runtime, ToolPart, said, tool_said
from fullsend_otel._sources.launchers import flag_value

_FAILED = "opencode reported an error"
_SUBAGENT = MissingUsage("opencode ran a subagent, whose spend is not in its output")
_UNFINISHED = MissingUsage("opencode began a step, and ended before it gave that step's usage")


class Opencode(Runtime):
    """The reader of the output of `opencode run --format json`."""

    name = "opencode"
    output_flags = "run --format json"
    unattended_words = ("run",)
    free_subcommands = (
        "auth|completion|db|export|import|mcp|models|providers|session|stats|uninstall|upgrade"
    )
    background_subcommands = ("attach",)
    background_flags = ("--attach",)
    permission_flags = "--auto"
    session_flags = {  # noqa: RUF012
        **dict.fromkeys(("--session", "-s"), True),
        **dict.fromkeys(("--continue", "-c", "--fork"), False),
    }
    session_header = "x-opencode-session-id"

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        provider, slash, model = invocation.model_argument(self.name).partition("/")
        if slash:
            self.provider, self.model = provider, model
        self._open_steps: Counter[str] = Counter()
        self._tool_calls = ToolCalls()
        self._step_context = Context("")
        self._failed_session: str | None = None

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        return kind == "step_finish" or (
            "sessionID" in event and ("part" in event or kind == "error")
        )

    @staticmethod
    def prints_usage(arguments: Sequence[str]) -> bool:
        return flag_value(arguments, "--format") == "json"

    def identity(self, kind: str, event: Json) -> Hashable:
        part_id = as_str(as_dict(event.get("part")).get("id"))
        return (kind, as_str(event.get("sessionID")), part_id) if part_id else None

    def narrate(self, kind: str, event: Json) -> Iterable[ProgressLine]:
        part = as_dict(event.get("part"))
        if kind == "tool_use":
            return [tool_said(part.get("tool"), as_dict(part.get("state")).get("input"))]
        return said("message", part.get("text")) if kind == "text" else ()

    def tool_parts(self, kind: str, event: Json) -> Iterator[ToolPart]:
        if kind == "tool_use":
            part = as_dict(event.get("part"))
            state = as_dict(part.get("state"))
            yield ToolPart("", [part.get("tool"), state.get("input")])
            yield ToolPart("", [state.get("output"), state.get("error")], is_result=True)

    def read(self, kind: str, event: Json) -> Iterator[UsageEvent]:
        part, session = as_dict(event.get("part")), as_str(event.get("sessionID"))
        if kind == "step_start":
            self.finished = False
            self._open_steps[session] += 1
            self._step_context = Context(session, results=self._tool_calls.take(session))
        elif kind == "step_finish":
            self.finished = part.get("reason") != "tool-calls"
            if part.get("reason") == "error":
                self.error, self._failed_session = _FAILED, session
            elif self.finished and session != self._failed_session:
                self.error = ""  # a script has started opencode again
            self._open_steps[session] = max(0, self._open_steps[session] - 1)
            tokens, cost = _tokens(as_dict(part.get("tokens"))), as_usd(part.get("cost"))
            context = self._step_context
            if context.conversation != session:
                context = Context(session)
            yield Request(self.model, tokens, cost, billing=Billing(self.provider), context=context)
        elif kind == "tool_use":
            call_id, tool = as_str(part.get("callID")), as_str(part.get("tool"))
            state = as_dict(part.get("state"))
            self._tool_calls.called(call_id, tool)
            self._tool_calls.returned(call_id, state.get("output"), session)
            yield ToolStart(call_id, tool)
            yield ToolEnd(call_id, failed=state.get("status") == "error")
            if "rejected permission" in as_str(state.get("error")):
                self.denied.add(tool)
            elif tool == "task":
                yield _SUBAGENT
        elif kind == "error":
            self.error, self._failed_session = _FAILED, session
            self._note_cause(as_dict(event.get("error")))

    def close(self) -> list[UsageEvent]:
        # opencode has no closing event whose absence would tell of a failure.
        return [_UNFINISHED] if self._open_steps.total() else []

    def _note_cause(self, error: Json) -> None:
        data = as_dict(error.get("data"))
        words = data.get("responseBody") or data.get("message") or ""
        self.error_text = f"{error.get('name')} (status {data.get('statusCode')}): {words}"
        wait = as_str(as_dict(data.get("responseHeaders")).get("retry-after"))
        self.resets_at = time() + int(wait) if wait.isdecimal() else 0.0


def _tokens(tokens: Json) -> Tokens:
    cache = as_dict(tokens.get("cache"))
    reasoning = as_count(tokens.get("reasoning"))
    return Tokens(
        input=as_count(tokens.get("input")),
        output=as_count(tokens.get("output")) + reasoning,
        cache_read=as_count(cache.get("read")),
        cache_write=as_count(cache.get("write")),
        reasoning=reasoning,
    )

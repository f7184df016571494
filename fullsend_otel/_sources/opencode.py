"""opencode. Every request has its tokens and cost in `step_finish`, but no model."""

from __future__ import annotations

from collections.abc import Iterator

from fullsend_otel._core.usage import Notice, Request, Tokens, ToolEnd, ToolStart, UsageEvent
from fullsend_otel._sources.base import Invocation, Runtime
from fullsend_otel._sources.fields import Json, count, label, money, table

_SUBAGENT = Notice("opencode ran a subagent, whose spend is not in its output and is not counted")


class Opencode(Runtime):
    name = "opencode"
    output_flags = "run --format json"

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        provider, slash, model = invocation.model_argument(self.name).partition("/")
        if slash:
            self.provider, self.model = provider, model

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        return kind == "step_finish" or (
            "sessionID" in event and ("part" in event or kind == "error")
        )

    def read(self, kind: str, event: Json) -> Iterator[UsageEvent]:
        part = table(event.get("part"))
        if kind == "step_start":
            self.finished = False
        elif kind == "step_finish":
            self.finished = part.get("reason") != "tool-calls"
            if self.finished:
                self.error = ""
            yield Request(self.model, _tokens(table(part.get("tokens"))), money(part.get("cost")))
        elif kind == "tool_use":
            call_id, tool = label(part.get("callID")), label(part.get("tool"))
            yield ToolStart(call_id, tool)
            yield ToolEnd(call_id, table(part.get("state")).get("status") == "error")
            if tool == "task":
                yield _SUBAGENT
        elif kind == "error":
            self.error = "opencode reported an error"

    def close(self) -> tuple[()]:
        return ()  # it has no closing event whose absence would tell of a failure


def _tokens(tokens: Json) -> Tokens:
    cache, reasoning = table(tokens.get("cache")), count(tokens.get("reasoning"))
    return Tokens(
        count(tokens.get("input")),
        count(tokens.get("output")) + reasoning,
        count(cache.get("read")),
        count(cache.get("write")),
        reasoning=reasoning,
    )

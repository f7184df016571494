"""pi. Every request has its tokens and cost in `message_end`, and other events repeat them."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from fullsend_otel._core.usage import Request, Tokens, ToolEnd, ToolStart, UsageEvent
from fullsend_otel._sources.base import Invocation, Runtime
from fullsend_otel._sources.fields import Json, count, label, money, table

_KINDS = frozenset(
    {"agent_start", "agent_end", "message_update", "compaction_start", "compaction_end"}
    | {"tool_execution_start", "tool_execution_end"}
)


class Pi(Runtime):
    name = "pi"
    output_flags = "--mode json"

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._requests = 0
        self._is_pi = self._answered = self._ended = self._input_known = False

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        if kind in ("message_start", "message_end"):
            return (
                "timestamp" in (message := table(event.get("message"))) or "stopReason" in message
            )
        return kind in _KINDS or (kind == "session" and "version" in event and "cwd" in event)

    def read(self, kind: str, event: Json) -> Iterable[UsageEvent]:
        self._is_pi |= kind in ("session", "message_start", "message_end")
        if kind in ("message_start", "message_end"):
            return self._message(kind, table(event.get("message")))
        if kind == "message_update" and not self._input_known:
            return self._in_flight(table(event.get("usage")))
        if kind == "tool_execution_start":
            return [ToolStart(label(event.get("toolCallId")), label(event.get("toolName")))]
        if kind == "tool_execution_end":
            return [ToolEnd(label(event.get("toolCallId")), event.get("isError") is True)]
        if kind == "compaction_end":
            usage = table(table(event.get("result")).get("usage"))
            return [Request(self.model, _tokens(usage), _cost(usage), turns=0)] if usage else []
        if kind == "agent_start":
            self.finished = self._ended = False
        elif kind == "agent_end":
            self.finished = self._ended = event.get("willRetry") is not True
        return ()

    def _message(self, kind: str, message: Json) -> Iterable[UsageEvent]:
        if message.get("role") != "assistant":
            return ()
        self.model = label(message.get("model")) or self.model
        self.provider = label(message.get("provider")) or self.provider
        usage = table(message.get("usage"))
        if kind == "message_start":
            self._requests += 1
            self.finished = False
            return self._in_flight(usage)
        stop = label(message.get("stopReason"))
        self.error = f"pi stopped with {stop}" if stop in ("error", "aborted") else ""
        self.finished = stop == "stop"
        self._answered = self._input_known = True
        return [self._request(_tokens(usage), _cost(usage))]

    def _in_flight(self, usage: Json) -> Iterable[UsageEvent]:
        """The input is paid for even if the answer never ends."""
        tokens = replace(_tokens(usage), output=0)
        self._input_known = bool(tokens.total)
        if not tokens.total:
            return ()
        return [replace(self._request(tokens, None), turns=0, provisional=True)]

    def _request(self, tokens: Tokens, cost: float | None) -> Request:
        return Request(self.model, tokens, cost, f"pi {self._requests}")

    def close(self) -> Iterable[UsageEvent]:
        if not self._is_pi:
            return ()  # other programs log an `agent_start` too
        self.finished = self._answered and self._ended
        return super().close()


def _cost(usage: Json) -> float | None:
    return money(table(usage.get("cost")).get("total"))


def _tokens(usage: Json) -> Tokens:
    return Tokens(
        count(usage.get("input")),
        count(usage.get("output")),
        count(usage.get("cacheRead")),
        count(usage.get("cacheWrite")),
        count(usage.get("cacheWrite1h")),
        count(usage.get("reasoning")),
    )

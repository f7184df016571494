"""Gemini CLI. Tokens come once, in the final result, and there is no cost."""

from __future__ import annotations

from collections.abc import Iterator

from fullsend_otel._core.usage import (
    Counts,
    Notice,
    Request,
    Tokens,
    ToolEnd,
    ToolStart,
    Unseen,
    UsageEvent,
)
from fullsend_otel._sources.base import Invocation, Runtime
from fullsend_otel._sources.fields import Json, count, label, table

_NOT_LIVE = Notice(
    "Gemini CLI gives its usage only at its end, so the hard cap counts its dollars and tokens "
    "only between iterations; --max-turns and --max-tool-calls do hold while it runs"
)


class Gemini(Runtime):
    name = "gemini"
    output_flags = "--output-format stream-json"
    provider = "gcp.gemini"

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._answering = False
        self._awaited_results = 0

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        if kind == "init":
            return "session_id" in event and "model" in event
        if kind == "result":
            return "stats" in event and "status" in event
        return not kind and (
            "models" in table(event.get("stats")) or ("session_id" in event and "error" in event)
        )

    def read(self, kind: str, event: Json) -> Iterator[UsageEvent]:
        if kind == "init":
            self.model, self.finished = label(event.get("model")), False
            self._awaited_results += 1
            if self.invocation.hard_cap:
                yield _NOT_LIVE
        elif kind == "tool_result":
            self._answering = False
            yield ToolEnd(label(event.get("tool_id")), event.get("status") == "error")
        elif kind == "tool_use" or (kind == "message" and event.get("role") == "assistant"):
            if not self._answering:
                self._answering = True
                yield Counts(turns=1)
            if kind == "tool_use":
                yield ToolStart(label(event.get("tool_id")), label(event.get("tool_name")))
        elif kind == "result" or (not kind and self.recognises(kind, event)):
            self.finished, self._answering = True, False
            self._awaited_results -= bool(kind)
            failed = event.get("status") == "error" or event.get("error")
            self.error = "gemini reported an error" if failed else ""
            yield from self._statistics(table(event.get("stats")))

    def close(self) -> list[UsageEvent]:
        super().close()
        return [Unseen()] if self._awaited_results > 0 else []

    def _statistics(self, stats: Json) -> Iterator[UsageEvent]:
        for model, usage in (table(stats.get("models")) or {self.model: stats}).items():
            usage = table(usage)
            # --output-format json nests and renames what stream-json prints.
            tokens = table(usage.get("tokens"))
            prompt = count(tokens.get("prompt") or usage.get("input_tokens"))
            prompt += count(tokens.get("tool"))
            answer = count(tokens.get("candidates") or usage.get("output_tokens"))
            # Only the total includes thinking.
            output = max(answer, count(tokens.get("total") or usage.get("total_tokens")) - prompt)
            cached = count(tokens.get("cached") or usage.get("cached"))
            requests = count(table(usage.get("api")).get("totalRequests"))
            yield Request(
                label(model),
                Tokens.from_prompt(prompt, output, cached, reasoning=output - answer),
                turns=requests,
                summed=requests != 1,
            )
        yield Counts(tool_calls=count(table(stats.get("tools")).get("totalCalls")))

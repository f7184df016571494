"""Claude Code. Requests stream with input counts only; the `result` event has the true totals."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from fullsend_otel._core.usage import (
    NO_TOKENS,
    Notice,
    Report,
    Request,
    Tokens,
    ToolEnd,
    ToolStart,
    UsageEvent,
)
from fullsend_otel._sources.base import Invocation, Runtime
from fullsend_otel._sources.claude_batches import Batches
from fullsend_otel._sources.fields import Json, count, label, money, table, tables
from fullsend_otel._sources.responses import anthropic_tokens

Shares = dict[str, tuple[Tokens, float]]
_BUDGET_FLAG = "--max-budget-usd"
_RESUME_FLAGS = frozenset({"--resume", "-r", "--continue", "-c"})
_REMEMBERED = 32
_OVER_COUNT = Notice(
    "Claude Code's total may include spend from before this iteration, as in a resumed "
    "conversation, and all of it is counted; --output-format stream-json --verbose tells them apart"
)
_NO_LIVE_OUTPUT = Notice(
    "the hard cap cannot see Claude Code's output tokens before its result; have the script pass "
    '--include-partial-messages or --max-budget-usd "$FULLSEND_REMAINING_USD", if it does not'
)


class _Totals(NamedTuple):
    """A session's cumulative figures as of one result."""

    cost_usd: float
    models: Shares


class Claude(Runtime):
    name = "claude"
    output_flags = "--output-format stream-json --verbose"
    provider = "anthropic"

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._batches = Batches()
        self._totals: dict[str, _Totals] = {}
        self._requests: dict[tuple[str, str], Request] = {}
        self._streaming_id = ""
        self._must_warn = invocation.hard_cap and _BUDGET_FLAG not in " ".join(invocation.argv)

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        if kind == "assistant":
            return "usage" in table(event.get("message"))
        if kind == "result":
            return "total_cost_usd" in event or "modelUsage" in event or "is_error" in event
        return kind in ("system", "user", "stream_event") and "session_id" in event

    def read(self, kind: str, event: Json) -> Iterable[UsageEvent]:
        if kind == "assistant":
            return self._message(table(event.get("message")), event)
        if kind == "user":
            return [
                ToolEnd(label(block.get("tool_use_id")), block.get("is_error") is True)
                for block in tables(table(event.get("message")).get("content"))
                if block.get("type") == "tool_result"
            ]
        if kind == "stream_event":
            return self._partial(table(event.get("event")), event)
        if kind == "result":
            return self._result(event)
        if kind == "system" and event.get("subtype") == "init":
            self.model = _model(event.get("model")) or self.model
            self.finished = False
            self._batches.begin(label(event.get("session_id")))
        return ()

    def _message(self, message: Json, event: Json) -> list[UsageEvent]:
        model = _model(message.get("model"))
        if model == "<synthetic>":
            return []
        events: list[UsageEvent] = []
        if self._must_warn and not self._streaming_id:
            self._must_warn = False
            events.append(_NO_LIVE_OUTPUT)
        batch = self._batches.current(label(event.get("session_id")))
        message_id = label(message.get("id"))
        tokens = anthropic_tokens(table(message.get("usage")))
        if tokens.output == 1:  # the placeholder of `message_start`
            tokens = replace(tokens, output=0)
        # Each content block repeats its message's usage.
        known = self._requests.get((batch, message_id))
        if known is None or tokens.output > known.tokens.output:
            self.finished = False
            main = not event.get("parent_tool_use_id")
            if main:
                self.model = model or self.model
            if known is None:
                self._batches.prompt_tokens[batch] += tokens.prompt
            request = Request(model, tokens, None, message_id, int(main), batch=batch)
            events.append(self._remember(request))
        for block in tables(message.get("content")):
            if block.get("type") == "tool_use":
                events.append(ToolStart(label(block.get("id")), label(block.get("name"))))
        return events

    def _partial(self, inner: Json, event: Json) -> Iterable[UsageEvent]:
        kind = inner.get("type")
        if kind == "message_start":
            message = table(inner.get("message"))
            self._streaming_id = label(message.get("id"))
            return self._message(message, event)
        if kind == "message_delta":
            message_id = label(event.get("api_message_id")) or self._streaming_id
            batch = self._batches.current(label(event.get("session_id")))
            if known := self._requests.get((batch, message_id)):
                final = anthropic_tokens(table(inner.get("usage")))
                tokens = known.tokens + final.beyond(known.tokens)
                return [self._remember(replace(known, tokens=tokens))]
        return ()

    def _remember(self, request: Request) -> Request:
        request = replace(request, provisional=True)
        self._requests.pop((request.batch, request.id), None)
        self._requests[request.batch, request.id] = request
        if len(self._requests) > _REMEMBERED:
            del self._requests[next(iter(self._requests))]
        return request

    def _result(self, event: Json) -> Iterator[UsageEvent]:
        subtype = label(event.get("subtype"))
        failed = event.get("is_error") is True or subtype.startswith("error")
        cause = subtype if subtype.startswith("error") and subtype.isidentifier() else "an error"
        self.error = f"claude reported {cause}" if failed else ""
        self.finished = True
        self.out_of_budget = subtype == "error_max_budget_usd"

        session = label(event.get("session_id"))
        streamed = bool(self._requests)
        cost = money(event.get("total_cost_usd"))
        now = _Totals(cost or 0.0, _shares(event.get("modelUsage")))
        own_tokens = anthropic_tokens(table(event.get("usage")))
        if type(increment := event.get("model_usage_since_last_result")) is dict:
            models = _shares(increment)
            share = _cost(models)
            if not math.isclose(now.cost_usd, share) and share < _cost(now.models):
                cost = cost and max(share, cost - _cost(now.models) + share)
        else:
            before = self._baseline(session, now, own_tokens)
            if before is None and self._may_be_resumed(event, session, now, own_tokens, streamed):
                yield _OVER_COUNT
            before = before or _Totals(0.0, {})
            models = _since(now.models, before.models)
            cost = cost and cost - before.cost_usd
        if money(event.get("total_cost_usd")) is not None:
            self._totals[session] = now
            if session:
                self.invocation.memory[f"claude {session}"] = now
        if not now.models and own_tokens.total:
            models = {self.model: (own_tokens, 0.0)}
        if not self.model and models:
            self.model = max(models, key=lambda model: models[model][1])
        turns = count(event["num_turns"]) if "num_turns" in event else None
        yield Report(cost, models, turns, self._batches.close(session, _tokens(models).prompt))

    def _baseline(self, session: str, now: _Totals, own_tokens: Tokens) -> _Totals | None:
        """The earlier totals that `now` builds on, if we have seen them."""
        before = self._totals.get(session)
        if before is None:
            before = self.invocation.memory.get(f"claude {session}")
            # A session id alone proves nothing: a total starts again after SIGKILL.
            grown = _tokens(_since(now.models, before.models)) if before else NO_TOKENS
            if not grown.total or not grown.covers(own_tokens):
                return None
        if before and now.cost_usd >= before.cost_usd:
            return before if _tokens(now.models).covers(_tokens(before.models)) else None
        return None

    def _may_be_resumed(
        self, event: Json, session: str, now: _Totals, own: Tokens, streamed: bool
    ) -> bool:
        if session in self._totals:
            return False  # the total was reset
        if f"claude {session}" in self.invocation.memory:
            return True
        if (arguments := self.invocation.arguments_of(self.name)) is not None:
            return any(word.partition("=")[0] in _RESUME_FLAGS for word in arguments)
        # `usage` also leaves out subagents and a request that was cut off.
        if streamed and (self.error or count(table(event.get("subagent_stats")).get("spawned"))):
            return False
        return bool(own.total) and any(t.total > own.total for t, _ in now.models.values())

    def traces_itself(self) -> bool:
        env = self.invocation.env or {}

        def on(name: str) -> bool:
            return env.get(name, "").lower() in ("1", "true", "yes", "on")

        return (
            on("CLAUDE_CODE_ENABLE_TELEMETRY")
            and (on("CLAUDE_CODE_ENHANCED_TELEMETRY_BETA") or on("ENABLE_ENHANCED_TELEMETRY_BETA"))
            and "otlp" in env.get("OTEL_TRACES_EXPORTER", "")
        )

    @staticmethod
    def with_budget(argv: Sequence[str], remaining_usd: float) -> Sequence[str]:
        words = list(argv)
        ours = f"{max(remaining_usd, 1e-9):.9f}".rstrip("0").rstrip(".")  # it rejects 0
        end = words.index("--") if "--" in words else len(words)
        given = False
        for index, word in enumerate(words[:end]):
            if word == _BUDGET_FLAG and index + 1 < end:
                place, prefix = index + 1, ""
            elif word.startswith(f"{_BUDGET_FLAG}="):
                place, prefix = index, f"{_BUDGET_FLAG}="
            else:
                continue
            given = True
            with suppress(ValueError):  # Claude Code will say what is wrong with it
                if float(words[place].removeprefix(prefix)) > remaining_usd:
                    words[place] = prefix + ours
        return words if given else [*words[:end], _BUDGET_FLAG, ours, *words[end:]]


def _model(value: object) -> str:
    return label(value).removesuffix("[1m]")


def _shares(value: object) -> Shares:
    shares: Shares = {}
    for name, usage in table(value).items():
        usage = table(usage)
        tokens, cost = shares.get(_model(name), (NO_TOKENS, 0.0))
        tokens += Tokens(
            count(usage.get("inputTokens")),
            count(usage.get("outputTokens")),
            count(usage.get("cacheReadInputTokens")),
            count(usage.get("cacheCreationInputTokens")),
            count(usage.get("cacheCreationEphemeral1hInputTokens")),
            count(usage.get("thinkingTokens")),
        )
        shares[_model(name)] = tokens, cost + (money(usage.get("costUSD")) or 0.0)
    return shares


def _since(now: Shares, before: Shares) -> Shares:
    return {
        model: (tokens.beyond(earlier[0]), max(0.0, cost - earlier[1]))
        for model, (tokens, cost) in now.items()
        for earlier in [before.get(model, (NO_TOKENS, 0.0))]
    }


def _tokens(shares: Shares) -> Tokens:
    return sum((tokens for tokens, _ in shares.values()), NO_TOKENS)


def _cost(shares: Shares) -> float:
    return sum(cost for _, cost in shares.values())

"""Reads Claude Code's output.

Its requests stream with input counts only, and the `result` event has the true totals.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from fullsend_otel._apis.anthropic import anthropic_tokens
from fullsend_otel._core.fields import Json, count, label, money, table, tables
from fullsend_otel._core.tool_calls import subagent_type
from fullsend_otel._core.usage import (
    NO_TOKENS,
    DoubtfulTotal,
    Failure,
    Notice,
    Report,
    Request,
    Tokens,
    ToolEnd,
    ToolStart,
    Unseen,
    UsageEvent,
)
from fullsend_otel._sources.base import Invocation, Runtime, Said, ToolPart, is_on, said, tool_said
from fullsend_otel._sources.claude_launch import launch_claude, refuses_our_flags
from fullsend_otel._sources.claude_requests import Requests, conversation_of, model_name
from fullsend_otel._sources.claude_transcript import Transcript
from fullsend_otel._sources.launchers import flag_value, launched, with_flag

# The tokens and the dollars of each model.
Shares = dict[str, tuple[Tokens, float]]
_BUDGET_FLAG = "--max-budget-usd"
_ROUNDING_USD = 1e-8
_RESUME_FLAGS = frozenset({"--resume", "-r", "--continue", "-c"})
_PROVIDERS = {"bedrock": "aws", "mantle": "aws", "vertex": "google", "foundry": "azure"}
# After one of these, Claude Code waits for a time to come.
_TIMER_TOOLS = ("ScheduleWakeup", "CronCreate")
_SUBAGENT_TOOLS = ("Agent", "Task")
_NO_RESULT = Unseen("Claude Code ended before its result, which has the output tokens")
_OVER_COUNT = DoubtfulTotal(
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
    """The reader of Claude Code's `json` and `stream-json` output."""

    name = "claude"
    output_flags = "--output-format stream-json --verbose"
    permission_flags = "--permission-mode acceptEdits, and --allowedTools Bash for commands"
    unattended_words = ("-p", "--print")
    free_subcommands = (
        r"mcp(?! .*\bserve\b)|plugins?(?! .*\b(eval|test)\b)|agents --json|accept-program|auth"
        r"|auto-mode(?! .*\bcritique\b)|doctor|import|install|kill|logs|purge|rm|setup-token|stop"
        r"|update|upgrade"
    )
    background_subcommands = ("agents", "attach", "respawn", "ultrareview")
    background_flags = (
        *("--bg", "--background", "--cloud", "--remote", "--environment", "--desktop", "--tmux"),
    )
    out_of_budget_text = "Exceeded USD budget"
    session_flags = {  # noqa: RUF012
        **dict.fromkeys(("--resume", "-r", "--session-id", "--from-pr"), True),
        **dict.fromkeys(("--continue", "-c", "--fork-session"), False),
    }
    session_header = "x-claude-code-session-id"
    provider = "anthropic"

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        used = (ours for name, ours in _PROVIDERS.items() if self._on(f"CLAUDE_CODE_USE_{name}"))
        self._requests = Requests(next(used, ""))
        self._totals: dict[str, _Totals] = {}
        self._last_counted: object = None
        self._open_tasks: set[str] = set()
        self._error_code = ""
        self._transcript: Transcript | None = None
        self._may_warn = _BUDGET_FLAG not in " ".join(invocation.argv)

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        if kind == "assistant":
            return "usage" in table(event.get("message"))
        if kind == "result":
            return "total_cost_usd" in event or "modelUsage" in event or "is_error" in event
        return kind in ("system", "user", "stream_event") and "session_id" in event

    @staticmethod
    def prints_usage(arguments: Sequence[str]) -> bool:
        return flag_value(arguments, "--output-format") in ("json", "stream-json")

    def identity(self, kind: str, event: Json) -> Hashable:
        if kind == "user" or "uuid" not in event:
            return None
        subject = table(event.get("message")).get("id") or event.get("total_cost_usd")
        return f"{event.get('session_id')} {event['uuid']} {subject}"

    def narrate(self, kind: str, event: Json) -> Iterator[Said]:
        if kind == "result" and not event.get("is_error"):
            yield from said("answer", event.get("result"))
        elif kind == "assistant" and not event.get("error"):
            for block in tables(table(event.get("message")).get("content")):
                if block.get("type") == "tool_use":
                    yield tool_said(block.get("name"), block.get("input"))
                elif block.get("type") == "text":
                    yield from said("message", block.get("text"))

    def tool_parts(self, kind: str, event: Json) -> Iterator[ToolPart]:
        agent = label(event.get("parent_tool_use_id"))
        for block in tables(table(event.get("message")).get("content")):
            if block.get("type") == "tool_use":
                yield ToolPart(block.get("id"), [block.get("name"), block.get("input")])
            elif block.get("type") == "tool_result":
                call_id = block.get("tool_use_id")
                yield ToolPart(call_id, block.get("content"), is_result=True, agent=agent)

    def poll(self, at_once: bool = False) -> Iterator[UsageEvent]:
        if (transcript := self._transcript) and self.usage_pending:
            for reply in transcript.new_replies(at_once):
                usage, message_id = table(reply.get("usage")), label(reply.get("id"))
                yield from self._requests.later_usage(usage, transcript.session, message_id)

    def read(self, kind: str, event: Json) -> Iterable[UsageEvent]:
        if kind == "assistant":
            return self._message(table(event.get("message")), event)
        if kind == "user":
            return self._tool_results(event)
        if kind == "stream_event":
            return self._partial(table(event.get("event")), event)
        if kind == "result":
            self._note_outcome(event)
            return [*self.poll(at_once=True), *self._result(event)]
        if kind == "system" and event.get("subtype") == "api_retry":
            self.error_text = f"{label(event.get('error'))} (status {event.get('error_status')})"
            error = str(count(event.get("error_status")) or "no_reply")
            return [Failure(Request(self.model, turns=0, error=error))]
        if kind == "system":
            self._system(label(event.get("subtype")), event)
        elif kind == "rate_limit_event":
            limit = table(event.get("rate_limit_info"))
            # With paid extra usage, requests are served though the plan's window is full.
            is_blocked = limit.get("status") == "rejected" and not limit.get("isUsingOverage")
            self.resets_at = count(limit.get("resetsAt")) if is_blocked else 0
        return ()

    def close(self) -> list[UsageEvent]:
        super().close()
        return [_NO_RESULT] if self.usage_pending else []

    @property
    def usage_pending(self) -> bool:
        return self._requests.incomplete

    @property
    def idle(self) -> bool:
        arguments = self.invocation.arguments_of(self.name) or ()
        awaits_input = flag_value(arguments, "--input-format") == "stream-json"
        return self.finished and not self._open_tasks and not awaits_input

    def _system(self, subtype: str, event: Json) -> None:
        if subtype == "init":
            self.model = model_name(event.get("model")) or self.model
            self.finished = False
            self._last_counted = None
            session = label(event.get("session_id"))
            self._requests.begin(session)
            if self.invocation.env is not None and not self.invocation.proxied:
                self._transcript = Transcript(session, self.invocation.env)
        elif subtype == "task_started":
            self._open_tasks.add(label(event.get("task_id")))
        elif subtype == "task_notification":
            self._open_tasks.discard(label(event.get("task_id")))
        elif subtype == "permission_denied":
            self.denied.add(label(event.get("tool_name")))

    def _message(self, message: Json, event: Json, begins: bool = False) -> list[UsageEvent]:
        if message.get("model") == "<synthetic>":
            self._error_code = label(event.get("error"))
            return []
        events = self._requests.message(message, event, begins)
        if events:
            self.finished = False
            self.resets_at = 0
            self.error_text = self._error_code = ""
            self.model = self._requests.main_model or self.model
            if self._may_warn and self.invocation.hard_cap and not begins:
                events.append(_NO_LIVE_OUTPUT)
            self._may_warn = False
        for block in tables(message.get("content")):
            if block.get("type") == "tool_use":
                start = ToolStart(label(block.get("id")), label(block.get("name")))
                events.append(start)
                self._requests.tool_calls.called(start.id, start.name)
                if start.name in _TIMER_TOOLS:
                    self._open_tasks.add(start.name)
                elif start.name in _SUBAGENT_TOOLS:
                    kind = subagent_type("general-purpose", block.get("input"))
                    self._requests.subagent_types[start.id] = kind
        return events

    def _tool_results(self, event: Json) -> Iterator[UsageEvent]:
        conversation = conversation_of(event)
        for block in tables(table(event.get("message")).get("content")):
            if block.get("type") == "tool_result":
                call_id = label(block.get("tool_use_id"))
                self._requests.tool_calls.returned(call_id, block.get("content"), conversation)
                result = table(event.get("tool_use_result"))
                if "agentId" in result:
                    yield from self._requests.subagent_ended(call_id, result, event)
                yield ToolEnd(call_id, failed=block.get("is_error") is True)

    def _partial(self, inner: Json, event: Json) -> Iterable[UsageEvent]:
        if inner.get("type") == "message_start":
            return self._message(table(inner.get("message")), event, begins=True)
        if inner.get("type") == "message_delta":
            return self._requests.final_usage(table(inner.get("usage")), event)
        return ()

    def _note_outcome(self, event: Json) -> None:
        subtype = label(event.get("subtype"))
        failed = event.get("is_error") is True or subtype.startswith("error")
        cause = subtype if subtype.startswith("error") and subtype.isidentifier() else "an error"
        self.error = f"claude reported {cause}" if failed else ""
        words = event.get("result") or event.get("errors") or ""
        if type(words) is list:
            words = "; ".join(map(str, words))
        status = f"(status {event['api_error_status']})" if event.get("api_error_status") else ""
        self.error_text = f"{self._error_code} {words} {status}".strip()
        self.finished = True
        self.out_of_budget = subtype == "error_max_budget_usd"
        denials = tables(event.get("permission_denials"))
        self.denied.update(label(denial.get("tool_name")) for denial in denials)

    def _result(self, event: Json) -> Iterator[UsageEvent]:
        """Yield what a `result` event adds to the totals that its session has already given."""
        session = label(event.get("session_id"))
        streamed = self._requests.streamed
        cost = money(event.get("total_cost_usd"))
        now = _Totals(cost or 0.0, _shares(event.get("modelUsage")))
        own_tokens = anthropic_tokens(table(event.get("usage")))
        figures = session, round(now.cost_usd / _ROUNDING_USD), _tokens(now.models), own_tokens
        if figures == self._last_counted:
            return  # the same result again
        self._last_counted = figures
        increment = event.get("model_usage_since_last_result")
        if type(increment) is dict:
            models = _shares(increment)
            share = _cost(models)
            if cost and not math.isclose(now.cost_usd, share) and share < _cost(now.models):
                cost = max(share, cost - _cost(now.models) + share)
        else:
            before = self._baseline(session, now, own_tokens)
            if before is None and self._may_be_resumed(event, session, now, own_tokens, streamed):
                yield _OVER_COUNT
            before = before or _Totals(0.0, {})
            models = _since(now.models, before.models)
            if cost:
                cost = max(0.0, cost - before.cost_usd)
        if money(event.get("total_cost_usd")) is not None:
            self._totals[session] = now
            if session:
                self.invocation.memory[f"claude {session}"] = now
        if not now.models and own_tokens.total:
            models = {self.model: (own_tokens, 0.0)}
        if not self.model and models:
            self.model = max(models, key=lambda model: models[model][1])
        turns = count(event["num_turns"]) if "num_turns" in event else None
        yield from self._requests.side_requests(table(event.get("usage")), self.model, session)
        batches = self._requests.close(session, _tokens(models).prompt)
        report = Report(cost_usd=cost, models=models, turns=turns, batches=batches)
        yield self._with_billing(report, event)

    def _with_billing(self, report: Report, event: Json) -> Report:
        """Add what the result says about how its tokens are priced."""
        shares = event.get("model_usage_since_last_result") or event.get("modelUsage")
        entries = {model_name(name): table(entry) for name, entry in table(shares).items()}
        providers = (_PROVIDERS.get(label(entry.get("provider"))) for entry in entries.values())
        provider = next(filter(None, providers), "")
        searches = {name: count(entry.get("webSearchRequests")) for name, entry in entries.items()}
        return replace(
            report,
            billing=self._requests.billing(table(event.get("usage")), provider),
            web_searches={} if self._requests.showed_searches else searches,
            guessed=[name for name, e in entries.items() if e.get("costBasis") == "unknown"],
        )

    def _baseline(self, session: str, now: _Totals, own_tokens: Tokens) -> _Totals | None:
        """Return the earlier totals that `now` builds on, if we have seen them."""
        before = self._totals.get(session)
        if before is None:
            before = self.invocation.memory.get(f"claude {session}")
            # A session id alone proves nothing: a total starts again after SIGKILL.
            grown = _tokens(_since(now.models, before.models)) if before else NO_TOKENS
            if not grown.total or not grown.covers(own_tokens):
                return None
        if before and now.cost_usd >= before.cost_usd - _ROUNDING_USD:
            return before if _tokens(now.models).covers(_tokens(before.models)) else None
        return None

    def _may_be_resumed(
        self, event: Json, session: str, now: _Totals, own: Tokens, streamed: bool
    ) -> bool:
        """Return whether totals with no baseline may include spend from before this iteration."""
        if session in self._totals:
            return False  # the total was reset
        if f"claude {session}" in self.invocation.memory:
            return True
        if (arguments := self.invocation.arguments_of(self.name)) is not None:
            return any(word.partition("=")[0] in _RESUME_FLAGS for word in arguments)
        # `usage` also leaves out subagents and a request that was cut off.
        if streamed and (self.error or count(table(event.get("subagent_stats")).get("spawned"))):
            return False
        return "usage" in event and any(t.total > own.total for t, _ in now.models.values())

    def traces_itself(self) -> bool:
        beta = "CLAUDE_CODE_ENHANCED_TELEMETRY_BETA", "ENABLE_ENHANCED_TELEMETRY_BETA"
        return (
            self._on("CLAUDE_CODE_ENABLE_TELEMETRY")
            and any(map(self._on, beta))
            and "otlp" in (self.invocation.env or {}).get("OTEL_TRACES_EXPORTER", "")
        )

    def _on(self, variable: str) -> bool:
        return is_on(self.invocation.env or {}, variable.upper())

    @staticmethod
    def with_budget(argv: Sequence[str], remaining_usd: float) -> Sequence[str]:
        arguments = launched(argv)[1]
        if refuses_our_flags(arguments):
            return argv
        theirs = flag_value(arguments, _BUDGET_FLAG)
        with suppress(ValueError):  # Claude Code or the shell will deal with what is no number
            if theirs is None or float(theirs) > remaining_usd:
                ours = f"{max(remaining_usd, 1e-9):.9f}".rstrip("0").rstrip(".")  # it rejects 0
                return with_flag(argv, _BUDGET_FLAG, ours)
        return argv

    behind_proxy = staticmethod(launch_claude)


def _shares(value: object) -> Shares:
    """Return the tokens and the cost of each model in a result's `modelUsage`."""
    shares: Shares = {}
    for name, usage in table(value).items():
        usage = table(usage)
        tokens, cost = shares.get(model_name(name), (NO_TOKENS, 0.0))
        tokens += Tokens(
            input=count(usage.get("inputTokens")),
            output=count(usage.get("outputTokens")),
            cache_read=count(usage.get("cacheReadInputTokens")),
            cache_write=count(usage.get("cacheCreationInputTokens")),
            cache_write_1h=count(usage.get("cacheCreationEphemeral1hInputTokens")),
            reasoning=count(usage.get("thinkingTokens")),
        )
        shares[model_name(name)] = tokens, cost + (money(usage.get("costUSD")) or 0.0)
    return shares


def _since(now: Shares, before: Shares) -> Shares:
    """Return how much each model's tokens and cost have grown since `before`."""
    growth: Shares = {}
    for model, (tokens, cost) in now.items():
        earlier_tokens, earlier_cost = before.get(model, (NO_TOKENS, 0.0))
        growth[model] = tokens.beyond(earlier_tokens), max(0.0, cost - earlier_cost)
    return growth


def _tokens(shares: Shares) -> Tokens:
    return sum((tokens for tokens, _ in shares.values()), NO_TOKENS)


def _cost(shares: Shares) -> float:
    return sum(cost for _, cost in shares.values())

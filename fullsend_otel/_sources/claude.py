"""Reads Claude Code's output and transcripts."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fullsend_otel._apis.anthropic import anthropic_tokens
from fullsend_otel._apis.base import ToolCalls, subagent_type
from fullsend_otel._core.fields import (
    Json,
    as_count,
    as_dict,
    as_dicts,
    as_str,
    as_usd,
    drop_oldest,
    json_object,
)
from fullsend_otel._core.usage import (
    NO_TOKENS,
    Billing,
    Context,
    DoubtfulTotal,
    Failure,
    MissingUsage,
    Notice,
    PlanUse,
    Request,
    SessionTotals,
    Tokens,
    ToolEnd,
    ToolStart,
    UsageEvent,
)
from fullsend_otel._sources.base import (
    Invocation,
    ProgressLine,
    Runtime,
    Tail,
    ToolPart,
    claude_folder,
    is_on,
    said,
    tool_said,
)
from fullsend_otel._sources.claude_launch import launch_claude, refuses_our_flags
from fullsend_otel._sources.conversations import has_unnamed_worktree, worktree_name
from fullsend_otel._sources.launchers import flag_value, launched, with_flag, without_flags

# --------------------------------------------------------------------------------------------------
# Claude Code's transcripts, which have each reply's output tokens long before its result does.

_READ_SECONDS, _SEARCH_SECONDS = 0.04, 0.2


class Transcript:
    """Follows the transcript files of one Claude Code session."""

    def __init__(self, session: str, env: Mapping[str, str]) -> None:
        self.session = session
        self._projects = claude_folder(env) / "projects"
        self._path: Path | None = None
        self._tail = Tail()
        self._next_read = 0.0

    def new_replies(self, at_once: bool) -> Iterator[Json]:
        """Yield the messages with usage that the session and its subagents have added.

        The files are read only at intervals, unless `at_once` is true.
        """
        is_due = at_once or time.monotonic() >= self._next_read
        if not is_due or not re.fullmatch(r"[\w-]+", self.session):
            return
        self._next_read = time.monotonic() + (_READ_SECONDS if self._path else _SEARCH_SECONDS)
        with suppress(OSError):
            self._path = self._path or next(self._projects.glob(f"*/{self.session}.jsonl"), None)
            if main := self._path:
                paths = main, *main.with_suffix("").glob("subagents/*.jsonl")
                for path in filter(Path.is_file, paths):
                    lines = (line for line in self._tail.new_lines(path) if b'"usage"' in line)
                    yield from (as_dict(json_object(line).get("message")) for line in lines)


# --------------------------------------------------------------------------------------------------
# The requests in Claude Code's stream, and which of them each result accounts for.
#
# A script may run several sessions at once, or resume one that it has killed, and a killed
# process's requests are in no later result. So each `init` event begins a batch of requests. An
# `init` does not prove that the process before it died, as a background subagent puts off a result
# too. The size of the result tells how many batches it covers.

# Parallel subagents interleave their requests, so more than the last one may still be revised.
_REMEMBERED = 32


def conversation_of(event: Json) -> str:
    """Return a key for the conversation that an event belongs to.

    A subagent shares its parent's session, and is known by the tool call that started it.
    """
    return f"{as_str(event.get('session_id'))} {as_str(event.get('parent_tool_use_id'))}"


_MODELS_OWN_NAME = re.compile(r"claude-([a-z]+-)?\d")


def model_name(value: object) -> str:
    """Return a model's name without Claude Code's `[1m]` suffix for the long context."""
    return as_str(value).removesuffix("[1m]")


class _Batch(msgspec.Struct):
    """Requests that a result covers all together or not at all, such as those after one `init`."""

    name: str
    prompt_tokens: int = 0
    # Requests whose output tokens the stream has not shown.
    unfinished: int = 0


class _Streamed(msgspec.Struct):
    """A request that the stream has shown, and that later events may revise."""

    request: Request
    batch: _Batch
    # The usage and the request's id, as the stream first showed them.
    usage: Json
    request_id: object
    finished: bool = False


class Requests:
    """Tracks the provisional requests in Claude Code's stream until a result covers them."""

    def __init__(self, provider: str) -> None:
        self.main_model = ""
        self.tool_calls = ToolCalls()
        # By the id of the tool call that started it: a subagent's type, and its last request.
        self.subagent_types: dict[str, str] = {}
        self._last_of_subagent: dict[str, Request] = {}
        self._provider = provider
        self._batches: dict[str, list[_Batch]] = {}
        self._streamed: dict[tuple[str, str], _Streamed] = {}
        self._side_requests: set[tuple[str, Tokens]] = set()
        self._streaming_id = ""
        # The deployment or profile that the main conversation asks for. Replies name its model.
        self.deployment = ""
        self._numbered = 0

    @property
    def streamed(self) -> bool:
        """Whether the stream has shown any request."""
        return bool(self._streamed)

    @property
    def showed_searches(self) -> bool:
        """Whether any recent request has shown its own web searches."""
        return any(each.request.details for each in self._streamed.values())

    @property
    def incomplete(self) -> bool:
        """Whether a start of Claude Code has left usage out, and no result has made up for it."""
        batches = (batch for batches in self._batches.values() for batch in batches)
        return any(batch.unfinished or not batch.prompt_tokens for batch in batches)

    def begin(self, session: str) -> _Batch:
        """Start a new batch of the session's requests, and return it."""
        self._numbered += 1
        batch = _Batch(f"claude {self._numbered}")
        self._batches.setdefault(session, []).append(batch)
        return batch

    def message(
        self, message: Json, event: Json, begins: bool, id_is_made_up: bool = False
    ) -> list[UsageEvent]:
        """Return the new or revised request that an assistant message shows, and its side requests.

        Each content block repeats its message's usage, which counts only if it has changed.
        `begins` is true for a `message_start` event.
        """
        session, usage = as_str(event.get("session_id")), as_dict(message.get("usage"))
        batches = self._batches.get(session)
        batch = batches[-1] if batches else self.begin(session)
        message_id, request_id = as_str(message.get("id")), event.get("request_id")
        if begins:
            self._streaming_id = message_id
        known = None if begins else self._streamed.get((batch.name, message_id))
        # A gateway may give every response one id. The next prompt still differs in size.
        if known and known.request_id in (None, request_id):
            known.request_id = request_id
            if usage == known.usage:
                return []
            tokens, before = anthropic_tokens(usage), known.request.tokens
            if tokens.prompt == before.prompt or not (tokens.prompt and before.prompt):
                return self._revise(known, usage, session, _is_final(message, tokens))

        tokens = anthropic_tokens(usage)
        model = model_name(message.get("model"))
        subagent = as_str(event.get("parent_tool_use_id"))
        conversation = conversation_of(event)
        final = _is_final(message, tokens)
        kind = self.subagent_types.pop(subagent, "")
        if tokens.output == 1:  # the placeholder of `message_start`
            tokens = replace(tokens, output=0)
        billing = self.billing(usage)
        if not subagent:
            self.main_model = model
            if self.deployment:
                billing = replace(billing, names=(self.deployment,))
        if self._streamed.pop((batch.name, message_id), None):
            self._numbered += 1
            unique_id = f"{message_id} {self._numbered}"
        else:
            unique_id = message_id
        request = Request(
            model,
            tokens,
            id=unique_id,
            id_is_made_up=id_is_made_up or unique_id != message_id,
            turns=0 if subagent else 1,
            provisional=True,
            batch=batch.name,
            billing=billing,
            details=_web_searches(usage),
            context=Context(
                conversation,
                subagent_id=subagent,
                subagent_type=kind,
                results=self.tool_calls.take(conversation),
            ),
        )
        if subagent:
            self._last_of_subagent[subagent] = request
        self._streamed[batch.name, message_id] = _Streamed(request, batch, usage, request_id, final)
        drop_oldest(self._streamed, _REMEMBERED)
        batch.prompt_tokens += tokens.prompt
        if not final:
            batch.unfinished += 1
        return [request, *self.side_requests(usage, model, session)]

    def subagent_ended(self, call_id: str, result: Json, event: Json) -> list[UsageEvent]:
        """Return a subagent's last request, from the usage in its tool result.

        The stream may have left that request out.
        """
        usage = as_dict(result.get("usage"))
        last = self._last_of_subagent.pop(call_id, None)
        if not (prompt := anthropic_tokens(usage).prompt):
            return []
        if last and last.tokens.prompt == prompt:
            return self.later_usage(usage, as_str(event.get("session_id")), last.id, final=True)
        model = result.get("resolvedModel") or (last.model if last else "")
        if not model:
            return []
        message = {"id": f"{call_id} last", "model": model, "usage": usage}
        return self.message(
            message, event | {"parent_tool_use_id": call_id}, begins=False, id_is_made_up=True
        )

    def final_usage(self, usage: Json, event: Json) -> list[UsageEvent]:
        """Revise the request that a `message_delta` event ends, and return what has changed."""
        message_id = as_str(event.get("api_message_id")) or self._streaming_id
        return self.later_usage(usage, as_str(event.get("session_id")), message_id, final=True)

    def later_usage(
        self, usage: Json, session: str, message_id: str, final: bool = False
    ) -> list[UsageEvent]:
        """Revise a remembered request with newer usage, and return what has changed."""
        batches = self._batches.get(session)
        known = self._streamed.get((batches[-1].name, message_id)) if batches else None
        return self._revise(known, usage, session, final) if known else []

    def side_requests(self, usage: Json, model: str, session: str) -> list[UsageEvent]:
        """Return the new calls, such as a compaction, that only `usage.iterations` shows.

        Claude Code leaves some of them out of its result. So each is an older batch by itself,
        which a result covers only if it is large enough.
        """
        parts = usage.get("iterations")
        if not parts:
            return []
        events: list[UsageEvent] = []
        for part in as_dicts(parts):
            tokens = anthropic_tokens(part)
            key = session, tokens
            if part.get("type") in (None, "message") or key in self._side_requests:
                continue
            self._side_requests.add(key)
            self._numbered += 1
            batch = _Batch(f"claude {self._numbered}", prompt_tokens=tokens.prompt or 1)
            batches = self._batches.get(session) or [self.begin(session)]
            self._batches[session] = [batch, *batches]
            request = Request(
                model_name(part.get("model")) or model,
                tokens,
                turns=0,
                provisional=True,
                batch=batch.name,
                billing=self.billing(usage),
            )
            events.append(request)
        return events

    def billing(self, usage: Json, provider: str = "") -> Billing:
        """Return the provider, service tier and speed at which this usage is priced."""
        tier, speed = as_str(usage.get("service_tier")), as_str(usage.get("speed"))
        return Billing(provider or self._provider, tier, speed)

    def close(self, session: str, reported_prompt_tokens: int) -> list[str]:
        """End a session's batches, and return the names of those that a result of this size covers.

        A request or a result that names no session may belong to any.
        """
        covered: list[str] = []
        sessions = [session, ""] if session else list(self._batches)
        for name in sessions:
            left = reported_prompt_tokens
            for age, batch in enumerate(reversed(self._batches.pop(name, []))):
                left -= batch.prompt_tokens
                if age == 0 or not reported_prompt_tokens or left >= 0:
                    covered.append(batch.name)
                elif batch.unfinished:
                    self._batches[batch.name] = [batch]  # no later result of a session covers it
        return covered

    def _revise(self, known: _Streamed, usage: Json, session: str, final: bool) -> list[UsageEvent]:
        before = known.request
        stated = self.billing(usage)
        more = anthropic_tokens(usage).beyond(before.tokens)
        if not final and more.output == 1:
            more = replace(more, output=0)
        known.batch.prompt_tokens += more.prompt
        if final and not known.finished:
            known.batch.unfinished -= 1
            known.finished = True
        known.request = replace(
            before,
            tokens=before.tokens + more,
            billing=Billing(
                stated.provider,
                stated.service_tier or before.billing.service_tier,
                stated.speed or before.billing.speed,
            ),
            details=_web_searches(usage) or before.details,
        )
        revised = [known.request] if known.request != before else []
        return [*revised, *self.side_requests(usage, before.model, session)]


def _is_final(message: Json, tokens: Tokens) -> bool:
    return tokens.output > 1 and bool(message.get("stop_reason", True))


def _web_searches(usage: Json) -> dict[str, int]:
    tools = usage.get("server_tool_use")
    searches = as_count(as_dict(tools).get("web_search_requests")) if tools else 0
    return {"web_searches": searches} if searches else {}


# --------------------------------------------------------------------------------------------------
# Reads Claude Code's output.
#
# Its requests stream with input counts only, and the `result` event has the true totals.

# The tokens and the dollars of each model.
Shares = dict[str, tuple[Tokens, float]]
_BUDGET_FLAG = "--max-budget-usd"
_ROUNDING_USD = 1e-8
_RESUME_FLAGS = frozenset({"--resume", "-r", "--continue", "-c"})
_PROVIDERS = {"bedrock": "aws", "mantle": "aws", "vertex": "google", "foundry": "azure"}
# After one of these, Claude Code waits for a time to come.
_TIMER_TOOLS = ("ScheduleWakeup", "CronCreate")
_SUBAGENT_TOOLS = ("Agent", "Task")
_NO_RESULT = MissingUsage("Claude Code ended before its result, which has the output tokens")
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
    unresumable_flags = ("--no-session-persistence",)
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
            return "usage" in as_dict(event.get("message"))
        if kind == "result":
            return "total_cost_usd" in event or "modelUsage" in event or "is_error" in event
        return kind in ("system", "user", "stream_event") and "session_id" in event

    @staticmethod
    def prints_usage(arguments: Sequence[str]) -> bool:
        return flag_value(arguments, "--output-format") in ("json", "stream-json")

    @classmethod
    def resuming(cls, argv: Sequence[str], session: str) -> Sequence[str]:
        # With no name, the flag would make a new tree.
        if has_unnamed_worktree(argv) and (name := worktree_name(argv, session)):
            argv = with_flag(without_flags(argv, {"-w": True}), "--worktree", name)
        return super().resuming(argv, session)

    @classmethod
    def forbids_resuming(cls, argv: Sequence[str], session: str) -> str:
        if has_unnamed_worktree(argv) and not worktree_name(argv, session):
            return "--worktree with no name"
        return super().forbids_resuming(argv, session)

    @staticmethod
    def as_input(argv: Sequence[str], prompt: str) -> str:
        if flag_value(launched(argv)[1], "--input-format") != "stream-json":
            return prompt
        return json.dumps({"type": "user", "message": {"role": "user", "content": prompt}}) + "\n"

    def identity(self, kind: str, event: Json) -> Hashable:
        if kind == "user" or "uuid" not in event:
            return None
        subject = as_dict(event.get("message")).get("id") or event.get("total_cost_usd")
        return f"{event.get('session_id')} {event['uuid']} {subject}"

    def narrate(self, kind: str, event: Json) -> Iterator[ProgressLine]:
        if kind == "result" and not event.get("is_error"):
            yield from said("answer", event.get("result"))
        elif kind == "assistant" and not event.get("error"):
            for block in as_dicts(as_dict(event.get("message")).get("content")):
                if block.get("type") == "tool_use":
                    yield tool_said(block.get("name"), block.get("input"))
                elif block.get("type") == "text":
                    yield from said("message", block.get("text"))

    def tool_parts(self, kind: str, event: Json) -> Iterator[ToolPart]:
        agent = as_str(event.get("parent_tool_use_id"))
        for block in as_dicts(as_dict(event.get("message")).get("content")):
            if block.get("type") == "tool_use":
                yield ToolPart(block.get("id"), [block.get("name"), block.get("input")])
            elif block.get("type") == "tool_result":
                call_id = block.get("tool_use_id")
                yield ToolPart(call_id, block.get("content"), is_result=True, agent=agent)

    def poll(self, at_once: bool = False) -> Iterator[UsageEvent]:
        if (transcript := self._transcript) and self.usage_pending:
            for reply in transcript.new_replies(at_once):
                usage, message_id = as_dict(reply.get("usage")), as_str(reply.get("id"))
                yield from self._requests.later_usage(usage, transcript.session, message_id)

    def read(self, kind: str, event: Json) -> Iterable[UsageEvent]:
        if kind == "assistant":
            return self._message(as_dict(event.get("message")), event)
        if kind == "user":
            return self._tool_results(event)
        if kind == "stream_event":
            return self._partial(as_dict(event.get("event")), event)
        if kind == "result":
            self._note_outcome(event)
            return [*self.poll(at_once=True), *self._result(event)]
        if kind == "system" and event.get("subtype") == "api_retry":
            self.error_text = f"{as_str(event.get('error'))} (status {event.get('error_status')})"
            error = str(as_count(event.get("error_status")) or "no_reply")
            return [Failure(Request(self.model, turns=0, error=error))]
        if kind == "system":
            self._system(as_str(event.get("subtype")), event)
        elif kind == "rate_limit_event":
            limit = as_dict(event.get("rate_limit_info"))
            # With paid extra usage, requests are served though the plan's window is full.
            is_blocked = limit.get("status") == "rejected" and not limit.get("isUsingOverage")
            self.resets_at = as_count(limit.get("resetsAt")) if is_blocked else 0
            if "status" in limit:
                return [PlanUse(pays=_plan_pays(limit))]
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
            asked = model_name(event.get("model"))
            self.model = asked or self.model
            # After a model's own name, another in a reply is a fallback, with its own price.
            self._requests.deployment = "" if _MODELS_OWN_NAME.search(asked) else asked
            self.finished = False
            self._last_counted = None
            session = as_str(event.get("session_id"))
            self._requests.begin(session)
            if self.invocation.env is not None and not self.invocation.proxied:
                self._transcript = Transcript(session, self.invocation.env)
        elif subtype == "task_started":
            self._open_tasks.add(as_str(event.get("task_id")))
        elif subtype == "task_notification":
            self._open_tasks.discard(as_str(event.get("task_id")))
        elif subtype == "permission_denied":
            self.denied.add(as_str(event.get("tool_name")))

    def _message(self, message: Json, event: Json, begins: bool = False) -> list[UsageEvent]:
        if message.get("model") == "<synthetic>":
            self._error_code = as_str(event.get("error"))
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
        for block in as_dicts(message.get("content")):
            if block.get("type") == "tool_use":
                start = ToolStart(as_str(block.get("id")), as_str(block.get("name")))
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
        for block in as_dicts(as_dict(event.get("message")).get("content")):
            if block.get("type") == "tool_result":
                call_id = as_str(block.get("tool_use_id"))
                self._requests.tool_calls.returned(call_id, block.get("content"), conversation)
                result = as_dict(event.get("tool_use_result"))
                if "agentId" in result:
                    yield from self._requests.subagent_ended(call_id, result, event)
                yield ToolEnd(call_id, failed=block.get("is_error") is True)

    def _partial(self, inner: Json, event: Json) -> Iterable[UsageEvent]:
        if inner.get("type") == "message_start":
            return self._message(as_dict(inner.get("message")), event, begins=True)
        if inner.get("type") == "message_delta":
            return self._requests.final_usage(as_dict(inner.get("usage")), event)
        return ()

    def _note_outcome(self, event: Json) -> None:
        subtype = as_str(event.get("subtype"))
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
        denials = as_dicts(event.get("permission_denials"))
        self.denied.update(as_str(denial.get("tool_name")) for denial in denials)

    def _result(self, event: Json) -> Iterator[UsageEvent]:
        """Yield what a `result` event adds to the totals that its session has already given."""
        session = as_str(event.get("session_id"))
        streamed = self._requests.streamed
        cost = as_usd(event.get("total_cost_usd"))
        now = _Totals(cost or 0.0, _shares(event.get("modelUsage")))
        own_tokens = anthropic_tokens(as_dict(event.get("usage")))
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
        if as_usd(event.get("total_cost_usd")) is not None:
            self._totals[session] = now
            if session:
                self.invocation.memory[f"claude {session}"] = now
        if not now.models and own_tokens.total:
            models = {self.model: (own_tokens, 0.0)}
        if not self.model and models:
            self.model = max(models, key=lambda model: models[model][1])
        turns = as_count(event["num_turns"]) if "num_turns" in event else None
        yield from self._requests.side_requests(as_dict(event.get("usage")), self.model, session)
        batches = self._requests.close(session, _tokens(models).prompt)
        report = SessionTotals(cost_usd=cost, models=models, turns=turns, batches=batches)
        yield self._with_billing(report, event)

    def _with_billing(self, report: SessionTotals, event: Json) -> SessionTotals:
        """Add what the result says about how its tokens are priced."""
        shares = event.get("model_usage_since_last_result") or event.get("modelUsage")
        entries = {model_name(name): as_dict(entry) for name, entry in as_dict(shares).items()}
        providers = (_PROVIDERS.get(as_str(entry.get("provider"))) for entry in entries.values())
        provider = next(filter(None, providers), "")
        searches = {
            name: as_count(entry.get("webSearchRequests")) for name, entry in entries.items()
        }
        return replace(
            report,
            billing=self._requests.billing(as_dict(event.get("usage")), provider),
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
        if streamed and (
            self.error or as_count(as_dict(event.get("subagent_stats")).get("spawned"))
        ):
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
    for name, usage in as_dict(value).items():
        usage = as_dict(usage)
        tokens, cost = shares.get(model_name(name), (NO_TOKENS, 0.0))
        tokens += Tokens(
            input=as_count(usage.get("inputTokens")),
            output=as_count(usage.get("outputTokens")),
            cache_read=as_count(usage.get("cacheReadInputTokens")),
            cache_write=as_count(usage.get("cacheCreationInputTokens")),
            cache_write_1h=as_count(usage.get("cacheCreationEphemeral1hInputTokens")),
            reasoning=as_count(usage.get("thinkingTokens")),
        )
        shares[model_name(name)] = tokens, cost + (as_usd(usage.get("costUSD")) or 0.0)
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


def _plan_pays(limit: Json) -> bool:
    """Return whether a `rate_limit_info` shows a subscription that needs no paid extra usage."""
    is_extra_usage = limit.get("isUsingOverage") or limit.get("overageInUse")
    kind = as_str(limit.get("rateLimitType"))
    has_windows = limit.get("unifiedWindows") or kind.startswith(("five_hour", "seven_day"))
    return bool(has_windows) and not is_extra_usage and kind != "overage"

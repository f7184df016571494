"""The requests in Claude Code's stream, and which of them each result accounts for.

A script may run several sessions at once, or resume one that it has killed, and a killed process's
requests are in no later result. So each `init` event begins a batch of requests. An `init` does not
prove that the process before it died, as a background subagent puts off a result too. The size of
the result tells how many batches it covers.
"""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from fullsend_otel._apis.anthropic import anthropic_tokens
from fullsend_otel._core.bounded import drop_oldest
from fullsend_otel._core.fields import Json, count, label, table, tables
from fullsend_otel._core.tool_calls import ToolCalls
from fullsend_otel._core.usage import Billing, Context, Request, Tokens, UsageEvent

# Parallel subagents interleave their requests, so more than the last one may still be revised.
_REMEMBERED = 32


def conversation_of(event: Json) -> str:
    """Return a key for the conversation that an event belongs to.

    A subagent shares its parent's session, and is known by the tool call that started it.
    """
    return f"{label(event.get('session_id'))} {label(event.get('parent_tool_use_id'))}"


def model_name(value: object) -> str:
    """Return a model's name without Claude Code's `[1m]` suffix for the long context."""
    return label(value).removesuffix("[1m]")


@dataclass(slots=True)
class _Batch:
    """Requests that a result covers all together or not at all, such as those after one `init`."""

    name: str
    prompt_tokens: int = 0
    # Requests whose output tokens the stream has not shown.
    unfinished: int = 0


@dataclass(slots=True)
class _Streamed:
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
        session, usage = label(event.get("session_id")), table(message.get("usage"))
        batches = self._batches.get(session)
        batch = batches[-1] if batches else self.begin(session)
        message_id, request_id = label(message.get("id")), event.get("request_id")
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
        subagent = label(event.get("parent_tool_use_id"))
        conversation = conversation_of(event)
        final = _is_final(message, tokens)
        kind = self.subagent_types.pop(subagent, "")
        if tokens.output == 1:  # the placeholder of `message_start`
            tokens = replace(tokens, output=0)
        if not subagent:
            self.main_model = model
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
            billing=self.billing(usage),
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
        usage = table(result.get("usage"))
        last = self._last_of_subagent.pop(call_id, None)
        if not (prompt := anthropic_tokens(usage).prompt):
            return []
        if last and last.tokens.prompt == prompt:
            return self.later_usage(usage, label(event.get("session_id")), last.id, final=True)
        model = result.get("resolvedModel") or (last.model if last else "")
        if not model:
            return []
        message = {"id": f"{call_id} last", "model": model, "usage": usage}
        return self.message(
            message, event | {"parent_tool_use_id": call_id}, begins=False, id_is_made_up=True
        )

    def final_usage(self, usage: Json, event: Json) -> list[UsageEvent]:
        """Revise the request that a `message_delta` event ends, and return what has changed."""
        message_id = label(event.get("api_message_id")) or self._streaming_id
        return self.later_usage(usage, label(event.get("session_id")), message_id, final=True)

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
        for part in tables(parts):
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
        tier, speed = label(usage.get("service_tier")), label(usage.get("speed"))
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
    searches = count(table(tools).get("web_search_requests")) if tools else 0
    return {"web_searches": searches} if searches else {}

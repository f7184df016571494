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

# Parallel subagents interleave their requests, so more than the last one can go on.
_REMEMBERED = 32


def conversation_of(event: Json) -> str:
    """A subagent shares its session, and is known by the tool call that started it."""
    return f"{label(event.get('session_id'))} {label(event.get('parent_tool_use_id'))}"


def model_name(value: object) -> str:
    return label(value).removesuffix("[1m]")


@dataclass(slots=True)
class _Batch:
    name: str
    prompt_tokens: int = 0
    # Requests whose output tokens the stream has not shown.
    unfinished: int = 0


@dataclass(slots=True)
class _Streamed:
    request: Request
    batch: _Batch
    # As the stream first showed them.
    usage: Json
    request_id: object
    finished: bool = False


class Requests:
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
        return bool(self._streamed)

    @property
    def showed_searches(self) -> bool:
        return any(each.request.details for each in self._streamed.values())

    @property
    def incomplete(self) -> bool:
        """Whether a start of Claude Code has left usage out, and no result has made up for it."""
        batches = (batch for batches in self._batches.values() for batch in batches)
        return any(batch.unfinished or not batch.prompt_tokens for batch in batches)

    def begin(self, session: str) -> _Batch:
        self._numbered += 1
        self._batches.setdefault(session, []).append(batch := _Batch(f"claude {self._numbered}"))
        return batch

    def message(self, message: Json, event: Json, begins: bool) -> list[UsageEvent]:
        """Each content block repeats its message's usage, which counts only if it is news."""
        session, usage = label(event.get("session_id")), table(message.get("usage"))
        batch = batches[-1] if (batches := self._batches.get(session)) else self.begin(session)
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

        tokens, model = anthropic_tokens(usage), model_name(message.get("model"))
        subagent, conversation = label(event.get("parent_tool_use_id")), conversation_of(event)
        final, main = _is_final(message, tokens), not subagent
        kind = self.subagent_types.pop(subagent, "")
        if tokens.output == 1:  # the placeholder of `message_start`
            tokens = replace(tokens, output=0)
        if main:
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
            turns=int(main),
            provisional=True,
            batch=batch.name,
            billing=self.billing(usage),
            details=_web_searches(usage),
            context=Context(conversation, subagent, kind, self.tool_calls.take(conversation)),
        )
        if subagent:
            self._last_of_subagent[subagent] = request
        self._streamed[batch.name, message_id] = _Streamed(request, batch, usage, request_id, final)
        drop_oldest(self._streamed, _REMEMBERED)
        batch.prompt_tokens += tokens.prompt
        batch.unfinished += not final
        return [request, *self.side_requests(usage, model, session)]

    def subagent_ended(self, call_id: str, result: Json, event: Json) -> list[UsageEvent]:
        """The stream may leave a subagent's last request out, but its result has that usage."""
        usage, last = table(result.get("usage")), self._last_of_subagent.pop(call_id, None)
        if not (prompt := anthropic_tokens(usage).prompt):
            return []
        if last and last.tokens.prompt == prompt:
            return self.later_usage(usage, label(event.get("session_id")), last.id, final=True)
        model = result.get("resolvedModel") or (last and last.model)
        message = {"id": f"{call_id} last", "model": model, "usage": usage}
        return (
            self.message(message, event | {"parent_tool_use_id": call_id}, False) if model else []
        )

    def final_usage(self, usage: Json, event: Json) -> list[UsageEvent]:
        message_id = label(event.get("api_message_id")) or self._streaming_id
        return self.later_usage(usage, label(event.get("session_id")), message_id, final=True)

    def later_usage(
        self, usage: Json, session: str, message_id: str, final: bool = False
    ) -> list[UsageEvent]:
        batches = self._batches.get(session)
        known = self._streamed.get((batches[-1].name, message_id)) if batches else None
        return self._revise(known, usage, session, final) if known else []

    def side_requests(self, usage: Json, model: str, session: str) -> list[UsageEvent]:
        """Calls, such as a compaction, that only `usage.iterations` shows.

        Claude Code leaves some of them out of its result. So each is an older batch by itself,
        which a result covers only if it is large enough.
        """
        events: list[UsageEvent] = []
        for part in tables(parts) if (parts := usage.get("iterations")) else ():
            key = session, (tokens := anthropic_tokens(part))
            if part.get("type") in (None, "message") or key in self._side_requests:
                continue
            self._side_requests.add(key)
            self._numbered += 1
            batch = _Batch(f"claude {self._numbered}", tokens.prompt or 1)
            batches = self._batches.get(session) or [self.begin(session)]
            self._batches[session] = [batch, *batches]
            request = Request(model_name(part.get("model")) or model, tokens, turns=0)
            billing = self.billing(usage)
            events.append(replace(request, provisional=True, batch=batch.name, billing=billing))
        return events

    def billing(self, usage: Json, provider: str = "") -> Billing:
        tier, speed = label(usage.get("service_tier")), label(usage.get("speed"))
        return Billing(provider or self._provider, tier, speed)

    def close(self, session: str, reported_prompt_tokens: int) -> list[str]:
        """The batches that a result of this size covers. An event with no session is anyone's."""
        covered: list[str] = []
        for name in (session, "") if session else list(self._batches):
            left = reported_prompt_tokens
            for age, batch in enumerate(reversed(self._batches.pop(name, []))):
                left -= batch.prompt_tokens
                if not (age and reported_prompt_tokens) or left >= 0:
                    covered.append(batch.name)
                elif batch.unfinished:
                    self._batches[batch.name] = [batch]  # no later result of a session covers it
        return covered

    def _revise(self, known: _Streamed, usage: Json, session: str, final: bool) -> list[UsageEvent]:
        before, stated = known.request, self.billing(usage)
        more = anthropic_tokens(usage).beyond(before.tokens)
        if not final and more.output == 1:
            more = replace(more, output=0)
        known.batch.prompt_tokens += more.prompt
        known.batch.unfinished -= final and not known.finished
        known.finished |= final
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
    searches = tools and count(table(tools).get("web_search_requests"))
    return {"web_searches": searches} if searches else {}

"""One Codex thread's usage, from its rollout file and from the totals in the output."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from fullsend_otel._core.fields import Json, count, label, table
from fullsend_otel._core.tool_calls import ToolCalls, subagent_type
from fullsend_otel._core.usage import (
    NO_TOKENS,
    STANDARD,
    Billing,
    Context,
    Counts,
    Request,
    Tokens,
    Unseen,
    UsageEvent,
)
from fullsend_otel._sources.base import Invocation
from fullsend_otel._sources.codex_rollout import TORN, Rollout, written_before
from fullsend_otel._sources.recent import Recent

_REFUSED_WRITE = re.compile("Read-only file system|Operation not permitted|patch rejected")
_TORN = Unseen("a line of Codex's rollout file that held usage is torn, and could not be read")


class Conversation:
    """Counts one Codex thread's usage once, though its rollout file and the output both show it."""

    def __init__(
        self, thread_id: str, invocation: Invocation, model: str, is_subagent: bool = False
    ) -> None:
        self.model = model
        self.charged_model = ""
        self.billing: Billing = STANDARD
        self.is_subagent = is_subagent
        self.mid_turn = not is_subagent
        self.rollout = Rollout(thread_id, invocation.env)
        self.rollout_total = self._before_last_turn = NO_TOKENS
        self.subagents: set[str] = set()
        # The model that answers in this turn, by the model that was asked for.
        self.rerouted: dict[str, str] = {}
        self.read_only = self.write_refused = False
        self._id = thread_id
        self._invocation = invocation
        # The part of its total that is already charged, or is not ours to charge.
        self._counted: Tokens = invocation.memory.get(f"codex {thread_id}", NO_TOKENS)
        self._charged_this_turn = self._ended_with_total = self._has_records = False
        self._awaits_response = True
        # The totals that were charged from the rollout file, and that the output has yet to show.
        # Output that is held back can be turns behind the file.
        self._charged_ahead: set[Tokens] = set()
        self._records = Recent()
        self._tool_calls = ToolCalls()
        self._role = ""

    @property
    def lacks_usage(self) -> bool:
        """Whether the thread may have made a request whose usage has not been seen."""
        if self.rollout.path is None:
            return self.mid_turn or not self._ended_with_total
        return self._awaits_response and (self.mid_turn or self.is_subagent)

    @property
    def rollout_has_usage(self) -> bool:
        """Whether the rollout file has shown any usage."""
        return self._has_records or bool(self.rollout_total.total)

    def poll(self, *, must_exist: bool = False) -> Iterator[UsageEvent]:
        """Yield the usage that the rollout file has gained, and note the thread's new subagents.

        With `must_exist`, the search for files does not wait for its interval.
        """
        search = self.rollout.may_search(now=must_exist)
        entries = list(self.rollout.new_entries(search))
        self._has_records |= any(entry.get("type") == "token_usage_record" for entry in entries)
        for entry in entries:
            payload = table(entry.get("payload"))
            kind = label(payload.get("type") or entry.get("type"))
            ours = not written_before(entry, self._invocation.start_ns)
            if kind == "token_usage_record":
                yield from self._record(payload, ours)
            elif kind == "token_count":
                yield from self._total(table(payload.get("info")), ours)
            elif entry is TORN:
                yield _TORN
            else:
                self._note_settings(kind, payload)
                if ours:
                    self._note_progress(kind, payload)
        if search:
            self.subagents.update(self.rollout.new_subagents(self._invocation.start_ns))

    def end_turn(self, total: Tokens) -> Iterator[UsageEvent]:
        """End a turn, and yield the part of the output's `total` that is not yet charged."""
        self._ended_with_total = bool(total.total)
        if total in self._charged_ahead:
            self._charged_ahead = {each for each in self._charged_ahead if not total.covers(each)}
            self._charged_this_turn = True
        elif total.total:
            if not self._charged_this_turn and self._counted.covers(total):
                # A turn is never free, so this total does not build on the one that we know.
                earlier = self._before_last_turn
                self._counted = NO_TOKENS if earlier.covers(total) else earlier
            yield from self._charge(total.beyond(self._counted), total, self.model, summed=True)
        if not self._charged_this_turn:
            yield Counts(turns=1)
        self._charged_this_turn = self.mid_turn = False
        self.rerouted = {}

    def note_subagents(self, item: Json) -> None:
        """Remember the ids of the subagents' threads that an item names."""
        receivers = item.get("receiver_thread_ids")
        ids = [item.get("agent_thread_id"), *(receivers if type(receivers) is list else ())]
        self.subagents.update(filter(None, map(label, ids)))

    def _record(self, record: Json, ours: bool) -> Iterator[Request]:
        """Charge one request's own usage record.

        A fork's file may repeat the records of the thread that it forked.
        """
        tokens = tokens_in(table(record.get("usage")))
        total = tokens_in(table(record.get("thread_token_usage")))
        response_id = label(record.get("response_id"))
        if (response_id or total.total) and self._records.count((response_id, tokens, total)) > 1:
            return
        if ours and record.get("thread_id", self._id) == self._id:
            model = label(record.get("model")) or self.model
            total = total if total.total else self._counted + tokens
            for request in self._charge(tokens, total, model, summed=False):
                yield replace(request, id=response_id)

    def _total(self, info: Json, ours: bool) -> Iterator[Request]:
        """Charge the growth of the thread's total, which is all that older Codex versions write."""
        total = tokens_in(table(info.get("total_token_usage")))
        if not total.total:
            return
        self.rollout_total = total
        tokens = total.beyond(self._counted)
        if not ours:
            self._counted = total
            return
        self._charged_ahead.add(total)
        # The first total of a fork includes the history that it inherited.
        last = tokens_in(table(info.get("last_token_usage")))
        if last.total and tokens.covers(last):
            tokens = last
        yield from self._charge(NO_TOKENS if self._has_records else tokens, total, self.model)

    def _charge(
        self, tokens: Tokens, total: Tokens, model: str, summed: bool = False
    ) -> Iterator[Request]:
        """Yield a request for `tokens`, and remember that the thread is counted up to `total`."""
        self._counted += total.beyond(self._counted)
        if self._id:
            self._invocation.memory[f"codex {self._id}"] = self._counted
        if tokens.total:
            self._charged_this_turn = True
            self._awaits_response = False
            self.charged_model = self.rerouted.get(model, model)
            context = Context(
                f"codex {self._id}",
                subagent_id=self._id if self.is_subagent else "",
                subagent_type=self._role,
                results=self._tool_calls.take(),
            )
            yield Request(
                self.charged_model,
                tokens,
                turns=0 if self.is_subagent else 1,
                summed=summed,
                billing=self.billing,
                context=context,
            )

    def _note_settings(self, kind: str, payload: Json) -> None:
        if kind == "task_started":
            self._before_last_turn = self.rollout_total
        elif kind == "session_meta":
            self.billing = replace(self.billing, provider=label(payload.get("model_provider")))
            role = {"agent_type": payload.get("agent_role")}
            self._role = subagent_type("", role) if self.is_subagent else ""
        elif kind == "turn_context":
            self.model = label(payload.get("model")) or self.model
            self.read_only = table(payload.get("sandbox_policy")).get("type") == "read-only"
        elif kind == "thread_settings_applied":
            settings = table(payload.get("thread_settings"))
            self.model = label(settings.get("model")) or self.model
            provider = label(settings.get("model_provider_id")) or self.billing.provider
            self.billing = Billing(provider, label(settings.get("service_tier")))

    def _note_progress(self, kind: str, payload: Json) -> None:
        self.note_subagents(table(payload.get("item")) or payload)
        if kind in ("task_started", "task_complete"):
            self._awaits_response = kind == "task_started"
        elif kind == "model_reroute":
            self.rerouted[label(payload.get("from_model"))] = label(payload.get("to_model"))
        elif kind.endswith("_call"):
            self._tool_calls.called(payload.get("call_id"), payload.get("name") or kind)
        elif kind.endswith("_call_output"):
            self._tool_calls.returned(payload.get("call_id"), payload.get("output"))
            self._awaits_response = True
            if self.read_only and _REFUSED_WRITE.search(str(payload.get("output"))):
                self.write_refused = True


def tokens_in(usage: Json) -> Tokens:
    """Return the tokens in one of Codex's usage objects, whose input includes the cache."""
    return Tokens.from_prompt(
        prompt=count(usage.get("input_tokens")),
        output=count(usage.get("output_tokens")),
        cache_read=count(usage.get("cached_input_tokens")),
        cache_write=count(usage.get("cache_write_input_tokens")),
        reasoning=count(usage.get("reasoning_output_tokens")),
    )

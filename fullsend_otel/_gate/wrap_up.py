"""Reserves enough for a conversation's last answer, and decides which request asks for it."""

from __future__ import annotations

from msgspec.structs import replace

from fullsend_otel._apis.base import ModelRequest, Reply
from fullsend_otel._core import explain
from fullsend_otel._core.counter import ALLOWANCE_TOKENS, CostEstimate
from fullsend_otel._core.limits import PLAN_LIMIT
from fullsend_otel._core.stop import Scope, Stop
from fullsend_otel._core.usage import NO_USAGE, Tokens, Usage
from fullsend_otel._gate.estimate import WorstCase
from fullsend_otel._gate.memory import Memory
from fullsend_otel._gate.protocol import Admitted, Limiter

_SHORT_ANSWER_TOKENS = 1000
# New input is bounded at a token for each byte, unless there is enough of it to have it counted.
_BYTES_TO_A_TOKEN = 4
_UNCOUNTED_TOKENS = 10_000
_LEAST_GROWTH_TOKENS = 2000
_WRAPPING_LIMITS = ("max_cost_usd", "shared_budget", "max_tokens", PLAN_LIMIT)
# Past `max_plan_percent`, so many requests with no note may lead up to the last answers: each
# conversation's steps until its agent adds the note, and side requests, such as for a title.
_STEPS_PAST_THE_PLAN, _SIDE_REQUESTS_PAST_THE_PLAN = 2, 4
# At most this share of the cap is reserved for the last requests of all but the main conversation.
_SHARE_FOR_OTHERS = 0.1
# A request is small if it uses at most this share of the cap.
_SMALL_REQUEST = 0.1
# A job of small requests is not wrapped up until it has used this share of the cap.
_EARLIEST_WRAP_UP = 0.7


class LastRequest:
    """Takes one request's hold, and decides whether that request asks the agent to wrap up."""

    def __init__(
        self,
        limiter: Limiter,
        memory: Memory,
        request: ModelRequest,
        worst: WorstCase,
    ) -> None:
        self._limiter = limiter
        self._memory = memory
        self._all = conversations = memory.conversations
        self._request = request
        self._worst = worst
        self.conversation = own = conversations.of(request, worst.bound)
        # It is a step of an agent's work, so more may follow. A request that goes on from the
        # server's history may leave its tools out.
        self._is_agent_step = request.offers_tools or bool(request.history_id and own.at_work)
        # It is its conversation's last request, and is to have the wrap-up note.
        self.is_last = False
        # Its hold left a reserve for the last requests.
        self._leaves_reserve = False

    def hold(self, estimate: CostEstimate, can_add_note: bool) -> Admitted | Stop | None:
        """Ask for the request's hold, and set `is_last` if it is to be its conversation's last.

        A `Stop` is a refusal. None means that other requests' holds are in the way.
        """
        memory, remaining = self._memory, self._limiter.remaining()
        memory.cap_usd = max(memory.cap_usd, remaining.usd)
        memory.cap_tokens = max(memory.cap_tokens, remaining.tokens)
        held = self._hold(estimate, can_add_note)
        return self._with_restart(held) if isinstance(held, Stop) else held

    def note_went_through(self) -> None:
        """Stop the run, as the host has taken this last request with its note."""
        if stop := self._all.stop:
            asked = replace(stop, detail=explain.wrapped_up(stop.reason), note_was_sent=True)
            self._limiter.stop(self._with_restart(asked))

    def cut(self, stop: Stop) -> None:
        """Stop the run, as the request's reply has used all that it was allowed.

        If a reserve was left, the agent is still asked to wrap up.
        """
        if self._leaves_reserve:
            self._all.stop = stop = replace(stop, scope=Scope.WRAP_UP)
        self._limiter.stop(self._with_restart(stop))

    def answered(self, reply: Reply, tokens: Tokens) -> None:
        """Update the conversation with the request's reply and its final usage."""
        own = self.conversation
        was_main = self._is_main()
        if self._is_agent_step or self._request.tool_results:
            self._all.note_reply(own, self._request, reply)
        if self._is_agent_step:
            self._all.note_usage(self._worst.bound, tokens)
            own.last_most, own.last_likely = self._last_after(tokens.prompt)
            own.step = self._worst.likely_with(tokens.prompt, 0, tokens.output)
        if self.is_last:
            own.is_over = own.at_work
            own.at_work = False
            self._all.main_has_answered |= was_main

    def _hold(self, estimate: CostEstimate, can_add_note: bool) -> Admitted | Stop | None:
        """Hold the request with a reserve beside it or, if that does not fit, as the last one."""
        limiter, stop = self._limiter, self._all.stop
        self.is_last = self._leaves_reserve = False
        if not (limiter.wraps_up and (self._is_agent_step or self._all.at_work())):
            return limiter.hold(estimate)
        if not can_add_note and self._is_agent_step:
            self._ask_ahead(estimate)
            return self._hold_before_last(estimate)
        # A person may have got a grant since the stop, or waited for a new window.
        if not stop or (limiter.is_attended and stop.reason == "shared_budget"):
            held = limiter.hold(self._with_reserve(estimate))
            if not (isinstance(held, Stop) and held.reason in _WRAPPING_LIMITS):
                self._leaves_reserve = True
                return held
            if not stop and held.reason != PLAN_LIMIT and self._is_too_early():
                return limiter.hold(estimate)
            stop = replace(held, detail=explain.too_little_left(held.reason), scope=Scope.WRAP_UP)
        if not (self._is_agent_step and self._all.recent):  # There is no work to sum up yet.
            return self._hold_before_last(estimate)
        return self._hold_as_last(estimate, stop)

    def _hold_before_last(self, estimate: CostEstimate) -> Admitted | Stop | None:
        """Hold a request that has no note. A few of these may pass `max_plan_percent`."""
        if self._limiter.remaining().plan_percent or not self._all.at_work():
            return self._limiter.hold(estimate)
        passed = self._all.past_the_plan
        own = self.conversation if self.conversation.at_work else None
        most = _STEPS_PAST_THE_PLAN if own else _SIDE_REQUESTS_PAST_THE_PLAN
        held = self._limiter.hold(replace(estimate, is_wrapping_up=passed[own] < most))
        if isinstance(held, Admitted):
            passed[own] += 1
        return held

    def _hold_as_last(self, estimate: CostEstimate, stop: Stop) -> Admitted | Stop | None:
        """Hold the request as its conversation's last, or refuse it if that has been sent."""
        own = self.conversation
        if self._all.main_has_answered or own.is_over:
            return replace(stop, scope=Scope.REQUEST)
        is_main = self._is_main()
        if not is_main:  # Leave enough for the main agent's last request.
            needed = self._likely(0) + self._all.at_work()[0].last_most
            estimate = replace(estimate, wrap_up_reserve=_beyond(needed, estimate.input))
        held = self._limiter.hold(replace(estimate, is_wrapping_up=True))
        if isinstance(held, Admitted):
            self.is_last = True
            self._all.stop = stop
        elif held and not is_main:  # The subagent fails, and the main agent has the last word.
            own.is_over = True
            own.at_work = False
            self._all.stop = stop
            return replace(stop, scope=Scope.REQUEST)
        return held

    def _with_reserve(self, estimate: CostEstimate) -> CostEstimate:
        """Return the estimate with a reserve for the last requests.

        It fits only if a reply as long as the recent ones leaves enough for those requests.
        """
        usual = self._usual_output() if self._is_agent_step else 0
        needed = self._likely(0) + self._for_last_requests()
        least = max(estimate.least, usual)
        return replace(estimate, least=least, wrap_up_reserve=_beyond(needed, estimate.input))

    def _ask_ahead(self, estimate: CostEstimate) -> None:
        """Have the agent add the wrap-up note itself, if two more steps would not fit.

        This is for a request that the gate cannot add the note to. The agent can add it no sooner
        than to the request after this one.
        """
        remaining = self._limiter.remaining()
        step = self._likely(self._usual_output())
        needed = step + step + self._for_last_requests()
        needed += estimate.usage(min(estimate.least, estimate.most)) - estimate.input
        is_short = needed.spend_usd > remaining.usd or needed.tokens.total > remaining.tokens
        is_due = not remaining.plan_percent or (is_short and not self._is_too_early())
        if is_due and self._all.recent:
            self._limiter.leave_note()

    def _is_too_early(self) -> bool:
        """Return whether the requests are small, and enough is left to go on with no reserve."""
        remaining, memory = self._limiter.remaining(), self._memory
        left = 1 - _EARLIEST_WRAP_UP
        if remaining.usd < left * memory.cap_usd or remaining.tokens < left * memory.cap_tokens:
            return False
        worst = self._worst
        own = worst.likely_with(worst.likely_input_tokens, 0, self._usual_output())
        main = [each.step for each in self._all.at_work()[:1]]
        return all(
            step.spend_usd <= _SMALL_REQUEST * memory.cap_usd
            and step.tokens.total <= _SMALL_REQUEST * memory.cap_tokens
            for step in (own, *main)
        )

    def _for_last_requests(self) -> Usage:
        """Return what to keep back: all that the main conversation needs, and a share for others.

        A conversation that was dropped after a tool call looks as if it were at work, and a batch
        may have any number of those.
        """
        lasts = {each: (each.last_most, each.last_likely) for each in self._all.at_work()}
        if self._is_agent_step:
            lasts[self.conversation] = self._last_after(self._worst.likely_input_tokens)
        for_main = _one_by_one(list(lasts.values())[:1])
        for_others = _beyond(_one_by_one(list(lasts.values())), for_main)
        usd = min(for_others.spend_usd, _SHARE_FOR_OTHERS * self._memory.cap_usd)
        tokens = min(for_others.tokens.total, _SHARE_FOR_OTHERS * self._memory.cap_tokens)
        return for_main + Usage(Tokens(input=int(tokens)), estimated_usd=usd)

    def _last_after(self, input_tokens: int) -> tuple[Usage, Usage]:
        """Return the most and the likely usage of a last request that follows one of this size."""
        growth = max((tokens for _, tokens in list(self._all.recent)), default=0)
        at_most = min(growth * _BYTES_TO_A_TOKEN, growth + _UNCOUNTED_TOKENS) + _LEAST_GROWTH_TOKENS
        answer = self._request.least_output + _SHORT_ANSWER_TOKENS
        cached = 0 if self._all.cache_is_missed else input_tokens
        return (
            self._worst.most_with(input_tokens + at_most, answer),
            self._worst.likely_with(input_tokens + growth, cached, answer),
        )

    def _likely(self, output: int) -> Usage:
        """Return this request's likely usage, if its reply has this much output."""
        worst = self._worst
        cached = 0 if self._all.cache_is_missed else worst.bound.earlier_tokens
        return worst.likely_with(worst.likely_input_tokens, cached, output)

    def _usual_output(self) -> int:
        """Return the output to expect of a reply: that of the longest recent one."""
        return max((output for output, _ in list(self._all.recent)), default=ALLOWANCE_TOKENS)

    def _is_main(self) -> bool:
        at_work = self._all.at_work()
        return not at_work or at_work[0] is self.conversation

    def _with_restart(self, stop: Stop) -> Stop:
        """Return the stop with the least that a new run would need to go on from here.

        A new run finds the cache cold, and must afford a reply and then a last request.
        """
        worst = self._worst
        output = self._usual_output()
        first = worst.most_with(max(worst.bound.size, worst.likely_input_tokens), output)
        needed = first + self._last_after(worst.likely_input_tokens)[0]
        return replace(stop, restart_usd=needed.spend_usd)


def _one_by_one(lasts: list[tuple[Usage, Usage]]) -> Usage:
    """Return what last requests need together, given the most and the likely usage of each.

    They are sent one by one, so only one at a time needs room for its worst case.
    """
    margins = (_beyond(most, likely) for most, likely in lasts)
    margin = max(margins, key=lambda each: each.spend_usd, default=NO_USAGE)
    return sum((likely for _, likely in lasts), margin)


def _beyond(usage: Usage, other: Usage) -> Usage:
    """Return the tokens and dollars by which `usage` exceeds `other`, neither below zero."""
    tokens = max(0, usage.tokens.total - other.tokens.total)
    return Usage(Tokens(input=tokens), estimated_usd=max(0.0, usage.spend_usd - other.spend_usd))

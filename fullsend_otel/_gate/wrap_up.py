"""Reserves enough for a conversation's last answer, and decides which request asks for it."""

from __future__ import annotations

from msgspec.structs import replace

from fullsend_otel._apis.base import ModelRequest, Reply
from fullsend_otel._core import explain
from fullsend_otel._core.counter import ALLOWANCE_TOKENS, CostEstimate
from fullsend_otel._core.stop import Scope, Stop
from fullsend_otel._core.usage import NO_USAGE, Tokens, Usage
from fullsend_otel._gate.estimate import WorstCase
from fullsend_otel._gate.limiter import Admitted, Limiter
from fullsend_otel._gate.memory import Conversations

_SHORT_ANSWER_TOKENS = 1000
# New input is bounded at a token for each byte, unless there is enough of it to have it counted.
_BYTES_TO_A_TOKEN = 4
_UNCOUNTED_TOKENS = 10_000
_LEAST_GROWTH_TOKENS = 2000
_WRAPPING_LIMITS = ("max_cost_usd", "shared_budget", "max_tokens")


class LastRequest:
    """Takes one request's hold, and decides whether that request asks the agent to wrap up."""

    def __init__(
        self,
        limiter: Limiter,
        conversations: Conversations,
        request: ModelRequest,
        worst: WorstCase,
    ) -> None:
        self._limiter = limiter
        self._all = conversations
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
        held = self._hold(estimate, can_add_note)
        return self._with_restart(held) if isinstance(held, Stop) else held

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
            return limiter.hold(estimate)
        if not stop:
            held = limiter.hold(self._with_reserve(estimate))
            if not (isinstance(held, Stop) and held.reason in _WRAPPING_LIMITS):
                self._leaves_reserve = True
                return held
            stop = replace(held, detail=explain.wrapped_up(held.reason), scope=Scope.WRAP_UP)
        if not (self._is_agent_step and self._all.recent):  # There is no work to sum up yet.
            return limiter.hold(estimate)
        return self._hold_as_last(estimate, stop)

    def _hold_as_last(self, estimate: CostEstimate, stop: Stop) -> Admitted | Stop | None:
        """Hold the request as its conversation's last, or refuse it if that has been sent."""
        own = self.conversation
        if self._all.main_has_answered or own.is_over:
            return replace(stop, scope=Scope.REQUEST)
        is_main = self._is_main()
        if not is_main:  # Leave enough for the main agent's last request.
            needed = self._likely(0) + self._all.at_work()[0].last_most
            estimate = replace(estimate, wrap_up_reserve=_beyond(needed, estimate.input))
        held = self._limiter.hold(estimate)
        if isinstance(held, Admitted):
            self.is_last = True
            self._all.stop = stop
            self._limiter.stop(self._with_restart(stop))
        elif held and not is_main:  # The subagent fails, and the main agent has the last word.
            own.is_over = True
            own.at_work = False
            self._all.stop = stop
            return stop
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
        if self._all.recent and (
            needed.spend_usd > remaining.usd or needed.tokens.total > remaining.tokens
        ):
            self._limiter.leave_note()

    def _for_last_requests(self) -> Usage:
        """Return what the last requests of all the conversations at work need together.

        They are sent one by one, so only one at a time needs room for its worst case.
        """
        others = (each for each in self._all.at_work() if each is not self.conversation)
        lasts = [(each.last_most, each.last_likely) for each in others]
        if self._is_agent_step:
            lasts.append(self._last_after(self._worst.likely_input_tokens))
        margins = (_beyond(most, likely) for most, likely in lasts)
        margin = max(margins, key=lambda each: each.spend_usd, default=NO_USAGE)
        return sum((likely for _, likely in lasts), margin)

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


def _beyond(usage: Usage, other: Usage) -> Usage:
    """Return the tokens and dollars by which `usage` exceeds `other`, neither below zero."""
    tokens = max(0, usage.tokens.total - other.tokens.total)
    return Usage(Tokens(input=tokens), estimated_usd=max(0.0, usage.spend_usd - other.spend_usd))

"""Keeps enough back for a conversation's last answer, and decides which request asks for it."""

from __future__ import annotations

from msgspec.structs import replace

from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import ModelRequest
from fullsend_otel._core import explain
from fullsend_otel._core.holds import ALLOWANCE_TOKENS, Claim
from fullsend_otel._core.stop import Scope, Stop
from fullsend_otel._core.usage import NO_USAGE, Tokens, Usage
from fullsend_otel._gate.account import Account, Admitted
from fullsend_otel._gate.conversations import Conversations
from fullsend_otel._gate.worst_case import WorstCase

_SHORT_ANSWER_TOKENS = 1000
# New input is bounded at a token for each byte, unless there is enough of it to have it counted.
_BYTES_TO_A_TOKEN, _UNCOUNTED_TOKENS, _LEAST_GROWTH_TOKENS = 4, 10_000, 2000
_WRAPPING_LIMITS = ("max_cost_usd", "shared_budget", "max_tokens")


class LastRequest:
    """One request's part in the wrap-up."""

    def __init__(
        self, account: Account, all_: Conversations, request: ModelRequest, worst: WorstCase
    ) -> None:
        self._account, self._all, self._request, self._worst = account, all_, request, worst
        self.conversation = own = all_.of(request, worst.bound)
        # A request that goes on from the server's history may leave its tools out.
        self._works = request.offers_tools or bool(request.history_id and own.at_work)
        # It is to have the note.
        self.is_last = False
        self._keeps_back = False

    def hold(self, claim: Claim, can_add_note: bool) -> Admitted | Stop | None:
        held = self._hold(claim, can_add_note)
        return self._with_restart(held) if isinstance(held, Stop) else held

    def cut(self, stop: Stop) -> None:
        """Its reply has used all that it was allowed."""
        if self._keeps_back:
            self._all.stop = stop = replace(stop, scope=Scope.WRAP_UP)
        self._account.stop(self._with_restart(stop))

    def answered(self, reply: Reply, tokens: Tokens) -> None:
        own, was_main = self.conversation, self._is_main()
        if self._works or self._request.tool_results:
            self._all.note_reply(own, self._request, reply)
        if self._works:
            self._all.note_usage(self._worst.bound, tokens)
            own.last_most, own.last_likely = self._last_after(tokens.prompt)
        if self.is_last:
            own.is_over, own.at_work = own.at_work, False
            self._all.main_has_answered |= was_main

    def _hold(self, claim: Claim, can_add_note: bool) -> Admitted | Stop | None:
        account, stop = self._account, self._all.stop
        self.is_last = self._keeps_back = False
        if not (account.wraps_up and (self._works or self._all.at_work())):
            return account.hold(claim)
        if not can_add_note and self._works:
            self._ask_ahead(claim)
            return account.hold(claim)
        if not stop:
            held = account.hold(self._keeping_back(claim))
            if not (isinstance(held, Stop) and held.reason in _WRAPPING_LIMITS):
                self._keeps_back = True
                return held
            stop = replace(held, detail=explain.wrapped_up(held.reason), scope=Scope.WRAP_UP)
        if not (self._works and self._all.recent):  # There is no work to sum up yet.
            return account.hold(claim)
        return self._hold_as_last(claim, stop)

    def _hold_as_last(self, claim: Claim, stop: Stop) -> Admitted | Stop | None:
        own = self.conversation
        if self._all.main_has_answered or own.is_over:
            return replace(stop, scope=Scope.REQUEST)
        if not (is_main := self._is_main()):
            needed = self._likely(0) + self._all.at_work()[0].last_most
            claim = replace(claim, keep_back=_beyond(needed, claim.input))
        held = self._account.hold(claim)
        if isinstance(held, Admitted):
            self.is_last, self._all.stop = True, stop
            self._account.stop(self._with_restart(stop))
        elif held and not is_main:  # The subagent fails, and the main agent has the last word.
            own.is_over, own.at_work, self._all.stop = True, False, stop
            return stop
        return held

    def _keeping_back(self, claim: Claim) -> Claim:
        """It fits only if a reply as long as the recent ones leaves enough for the last ones."""
        usual = self._usual_output() if self._works else 0
        needed = self._likely(0) + self._for_last_requests()
        least = max(claim.least, usual)
        return replace(claim, least=least, keep_back=_beyond(needed, claim.input))

    def _ask_ahead(self, claim: Claim) -> None:
        """Only the agent can add the note, and no sooner than to the request after this one."""
        room, step = self._account.room(), self._likely(self._usual_output())
        needed = step + step + self._for_last_requests()
        needed += claim.usage(min(claim.least, claim.most)) - claim.input
        if self._all.recent and (needed.spend_usd > room.usd or needed.tokens.total > room.tokens):
            self._account.leave_note()

    def _for_last_requests(self) -> Usage:
        """They are sent one by one, so only one at a time needs room for its worst case."""
        others = (each for each in self._all.at_work() if each is not self.conversation)
        lasts = [(each.last_most, each.last_likely) for each in others]
        lasts += [self._last_after(self._worst.likely_input_tokens)] * self._works
        margins = (_beyond(most, likely) for most, likely in lasts)
        margin = max(margins, key=lambda each: each.spend_usd, default=NO_USAGE)
        return sum((likely for _, likely in lasts), margin)

    def _last_after(self, input_tokens: int) -> tuple[Usage, Usage]:
        """The most and the likely use of a last request that follows one of this size."""
        growth = max((tokens for _, tokens in list(self._all.recent)), default=0)
        at_most = min(growth * _BYTES_TO_A_TOKEN, growth + _UNCOUNTED_TOKENS) + _LEAST_GROWTH_TOKENS
        answer = self._request.least_output + _SHORT_ANSWER_TOKENS
        cached = 0 if self._all.cache_is_missed else input_tokens
        return (
            self._worst.most_with(input_tokens + at_most, answer),
            self._worst.likely_with(input_tokens + growth, cached, answer),
        )

    def _likely(self, output: int) -> Usage:
        worst = self._worst
        cached = 0 if self._all.cache_is_missed else worst.bound.earlier_tokens
        return worst.likely_with(worst.likely_input_tokens, cached, output)

    def _usual_output(self) -> int:
        return max((output for output, _ in list(self._all.recent)), default=ALLOWANCE_TOKENS)

    def _is_main(self) -> bool:
        at_work = self._all.at_work()
        return not at_work or at_work[0] is self.conversation

    def _with_restart(self, stop: Stop) -> Stop:
        """A new run finds the cache cold, and must afford a reply and then a last request."""
        worst, output = self._worst, self._usual_output()
        first = worst.most_with(max(worst.bound.size, worst.likely_input_tokens), output)
        needed = first + self._last_after(worst.likely_input_tokens)[0]
        return replace(stop, restart_usd=needed.spend_usd)


def _beyond(usage: Usage, other: Usage) -> Usage:
    tokens = max(0, usage.tokens.total - other.tokens.total)
    return Usage(Tokens(tokens), 0.0, max(0.0, usage.spend_usd - other.spend_usd))

"""The most that a request can cost, and the edits that keep it to what it is allowed."""

from __future__ import annotations

import math

from msgspec.structs import astuple, replace

from fullsend_otel._apis.base import LEAST_THINKING, ModelRequest, ServerTool
from fullsend_otel._core.counter import ALLOWANCE_TOKENS, CostEstimate
from fullsend_otel._core.fields import KeyPath, as_count, json_object, to_json
from fullsend_otel._core.limits import Remaining
from fullsend_otel._core.usage import CAUTIOUS, NO_USAGE, Billing, Price, Tokens, Usage, bare_url
from fullsend_otel._gate.memory import Memory
from fullsend_otel._gate.protocol import Count, Limiter

# --------------------------------------------------------------------------------------------------
# Works out the most that a request can cost, before it is sent.

# For a request that sets no limit, to a model whose own is not known.
_ASSUMED_MAX_OUTPUT = 128_000
_ASSUMED_CONTEXT_WINDOW = 1_000_000
# For a request to an unknown endpoint that names no model.
_UNKNOWN = CostEstimate(
    input=Usage(estimated_usd=0.01),
    usd_per_output_token=0.0,
    answers=1,
    least=0,
    most=0,
    highest_limit=0,
)
# Beyond their first use, tools on the server get at most this part of what the input leaves.
_SHARE_FOR_TOOLS = 1 / 3
_MAX_USES = 50
# The provider is asked for a count only if more input than this is uncounted.
_WORTH_COUNTING_TOKENS = 10_000
# The provider calls its count an estimate.
_COUNT_MARGIN = 1.05


class WorstCase:
    """Prices one request at its worst: its input, its output and the server's tools."""

    def __init__(self, limiter: Limiter, memory: Memory, request: ModelRequest) -> None:
        self._limiter = limiter
        self._memory = memory
        self._request = request
        address = bare_url(request.url.geturl())
        self.billing = Billing(request.base_url, request.tier, request.speed, address)
        answered_by = memory.answered_by.get(request.model, request.model)
        # A name with no price, such as a deployment's, stands for the model that last answered.
        asked = request.model if limiter.price(request.model, self.billing) else answered_by
        prices = [
            self._highest_price(asked, answered_by, asked_for=request.model),
            *map(self._highest_price, request.alternatives),
        ]
        if request.model in memory.mispriced:
            prices.append(CAUTIOUS)
        self._price = max(prices, key=_price_rank)
        self._markup = max(request.markup, memory.markups.get(request.model, 1.0))
        self._uses_cache = bool(request.tools) and b'"cache_control"' in request.body
        self.bound = memory.bounds.of(request)
        # A beta or a list of texts to embed can go past the listed window.
        self._window = max(self._price.context_window or _ASSUMED_CONTEXT_WINDOW, len(request.body))
        self._input_tokens = min(self.bound.most_tokens, self._window)
        # The provider gives no count, and the bound still takes each new byte for a token.
        self._lacks_count = not request.counting
        known = request.known_max_output
        self.most_output = _ASSUMED_MAX_OUTPUT if known is None else known
        # How often each tool on the server may be used, as of the last estimate.
        self.uses = 0

    def counting(self, remaining: Remaining) -> Count | None:
        """Return a request for the provider's token count, if that could change what is allowed."""
        request, bound = self._request, self.bound
        if not (counting := request.counting):
            return None
        tokens = self._window if bound.is_guess else self._input_tokens
        uncounted = tokens - bound.likely.cache_read
        if uncounted <= _WORTH_COUNTING_TOKENS or not self._takes_over_half(tokens, remaining):
            return None
        body = {key: request.json[key] for key in counting.keys if key in request.json}
        query = "&".join(part for part in request.url.query.split("&") if part != "alt=sse")
        return Count(f"{counting.path}?{query}".rstrip("?"), to_json(body))

    def counted(self, answer: bytes) -> None:
        """Revise the bound on the input by the provider's answer to `counting`, if it has one."""
        request, counting = self._request, self._request.counting
        if not counting:
            return
        tokens = as_count(json_object(answer).get(counting.result_key))
        if not tokens:
            self._lacks_count = True
            return
        # What was not sent to be counted is taken at a token for each byte.
        rest = [value for key, value in request.json.items() if key not in counting.keys]
        most = math.ceil(tokens * _COUNT_MARGIN) + len(to_json(rest))
        most += request.added_input
        if not counting.covers_history:
            most += self.bound.history_tokens
        # A guess may have been too low. A true bound can only be tightened.
        self._input_tokens = most if self.bound.is_guess else min(most, self._input_tokens)

    def estimate(self, remaining: Remaining, can_lower: bool) -> CostEstimate:
        """Return the worst case, with as many uses of server tools as `remaining` affords.

        That number is left in `uses`. `can_lower` is whether the output limit can be edited.
        """
        if self._lacks_count and self._takes_over_half(self._input_tokens, remaining):
            self._lacks_count = False
            self._input_tokens = min(self._input_tokens, self.bound.by_words(self._request.model))
        without_tools = self.estimate_for(0, can_lower)
        if not self._request.tools:
            return without_tools
        self.uses = self._affordable_uses(remaining, without_tools.input)
        return self.estimate_for(self.uses, can_lower)

    def estimate_for(self, uses: int, can_lower: bool) -> CostEstimate:
        """Return the worst case if each tool on the server is used at most `uses` times."""
        request = self._request
        if request.unknown and not request.model:
            return _UNKNOWN

        # The model, and then each fallback, may be paid to read the input and to write an answer.
        readers = [self._price, *map(self._highest_price, request.fallbacks)]
        # A summary is one more answer, which is written within the same output limit.
        writers = [*readers, self._price] if self._may_compact else readers
        usd_per_token = self._usd_per_token_of_limit(writers)
        tools = self._tools(uses)

        if can_lower:
            least = request.least_output
            highest_limit = request.highest_limit
            least_share = max(ALLOWANCE_TOKENS, 2 * self._memory.longest_reply)
            open_ended = not (request.limits or request.needs_whole_reply)
        else:
            # Its reply may not show in time to be cut, so one as long as the longest must fit.
            least = max(ALLOWANCE_TOKENS, self._memory.longest_reply)
            highest_limit = self.most_output
            least_share = 0
            open_ended = False
        return CostEstimate(
            input=self._fixed_usage(readers, usd_per_token) + tools,
            usd_per_output_token=usd_per_token / len(writers),
            answers=request.answers * len(writers),
            least=least,
            most=self.most_output,
            highest_limit=highest_limit,
            least_share=least_share,
            open_ended=open_ended,
            tools_usd=tools.spend_usd,
        )

    @property
    def likely_input_tokens(self) -> int:
        """A realistic size for the input. `bound.likely` is low, so its new part is doubled."""
        return min(self._input_tokens, self.bound.earlier_tokens + 2 * self.bound.likely.input)

    def most_with(self, input_tokens: int, output: int) -> Usage:
        """Return the worst case of a request like this one, but with that much input and output."""
        more_tokens = input_tokens - self._input_tokens
        more_usd = self._input_usd(self._price, more_tokens, fees=False)
        as_it_is = self.estimate_for(uses=1, can_lower=True).usage(output)
        return as_it_is + Usage(Tokens(input=more_tokens), estimated_usd=more_usd)

    def likely_with(self, input_tokens: int, cached: int, output: int) -> Usage:
        """Return the likely usage of a request of that size, `cached` of whose input is cached."""
        price = self._price
        cached = min(cached, input_tokens)
        usd = self._input_usd(price, input_tokens - cached) + output * self._output_usd(price)
        usd += cached * price.rates(input_tokens).cache_read / 1e6 * self._markup
        return Usage(Tokens(input=input_tokens, output=output), estimated_usd=usd)

    @property
    def _may_compact(self) -> bool:
        """Whether the input may be long enough for the server to have it summarised first."""
        return 0 < self._request.compacts_from <= self._input_tokens

    def _takes_over_half(self, input_tokens: int, remaining: Remaining) -> bool:
        """Return whether this much input could use more than half of what is left."""
        usd = self._input_usd(self._price, input_tokens)
        return usd > remaining.usd / 2 or input_tokens > remaining.tokens / 2

    def _usd_per_token_of_limit(self, writers: list[Price]) -> float:
        """Return what one more token of output limit can cost, over answers at these prices.

        Each answer may write that token, and each later answer reads what came before it.
        """
        writing = sum(map(self._output_usd, writers))
        reading = sum(self._input_usd(price, 1, fees=False) for price in writers[1:])
        return writing + reading

    def _fixed_usage(self, readers: list[Price], usd_per_token: float) -> Usage:
        """Return the usage that no output limit lowers, apart from that of server tools.

        It is the input, once at each of these prices, and the output that the limit does not cover.
        """
        output = self._request.unlimited_output
        input_usd = sum(self._input_usd(price, self._input_tokens) for price in readers)
        return Usage(
            Tokens(input=self._input_tokens * len(readers), output=output),
            estimated_usd=input_usd + output * usd_per_token,
            turns=1,
        )

    def _affordable_uses(self, remaining: Remaining, fixed: Usage) -> int:
        """Return how many uses of each server tool fit in the tools' share of what is left.

        The first use is allowed whether or not it fits.
        """
        usd = (remaining.usd - fixed.spend_usd) * _SHARE_FOR_TOOLS
        tokens = (remaining.tokens - fixed.tokens.total) * _SHARE_FOR_TOOLS
        uses = max(tool.uses for tool in self._request.tools)
        while uses > 1:
            needed = self._tools(uses)
            if needed.spend_usd <= usd and needed.tokens.total <= tokens:
                break
            uses = min(uses - 1, _MAX_USES)
        return uses

    def _highest_price(self, *models: str, asked_for: str = "") -> Price:
        """Return the highest price of these models, or the cautious rate for one that has none."""
        billing = replace(self.billing, names=(asked_for,)) if asked_for else self.billing
        # A cheaper tier may not be granted.
        tiers = {billing, replace(billing, service_tier="", speed="")}
        listed = (self._limiter.price(name, tier) for name in {*models} for tier in tiers)
        prices = [price or CAUTIOUS for price in listed]
        return max(prices, key=_price_rank)

    def _input_usd(self, price: Price, tokens: int, fees: bool = True) -> float:
        """Return the most that this much input can cost, with or without the request's fees.

        All of it is priced as if it were written to the cache.
        """
        request = self._request
        rates = price.rates(max(tokens, self._input_tokens))
        rate = max(rates.input, rates.cache_write) / 1e6
        if hours := self.bound.cache_hours:
            if hours > 1:  # The price list has no rate for so long a time.
                rate *= 2
            rate = max(rates.cache_write_1h / 1e6, rate)
        usd = tokens * rate
        if fees:
            due = {"input_audio_tokens": min(tokens, self.bound.sound_tokens), **request.fees}
            usd += sum(number * price.allowed_for(unit) for unit, number in due.items())
            usd += price.units.get("requests", 0.0)
        return usd * self._markup

    def _output_usd(self, price: Price) -> float:
        """Return the most that one token of output can cost, if it is of the costliest kind."""
        listed = [unit for unit in price.units if unit.startswith("output")]
        kinds = (*self._request.output_kinds, *listed)
        surcharge = max(map(price.allowed_for, kinds), default=0.0)
        return (price.rates(self._input_tokens).output / 1e6 + surcharge) * self._markup

    def _tools(self, uses: int) -> Usage:
        """Return the most that the server's tools can add, at up to `uses` uses of each."""
        return sum((self._tool(t, min(uses, t.uses)) for t in self._request.tools), NO_USAGE)

    def _tool(self, tool: ServerTool, uses: int) -> Usage:
        """Return the most that this many uses of one server tool can add."""
        price = self._price
        if tool.rereads:
            # After each use the conversation is read again, with all the results so far.
            result_tokens = tool.tokens * (uses * (uses + 1) // 2)
            reread_tokens = uses * self._input_tokens
        else:
            result_tokens = tool.tokens * uses
            reread_tokens = 0
        written_tokens = uses * tool.output

        usd = uses * max(map(price.allowed_for, tool.fees), default=0.0)
        rates = price.rates(self._input_tokens)
        reread_rate = rates.cache_read if self._uses_cache else rates.input
        usd += reread_tokens * reread_rate / 1e6
        output_rate = rates.output
        if tool.model:  # The tool's own model is given the whole conversation too, and writes.
            tool_rates = self._highest_price(tool.model).rates(self._input_tokens)
            usd += (reread_tokens + result_tokens) * tool_rates.input / 1e6
            output_rate = tool_rates.output
        usd += written_tokens * output_rate / 1e6
        usd *= self._markup
        usd += result_tokens * self._input_usd(price, 1, fees=False)  # This has the markup already.
        tokens = Tokens(input=result_tokens + reread_tokens, output=written_tokens)
        return Usage(tokens, estimated_usd=usd)


def _price_rank(price: Price) -> tuple[float, float]:
    """Rank a price by its base rates, and then by all its rates for the longest prompts."""
    top = price.tiers[-1][1] if price.tiers else price.base
    return price.base.output + price.base.input, sum(astuple(top))


# --------------------------------------------------------------------------------------------------
# Chooses the least that must change in a request, among the changes that its host takes.

Edits = dict[KeyPath, object]


class Editor:
    """Chooses one request's edits, and gives them up one kind at a time if its host objects."""

    def __init__(self, memory: Memory, request: ModelRequest) -> None:
        self._rejected = memory.rejected
        self._request = request
        # What this request has given up, and what of that it gave up last.
        self._dropped: set[KeyPath] = set()
        self._last_dropped: list[KeyPath] = []

    @property
    def can_lower_limit(self) -> bool:
        """Whether the request's output limit can be set or lowered."""
        return all(map(self._may_set, self._limit_keys))

    @property
    def can_add_note(self) -> bool:
        """Whether the note that asks the agent to wrap up can be added to the request."""
        return self.can_lower_limit and self.has_place_for_note

    @property
    def has_place_for_note(self) -> bool:
        """Whether the note can be added, though perhaps with no bound on the answer."""
        return self._note_place() is not None

    def edits(self, limit: int | None, uses: int, with_note: bool = False) -> Edits:
        """Return the values to set in the request's body, by their keys.

        They ask for the reply's usage, make `limit` the output limit if it is given, and allow at
        most `uses` of each server tool. `with_note` adds the wrap-up note.
        """
        request = self._request
        edits: Edits = {request.usage_key: True}
        edits |= {tool.limit_key: uses for tool in request.tools if uses < tool.uses}
        if limit is not None and self.can_lower_limit:
            above = [key for key, asked in request.limits.items() if asked > limit]
            edits |= dict.fromkeys(above or [request.new_limit_key], limit)
            budget = max(LEAST_THINKING, limit * 3 // 4)
            edits |= {key: budget for key, asked in request.thinking.items() if asked >= limit}
        edits = {key: value for key, value in edits.items() if self._may_set(key)}
        if with_note and (place := self._note_place()) is not None:
            key, note = request.notes[place]
            edits[key] = note
        return edits

    def drop_some(self, edits: Edits, error: bytes) -> None:
        """Give up a part of the `edits` that got this error: the note first, and the limit last."""
        limit = [key for key in edits if key in (*self._limit_keys, *self._request.thinking)]
        named = [key for key in edits if any(name.encode() in error for name in _names(key))]
        place = self._note_place()
        if place is not None and self._request.notes[place][0] in edits:
            dropped = [self._note_name(place)]
        else:
            dropped = named or [key for key in edits if key not in limit] or limit
        self._dropped.update(dropped)
        self._last_dropped = dropped

    def remember_rejection(self) -> None:
        """Note that the request has gone through, so that what it last gave up was the cause."""
        self._rejected.update(map(self._entry, self._last_dropped))

    @property
    def _limit_keys(self) -> list[KeyPath]:
        return list(self._request.limits) or [self._request.new_limit_key]

    def _note_place(self) -> int | None:
        """Return the number of the first of the request's notes that has not been rejected."""
        places = range(len(self._request.notes))
        if self._request.read_only and not self._request.takes_a_note:
            return None
        return next((each for each in places if not self._is_rejected(self._note_name(each))), None)

    def _note_name(self, place: int) -> KeyPath:
        """Return a note's key without its indexes, which move as a conversation grows."""
        key, _ = self._request.notes[place]
        return ("the note", *(part for part in key if isinstance(part, str)))

    def _may_set(self, key: KeyPath) -> bool:
        return bool(key) and not (self._request.read_only or self._is_rejected(key))

    def _is_rejected(self, key: KeyPath) -> bool:
        return key in self._dropped or self._entry(key) in self._rejected

    def _entry(self, key: KeyPath) -> tuple[str, str, KeyPath]:
        """Return what a rejection of this key is remembered by: its host, model and key."""
        request = self._request
        # One model's refusal of a limit must not cost the others their bound.
        return request.url.netloc, "" if key == request.usage_key else request.model, key


def _names(key: KeyPath) -> list[str]:
    """Return the names by which an error message may refer to a key."""
    return [part for part in key[-2:] if isinstance(part, str)]

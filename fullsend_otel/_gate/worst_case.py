"""The most that a request can cost."""

from __future__ import annotations

import math

import msgspec

from fullsend_otel._apis.request import ModelRequest, ServerTool
from fullsend_otel._core.fields import count, json_object
from fullsend_otel._core.holds import ALLOWANCE_TOKENS, Claim, Room
from fullsend_otel._core.price import CAUTIOUS, Price
from fullsend_otel._core.usage import NO_USAGE, Billing, Tokens, Usage
from fullsend_otel._gate.account import Account
from fullsend_otel._gate.memory import Memory
from fullsend_otel._gate.steps import Count

# For a request that sets no limit, to a model whose own is not known.
_ASSUMED_MAX_OUTPUT = 128_000
_ASSUMED_CONTEXT_WINDOW = 1_000_000
# For a request to an unknown endpoint that names no model.
_UNKNOWN = Claim(Usage(estimated_usd=0.01), 0.0, 1, 0, 0, 0)
# Beyond their first use, tools on the server get at most this part of what the input leaves.
_SHARE_FOR_TOOLS = 1 / 3
_MAX_USES = 50
_WORTH_COUNTING_TOKENS = 10_000
# The provider calls its count an estimate.
_COUNT_MARGIN = 1.05


class WorstCase:
    def __init__(self, account: Account, memory: Memory, request: ModelRequest) -> None:
        self._account, self._memory, self._request = account, memory, request
        self.billing = Billing(request.base_url, request.tier, request.speed)
        answered_by = memory.answered_by.get(request.model, request.model)
        # A name with no price, such as a deployment's, stands for the model that last answered.
        asked = request.model if account.price(request.model, self.billing) else answered_by
        self._price = self._dearest(asked, answered_by, *request.alternatives)
        self._markup = max(request.markup, memory.markups.get(request.model, 1.0))
        self._uses_cache = bool(request.tools) and b'"cache_control"' in request.body
        self.bound = memory.bounds.of(request)
        # A beta or a list of texts to embed can go past the listed window.
        self._window = max(self._price.context_window or _ASSUMED_CONTEXT_WINDOW, len(request.body))
        self._input_tokens = min(self.bound.most_tokens, self._window)
        known = request.known_max_output
        self.most_output = _ASSUMED_MAX_OUTPUT if known is None else known
        # How often each tool on the server may be used, as of the last claim.
        self.uses = 0

    def counting(self, room: Room) -> Count | None:
        """A request for the provider's own count, if the answer could change what is allowed."""
        request, bound = self._request, self.bound
        if not (counting := request.counting):
            return None
        tokens = self._window if bound.is_guess else self._input_tokens
        unknown = tokens - bound.likely.cache_read
        crowded = self._input_usd(self._price, tokens) > room.usd / 2 or tokens > room.tokens / 2
        if not crowded or unknown <= _WORTH_COUNTING_TOKENS:
            return None
        body = {key: request.json[key] for key in counting.keys if key in request.json}
        query = "&".join(part for part in request.url.query.split("&") if part != "alt=sse")
        return Count(f"{counting.path}?{query}".rstrip("?"), msgspec.json.encode(body))

    def counted(self, answer: bytes) -> None:
        request, bound, counting = self._request, self.bound, self._request.counting
        if counting and (tokens := count(json_object(answer).get(counting.result_key))):
            rest = [value for key, value in request.json.items() if key not in counting.keys]
            most = math.ceil(tokens * _COUNT_MARGIN) + len(msgspec.json.encode(rest))
            most += request.added_input + bound.history_tokens * (not counting.covers_history)
            self._input_tokens = most if bound.is_guess else min(most, self._input_tokens)

    def claim(self, room: Room, can_lower: bool) -> Claim:
        """Chooses `uses` too."""
        claim, tools = self.claim_for(0, can_lower), self._request.tools
        usd = (room.usd - claim.input.spend_usd) * _SHARE_FOR_TOOLS
        tokens = (room.tokens - claim.input.tokens.total) * _SHARE_FOR_TOOLS
        self.uses = max((tool.uses for tool in tools), default=0)
        while self.uses > 1:
            needed = self._tools(self.uses)
            if needed.spend_usd <= usd and needed.tokens.total <= tokens:
                break
            self.uses = min(self.uses - 1, _MAX_USES)
        return self.claim_for(self.uses, can_lower) if tools else claim

    def claim_for(self, uses: int, can_lower: bool) -> Claim:
        request, tokens, most = self._request, self._input_tokens, self.most_output
        if request.unknown and not request.model:
            return _UNKNOWN
        prices = [self._price, *map(self._dearest, request.fallbacks)]
        usd = sum(self._input_usd(price, tokens) for price in prices)
        tokens *= len(prices)
        # A summary is written within the same limit. Each later answer reads what came before it.
        prices += [self._price] * (0 < request.compacts_from <= self._input_tokens)
        per_token = sum(map(self._output_usd, prices))
        per_token += sum(self._input_usd(price, 1, fees=False) for price in prices[1:])
        usd += request.unlimited_output * per_token

        tools = self._tools(uses)
        fixed = Usage(Tokens(tokens, request.unlimited_output), 0.0, usd, turns=1) + tools
        priced = fixed, per_token / len(prices), request.answers * len(prices)
        if not can_lower:
            # Its reply may not show in time to be cut, so one as long as the longest must fit.
            least = max(ALLOWANCE_TOKENS, self._memory.longest_reply)
            return Claim(*priced, least, most, most, tools_usd=tools.spend_usd)
        limits = request.least_output, most, request.highest_limit
        share = max(ALLOWANCE_TOKENS, 2 * self._memory.longest_reply)
        takes_a_share = not (request.limits or request.needs_whole_reply)
        return Claim(*priced, *limits, share, takes_a_share, tools.spend_usd)

    @property
    def likely_input_tokens(self) -> int:
        """`bound.likely` is a floor, so its new part is doubled."""
        return min(self._input_tokens, self.bound.earlier_tokens + 2 * self.bound.likely.input)

    def most_with(self, input_tokens: int, output: int) -> Usage:
        """What a request like this one, but with that much input, needs in order to be sent."""
        more = input_tokens - self._input_tokens
        usd = self._input_usd(self._price, more, fees=False)
        return self.claim_for(1, True).usage(output) + Usage(Tokens(more), 0.0, usd)

    def likely_with(self, input_tokens: int, cached: int, output: int) -> Usage:
        price, cached = self._price, min(cached, input_tokens)
        usd = self._input_usd(price, input_tokens - cached) + output * self._output_usd(price)
        usd += cached * price.rates(input_tokens).cache_read / 1e6 * self._markup
        return Usage(Tokens(input_tokens, output), 0.0, usd)

    def _dearest(self, *models: str) -> Price:
        # A cheaper tier may not be granted.
        tiers = {self.billing, Billing(self.billing.provider)}
        listed = (self._account.price(name, tier) for name in {*models} for tier in tiers)
        prices = [price or CAUTIOUS for price in listed]
        return max(prices, key=lambda price: price.base.output + price.base.input)

    def _input_usd(self, price: Price, tokens: int, fees: bool = True) -> float:
        """All of it is priced as if it were written to the cache."""
        request, rates = self._request, price.rates(max(tokens, self._input_tokens))
        rate = max(rates.input, rates.cache_write) / 1e6
        if hours := self.bound.cache_hours:
            rate = max(rates.cache_write_1h / 1e6, rate * 2 if hours > 1 else rate)
        usd = tokens * rate
        if fees:
            due = {"input_audio_tokens": min(tokens, self.bound.sound_tokens), **request.fees}
            usd += sum(number * price.allowed_for(unit) for unit, number in due.items())
            usd += price.units.get("requests", 0.0)
        return usd * self._markup

    def _output_usd(self, price: Price) -> float:
        listed = [unit for unit in price.units if unit.startswith("output")]
        dearer = max(map(price.allowed_for, (*self._request.output_kinds, *listed)), default=0.0)
        return (price.rates(self._input_tokens).output / 1e6 + dearer) * self._markup

    def _tools(self, uses: int) -> Usage:
        return sum((self._tool(t, min(uses, t.uses)) for t in self._request.tools), NO_USAGE)

    def _tool(self, tool: ServerTool, uses: int) -> Usage:
        price, context = self._price, self._input_tokens
        results = tool.tokens * (uses * (uses + 1) // 2 if tool.rereads else uses)
        usd = results * self._input_usd(price, 1, fees=False)
        usd += uses * max(map(price.allowed_for, tool.fees), default=0.0)
        reread, written = uses * context * tool.rereads, uses * tool.output
        rates = price.rates(context)
        usd += reread * (rates.cache_read if self._uses_cache else rates.input) / 1e6
        if tool.model:  # it is given the whole conversation too
            rates = self._dearest(tool.model).rates(context)
            usd += (reread + results) * rates.input / 1e6
        usd += written * rates.output / 1e6
        return Usage(Tokens(results + reread, written), 0.0, usd)

"""One model request, from its admission to its usage."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from fullsend_otel._core import explain
from fullsend_otel._core.meter import Hold, Refused, Room
from fullsend_otel._core.price import CAUTIOUS, Price
from fullsend_otel._core.text import dollars
from fullsend_otel._core.usage import (
    Billing,
    Counts,
    Notice,
    Request,
    Tokens,
    Unseen,
    Usage,
    UsageEvent,
)
from fullsend_otel._gate.encodings import KNOWN, decoder
from fullsend_otel._gate.input_bound import InputBounds
from fullsend_otel._gate.model_request import MAX_REQUEST_BYTES, ModelRequest
from fullsend_otel._sources import model_apis
from fullsend_otel._sources.fields import count, table
from fullsend_otel._sources.replies import Reply

# A request that may not be altered is sent if its input and this much output fit.
ALLOWANCE_TOKENS = 4096
WAIT_SECONDS = 0.02
_MAX_WAIT_SECONDS = 15 * 60
_ASSUMED_CONTEXT_WINDOW = 1_000_000
_WORTH_COUNTING_TOKENS = 10_000
# The provider calls its count an estimate.
_COUNT_MARGIN = 1.05
# Few bytes to a token for cutting a stream in time, and many for a figure that is a floor.
_BYTES_TO_CUT, _BYTES_TO_BOOK = 3, 5
_USAGE_CHUNK = re.compile(rb'^data:(?=.*"choices"\s*:\s*\[\s*\])(?=.*"usage"\s*:\s*\{).*\n', re.M)
_NO_USAGE = Unseen("a model's reply ended before it gave its usage")
_HELD_BY_OTHERS = "a request was not sent: others held all that was left, and it could not wait"


class Budget(Protocol):
    """A run's meter, as one request sees it."""

    def price(self, model: str, billing: Billing) -> Price | None: ...
    def room(self) -> Room: ...
    def hold(self, most: Usage) -> Hold | Refused | None: ...
    def settle(self, hold: Hold | None, events: Sequence[UsageEvent]) -> None: ...
    def write_off(self, most: Usage) -> None: ...
    def stop(self, limit: str, detail: str) -> None: ...


class Send(NamedTuple):
    body: bytes


class Answer(NamedTuple):
    """Our own reply, in a shape that the clients of every API read."""

    status: int
    # It has no figures: some clients retry when they see 500 or 429 in a message.
    message: str

    @property
    def headers(self) -> list[tuple[str, str]]:
        retry = "true" if self.status == 502 else "false"  # a network fault may pass
        return [("content-type", "application/json"), ("x-should-retry", retry)]

    @property
    def body(self) -> bytes:
        message = f"fullsend-otel did not send this request: {self.message}"
        error = {"type": "invalid_request_error", "code": str(self.status), "message": message}
        return msgspec.json.encode({"type": "error", "error": error, "message": message})


class Count(NamedTuple):
    """Post this to the request's path plus `suffix`, and give the reply's body to `counted`."""

    suffix: str
    body: bytes


class Cut(Exception):
    """The reply has used up what was held for it. Close both connections."""


class Exchange:
    def __init__(
        self,
        budget: Budget,
        bounds: InputBounds,
        request: ModelRequest,
        on_close: Callable[[Exchange], None],
    ) -> None:
        self.request = request
        # The body that `instrument_http` has sent on.
        self.sent_by_client: bytes | None = None
        self._budget, self._bounds, self._on_close = budget, bounds, on_close
        # A cheaper tier may not be granted.
        tiers = {request.billing, Billing(request.billing.provider)}
        models = {request.model, bounds.answered_by.get(request.model, request.model)}
        prices = [budget.price(model, tier) or CAUTIOUS for model in models for tier in tiers]
        self._price = max(prices, key=lambda price: price.base.output)
        window = self._price.context_window or _ASSUMED_CONTEXT_WINDOW
        # A beta or a list of texts to embed can go past the listed window.
        self._bound = bounds.of(request.model, request.json, max(window, len(request.body)))
        self._input_tokens = self._bound.most_tokens
        self._hold: Hold | None = None
        # The limit that gave this request less output than it asked for, and how much it gave.
        self._lowered_by, self._output_tokens = "", request.most_output
        self._start_ns = 0
        self._reply: Reply | None = None
        self._decode: Callable[[bytes], bytes] = bytes
        self._status = 0
        self._hides_usage = False
        self._unfinished_line = b""
        self._lock = threading.Lock()
        self._closed = False

    @property
    def in_flight(self) -> bool:
        return bool(self._hold) and not self._closed

    def admit(
        self, must_not_wait: Callable[[], bool] = bool
    ) -> Iterator[Count | Send | Answer | None]:
        """The steps to take, ending with `Send` or `Answer`. None means to wait `WAIT_SECONDS`."""
        request, deadline = self.request, time.monotonic() + _MAX_WAIT_SECONDS
        unknown = self._input_tokens - self._bound.likely.cache_read
        room, most = self._budget.room(), self._most(0)
        crowded = most.spend_usd > room.usd / 2 or most.tokens.total > room.tokens / 2
        countable = request.api.count_suffix and request.alterable
        if crowded and countable and unknown > _WORTH_COUNTING_TOKENS:
            yield Count(request.api.count_suffix, request.for_counting())
        while not (step := self._try_to_admit(time.monotonic() > deadline or must_not_wait())):
            yield None
        yield step

    def counted(self, body: bytes) -> None:
        try:
            tokens = count(table(msgspec.json.decode(body)).get("input_tokens"))
        except (ValueError, RecursionError):
            return
        if tokens:
            self._input_tokens = min(self._input_tokens, math.ceil(tokens * _COUNT_MARGIN))

    def reply_started(self, status: int, headers: Mapping[str, str]) -> tuple[str, ...]:
        """Returns the headers that will not be true of what `relay` returns."""
        self._status, encoding = status, headers.get("content-encoding", "").strip().lower()
        if 200 <= status < 300:
            self._reply = Reply(headers.get("content-type", ""))
            self._decode = decoder(encoding, MAX_REQUEST_BYTES)
        self._hides_usage &= encoding in KNOWN and self._reply is not None
        return ("content-encoding", "content-length") if self._hides_usage else ()

    def relay(self, chunk: bytes) -> bytes:
        """Read a part of the reply, and return what the client is to get. Empty means the end."""
        if not (reply := self._reply):
            return chunk
        plain = b""
        with self._lock:
            try:
                reply.feed(plain := self._decode(chunk) if chunk else b"")
            except ValueError:
                self._decode = lambda _: b""
        used_up = reply.written_bytes >= self._output_tokens * _BYTES_TO_CUT
        if self._lowered_by and used_up and not (self.request.alterable or reply.complete):
            self._stop_at_cut()
            raise Cut
        if not self._hides_usage:
            return chunk
        # The client did not ask for that last chunk, and may fail on its empty `choices`.
        data = self._unfinished_line + plain
        end = data.rfind(b"\n") + 1 if chunk and len(data) < 2**20 else len(data)
        self._unfinished_line = data[end:]
        return _USAGE_CHUNK.sub(b"", data[:end])

    def close(self, *, sent: bool = True, host_failed: bool = False) -> None:
        """Must be called on every way out. Later calls do nothing."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            requests = self._reply.close() if self._reply else []
        events: list[UsageEvent] = []
        try:
            reply = self._reply or Reply("")
            nothing_came = not (requests or reply.written_bytes)
            is_error = self._status >= 300 or (reply.failed and nothing_came)
            if sent and self._hold and not is_error:
                events = self._usage(reply, requests)
                # A provider stops a stream that nobody reads, and finishes any other reply.
                streams = reply.is_stream if self._reply else self.request.streams
                goes_on = self.request.json.get("background") or not (streams or host_failed)
                if goes_on and _NO_USAGE in events:
                    self._budget.write_off(self._hold.most)
        finally:
            self._budget.settle(self._hold, events)
            self._on_close(self)

    def _most(self, output_tokens: int) -> Usage:
        """What the request uses if all of its input is written to the cache."""
        rates, output = self._price.rates(self._input_tokens), output_tokens * self.request.answers
        write = rates.cache_write_1h if self.request.caches_for_an_hour else rates.cache_write
        usd = (self._input_tokens * max(rates.input, write) + output * rates.output) / 1e6
        return Usage(Tokens(self._input_tokens, output), 0.0, usd + self._price.request, turns=1)

    def _try_to_admit(self, last_try: bool) -> Send | Answer | None:
        request, room = self.request, self._budget.room()
        fixed, one_more = self._most(0), self._most(1) - self._most(0)
        by_usd = (
            (room.usd - fixed.spend_usd) / one_more.spend_usd if one_more.spend_usd else math.inf
        )
        by_tokens = (room.tokens - fixed.tokens.total) / request.answers
        least = request.least_output if request.alterable else ALLOWANCE_TOKENS
        output = int(min(request.most_output, max(least, min(by_usd, by_tokens))))
        binding = "max_tokens" if by_tokens < by_usd else room.dollar_limit
        self._lowered_by = binding if output < request.most_output else ""
        limit = min(output, request.highest_limit) if self._lowered_by else None
        if limit and limit < output and request.alterable:
            output, self._lowered_by = limit, ""  # a reply that long is not cut by the budget
        self._output_tokens = output

        with self._lock:
            if self._closed:
                return Answer(request.api.refusal_status, "its run has ended")
            held = self._budget.hold(self._most(output))
            if isinstance(held, Hold):
                self._hold, self._start_ns = held, time.time_ns()
        if held is None and not last_try:
            return None
        if not isinstance(held, Hold):
            name = held.limit if held else binding
            why = self._why_refused(name, self._most(output), room) if held else _HELD_BY_OTHERS
            self._budget.stop(name, why)
            return Answer(request.api.refusal_status, f"it could pass the run's {name}")
        if not request.alterable:
            return Send(request.body)
        try:
            body = request.altered(limit)
        except ValueError:
            request.alterable = False
            return Send(request.body)
        self._hides_usage = request.lacks_usage
        return Send(body)

    def _why_refused(self, limit: str, most: Usage, room: Room) -> str:
        if limit == "max_tokens":
            need = f"could use {most.tokens.total:,} tokens, and {max(0, room.tokens):,.0f} were"
        elif limit == room.dollar_limit:
            need = f"could cost {dollars(most.spend_usd)}, and {dollars(max(0, room.usd))} was"
        else:
            return f"the next request was not sent, as {limit} was reached"
        return f"the next request was not sent: it {need} left of {limit}"

    def _stop_at_cut(self) -> None:
        detail = f"a reply was cut short, as it had used what was left of {self._lowered_by}"
        self._budget.stop(self._lowered_by, detail)

    def _usage(self, reply: Reply, requests: list[Request]) -> list[UsageEvent]:
        first, *others = requests or [Request(tokens=self._bound.likely)]
        events: list[UsageEvent] = []
        if requests and reply.complete:
            self._bounds.remember(self.request.model, self._bound, first.id, first.tokens)
        else:
            written = max(first.tokens.output, reply.written_bytes // _BYTES_TO_BOOK)
            first = replace(first, tokens=replace(first.tokens, output=written))
            events.append(_NO_USAGE)
        if self._lowered_by and self.request.alterable and reply.stopped_at_limit:
            self._stop_at_cut()

        asked = self.request.billing
        billing = Billing(
            asked.provider,
            first.billing.service_tier or asked.service_tier,
            first.billing.speed or asked.speed,
        )
        # A reply names the model behind an alias, but only Bedrock's request names the region.
        names = [first.model or self.request.model, self.request.model]
        if self.request.api in (model_apis.BEDROCK, model_apis.CONVERSE):
            names.reverse()
        model = next((name for name in names if self._budget.price(name, billing)), None)
        self._bounds.answered_by[self.request.model] = model or self.request.model
        if model is None and not first.cost_usd:
            events.append(Notice(explain.cautious_rate(names[0])))
        first = replace(first, model=model or names[0], billing=billing, start_ns=self._start_ns)
        return [first, *others, Counts(tool_calls=reply.tool_calls), *events]

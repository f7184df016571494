"""One model request, from its admission to its usage."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import msgspec
from msgspec.structs import replace

from fullsend_otel._core import explain
from fullsend_otel._core.holds import Allowance, Claim, Hold, Refusal, Room
from fullsend_otel._core.price import CAUTIOUS, Price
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
from fullsend_otel._gate.steps import Answer, Count, Cut, Send
from fullsend_otel._sources import model_apis
from fullsend_otel._sources.fields import count, table
from fullsend_otel._sources.replies import Reply

# A request that may not be altered is sent if its input and this much output fit.
ALLOWANCE_TOKENS = 4096
WAIT_SECONDS = 0.02
# How long a reply is waited for once its client has left.
READ_ON_SECONDS = 60
# A reply that has ended is taken to have had at most a token for each byte that it showed, plus
# the allowance, plus this many unseen ones for each second that it ran.
_TOP_TOKENS_PER_SECOND = 1000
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
_CUT_AT_SHARE = Notice(
    "a reply was cut short at its share of what was left, and the run goes on; a request that sets "
    "an output limit of its own may use all that is left"
)


class Account(Protocol):
    """A run's meter, as one request sees it."""

    def price(self, model: str, billing: Billing) -> Price | None: ...

    def room(self) -> Room: ...

    def now_ns(self) -> int:
        """By the clock that the run's other sources are timed with, as the times are compared."""

    def hold(self, claim: Claim) -> tuple[Hold, Allowance] | Refusal | None:
        """Read the room and take the hold, in one step. None is to wait, and ask again."""

    def sending(self, hold: Hold, body: bytes) -> None: ...

    def end(
        self, hold: Hold | None, events: Sequence[UsageEvent], most: Usage | None = None
    ) -> None:
        """Settle a hold, or with no events release it. What `most` has beyond them is kept."""

    def refuse(self, refusal: Refusal) -> None: ...


class Exchange:
    def __init__(
        self,
        account: Account,
        bounds: InputBounds,
        request: ModelRequest,
        on_close: Callable[[Exchange], None],
    ) -> None:
        self.request = request
        self._account, self._bounds, self._on_close = account, bounds, on_close
        # A cheaper tier may not be granted.
        tiers = {request.billing, Billing(request.billing.provider)}
        models = {request.model, bounds.answered_by.get(request.model, request.model)}
        prices = [account.price(model, tier) or CAUTIOUS for model in models for tier in tiers]
        self._price = max(prices, key=lambda price: price.base.output)
        window = self._price.context_window or _ASSUMED_CONTEXT_WINDOW
        # A beta or a list of texts to embed can go past the listed window.
        self._bound = bounds.of(request.model, request.json, max(window, len(request.body)))
        self._input_tokens = self._bound.most_tokens
        self._hold: Hold | None = None
        self._allowance = Allowance(request.most_output)
        self._start_ns = 0
        self._reply: Reply | None = None
        self._decode: Callable[[bytes], bytes] = bytes
        self._status = 0
        self._hides_usage = self._body_ended = False
        self._unfinished_line = b""
        self._lock = threading.Lock()
        self._closed = False

    @property
    def in_flight(self) -> bool:
        return bool(self._hold) and not self._closed

    @property
    def abandoned(self) -> bool:
        return bool(self._hold and self._hold.abandoned)

    def admit(
        self, must_not_wait: Callable[[], bool] = lambda: False
    ) -> Iterator[Count | Send | Answer | None]:
        """The steps to take, ending with `Send` or `Answer`. None means to wait `WAIT_SECONDS`."""
        request, deadline = self.request, time.monotonic() + _MAX_WAIT_SECONDS
        unknown = self._input_tokens - self._bound.likely.cache_read
        room, most = self._account.room(), self._claim().input
        crowded = most.spend_usd > room.usd / 2 or most.tokens.total > room.tokens / 2
        countable = request.api.count_suffix and request.alterable
        if crowded and countable and unknown > _WORTH_COUNTING_TOKENS:
            yield Count(request.api.count_suffix, request.for_counting())
        while not (step := self._try_to_admit(time.monotonic() > deadline or must_not_wait())):
            yield None
        yield step

    def on_wait(self, hurry: Callable[[], object]) -> None:
        """Have `hurry` called while another request waits for this one's hold."""
        if self._hold:
            self._hold.hurry = hurry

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
        self._body_ended = not chunk
        plain = b""
        with self._lock:
            try:
                reply.feed(plain := self._decode(chunk) if chunk else b"")
            except ValueError:
                self._decode = lambda _: b""
        used_up = reply.written_bytes >= self._allowance.output * _BYTES_TO_CUT
        if (
            (cut := self._allowance.if_cut)
            and used_up
            and not (self.request.alterable or reply.complete)
        ):
            self._account.refuse(cut)
            raise Cut
        if not self._hides_usage:
            return chunk
        # The client did not ask for that last chunk, and may fail on its empty `choices`.
        data = self._unfinished_line + plain
        end = data.rfind(b"\n") + 1 if chunk and len(data) < 2**20 else len(data)
        self._unfinished_line = data[end:]
        return _USAGE_CHUNK.sub(b"", data[:end])

    def abandon(self) -> bool:
        """The client has left. Returns whether to go on reading the reply, and only then `close`.

        A provider stops a stream that nobody reads, and finishes any other reply.
        """
        reply = self._reply or Reply("")
        is_ending = reply.has_stopped or not self._stops_with_its_reader
        if (
            self._hold
            and self.in_flight
            and self._status < 300
            and not reply.complete
            and is_ending
        ):
            self._hold.abandoned = True
        return self.abandoned and self.in_flight

    def close(self, *, sent: bool = True) -> None:
        """Must be called on every way out. Later calls do nothing."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            requests = self._reply.close() if self._reply else []
        reply, events = self._reply or Reply(""), list[UsageEvent]()
        nothing_came = not (requests or reply.written_bytes)
        is_error = self._status >= 300 or (reply.failed and nothing_came)
        most = self._hold.most if sent and self._hold and not is_error else None
        try:
            if most:
                events = self._usage(reply, requests) if self._reply else [_NO_USAGE]
                most = self._most_so_far(reply) if _NO_USAGE in events else None
        finally:
            if self._hold:
                self._account.end(self._hold, events, most)
            self._on_close(self)

    @property
    def _stops_with_its_reader(self) -> bool:
        streams = self._reply.is_stream if self._reply else self.request.streams
        return streams and not self.request.json.get("background")

    def _claim(self) -> Claim:
        """All of the input is priced as if it were written to the cache."""
        request, rates = self.request, self._price.rates(self._input_tokens)
        write = rates.cache_write_1h if request.caches_for_an_hour else rates.cache_write
        usd = self._input_tokens * max(rates.input, write) / 1e6 + self._price.request
        fixed = Usage(Tokens(self._input_tokens), 0.0, usd, turns=1), rates.output / 1e6
        if not request.alterable:
            most = request.most_output
            return Claim(*fixed, request.answers, ALLOWANCE_TOKENS, most, most)
        limits = request.least_output, request.most_output, request.highest_limit
        share = max(ALLOWANCE_TOKENS, 2 * self._bounds.longest_reply)
        return Claim(*fixed, request.answers, *limits, share, request.sets_no_limit)

    def _most_so_far(self, reply: Reply) -> Usage:
        """The most that a request whose usage never came can have used."""
        request, output = self.request, self._allowance.output
        if not (request.alterable or request.streams):
            output = request.most_output
        if self._stops_with_its_reader or (self._body_ended and not request.json.get("background")):
            seconds = max(0, self._account.now_ns() - self._start_ns) / 1e9
            unseen = ALLOWANCE_TOKENS + math.ceil(seconds * _TOP_TOKENS_PER_SECOND)
            output = min(output, reply.written_bytes + unseen)
        return self._claim().usage(output)

    def _try_to_admit(self, last_try: bool) -> Send | Answer | None:
        request = self.request
        with self._lock:
            if self._closed:
                return Answer(request.api.refusal_status, "its run has ended")
            held = self._account.hold(self._claim())
            if isinstance(held, tuple):
                (self._hold, self._allowance), self._start_ns = held, self._account.now_ns()
        if held is None and last_try:
            held = Refusal(self._account.room().dollar_limit or "max_tokens", _HELD_BY_OTHERS)
        if isinstance(held, Refusal):
            self._account.refuse(held)
            why = f"it could pass the run's {held.limit}" if held.limit else held.detail
            return Answer(request.api.refusal_status, why, by_a_limit=True)
        if held is None:
            return None
        body = self._body_to_send()
        self._account.sending(held[0], body)
        return Send(body)

    def _body_to_send(self) -> bytes:
        request, output = self.request, self._allowance.output
        if request.alterable:
            try:
                body = request.altered(output if output < request.most_output else None)
                self._hides_usage = request.lacks_usage
                return body
            except ValueError:
                request.alterable = False
        return request.body

    def _usage(self, reply: Reply, requests: list[Request]) -> list[UsageEvent]:
        first, *others = requests or [Request(tokens=self._bound.likely)]
        events: list[UsageEvent] = []
        if requests and reply.complete:
            self._bounds.remember(self.request.model, self._bound, first.id, first.tokens)
        else:
            written = max(first.tokens.output, reply.written_bytes // _BYTES_TO_BOOK)
            first = replace(first, tokens=replace(first.tokens, output=written))
            events.append(_NO_USAGE)
        if self.request.alterable and reply.stopped_at_limit:
            if self._allowance.if_cut:
                self._account.refuse(self._allowance.if_cut)
            elif self._allowance.output < self.request.most_output:
                events.append(_CUT_AT_SHARE)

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
        model = next((name for name in names if self._account.price(name, billing)), None)
        self._bounds.answered_by[self.request.model] = model or self.request.model
        if model is None and not first.cost_usd:
            events.append(Notice(explain.cautious_rate(names[0])))
        first = replace(first, model=model or names[0], billing=billing, start_ns=self._start_ns)
        return [first, *others, Counts(tool_calls=reply.tool_calls), *events]

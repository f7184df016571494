"""One model request, from its admission to its usage, as a generator with no I/O.

Start at `Exchange._steps`. The two classes before `Exchange` do its arithmetic.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from fullsend_otel._apis.anthropic import binds_thinking
from fullsend_otel._apis.base import ModelApi, ModelRequest, Reply, ReplyReader
from fullsend_otel._apis.openai import is_from_codex
from fullsend_otel._apis.registry import plan_use, requests_of
from fullsend_otel._core.counter import ALLOWANCE_TOKENS, Allowance, Hold
from fullsend_otel._core.limits import LIMITS, PLAN_LIMIT
from fullsend_otel._core.stop import Stop, refusal
from fullsend_otel._core.usage import (
    CAUTIOUS,
    Context,
    Counts,
    Failure,
    MissingUsage,
    Notice,
    PlanUse,
    Price,
    Request,
    Sent,
    Usage,
    UsageEvent,
)
from fullsend_otel._gate.body import (
    MAX_REQUEST_BYTES,
    UNAMBIGUOUS,
    ReplyEditor,
    decoder,
    edited,
    encoding_of,
)
from fullsend_otel._gate.estimate import Editor, Edits, WorstCase
from fullsend_otel._gate.memory import Memory
from fullsend_otel._gate.protocol import (
    Admitted,
    Answer,
    ClientLeft,
    Command,
    Cut,
    Event,
    Failed,
    Head,
    Limiter,
    Read,
    Relay,
    Send,
    StartReply,
    Wait,
)
from fullsend_otel._gate.wrap_up import LastRequest
from fullsend_otel._sources.loops import LOOP

# --------------------------------------------------------------------------------------------------
# Estimates how much a stream has written, what it does not show included.

# Few bytes to a token, so that a stream is cut in time.
_BYTES_TO_A_TOKEN = 3
# How fast a model is taken to write while its stream shows nothing, as during hidden thinking.
_UNSEEN_TOKENS_PER_SECOND = 250
# A stream whose text comes at least this often shows all that is being written.
_STEADY_SECONDS = 0.5


class StreamLength:
    """Follows one stream from its first byte. The caller brings the clock."""

    def __init__(self, now: float) -> None:
        self._shown_bytes = 0
        self._last_text_at = now
        # The pauses that have ended, and the one that goes on.
        self._earlier_silence = self._silence = 0.0

    @property
    def shown_tokens(self) -> float:
        """A high estimate of the tokens in the text that the stream has shown."""
        return self._shown_bytes / _BYTES_TO_A_TOKEN

    @property
    def unseen_tokens(self) -> float:
        """The tokens that the model is taken to have written while the stream was silent."""
        return (self._earlier_silence + self._silence) * _UNSEEN_TOKENS_PER_SECOND

    def advance(self, shown_bytes: int, now: float) -> None:
        """Take in the time, and the size of all the text that the stream has shown."""
        pause = now - self._last_text_at
        self._silence = pause if pause > _STEADY_SECONDS else 0.0
        if shown_bytes > self._shown_bytes:
            self._shown_bytes = shown_bytes
            self._last_text_at = now
            self._earlier_silence += self._silence
            self._silence = 0.0


# --------------------------------------------------------------------------------------------------
# Turns what a reply has told into usage events.

NO_USAGE_CAME = MissingUsage("a model's reply ended before it gave its usage")
_UNREAD = MissingUsage("a request to a model host got a reply with no usage that can be priced")
# Many bytes to a token, as the figure is a lower bound.
_BYTES_TO_BOOK = 5
_MAX_MARKUP = 10.0


class Settlement(NamedTuple):
    """The usage events to book for one reply, and how sure they are."""

    events: list[UsageEvent]
    # The reply gave its final usage.
    is_final: bool = False
    # What it can have cost with the fees whose price is not known, if it has any.
    with_fees: Usage | None = None


class UsageReader:
    """Turns one request's reply, or its failure, into usage events."""

    def __init__(
        self,
        limiter: Limiter,
        memory: Memory,
        api: ModelApi,
        request: ModelRequest,
        worst: WorstCase,
    ) -> None:
        self._limiter = limiter
        self._memory = memory
        self._api = api
        self._request = request
        self._worst = worst
        # What the head of the reply has told of a subscription.
        self.plan: PlanUse | None = None

    def of_reply(self, reply: Reply, start_ns: int) -> Settlement:
        """Return what to book for a reply, and remember what it teaches about later requests.

        A reply that gave no final usage is booked at a lower bound.
        """
        request, memory = self._request, self._memory
        reported = requests_of(reply, request.base_url)
        if request.unknown and not any(each.tokens.total or each.cost_usd for each in reported):
            return Settlement([_UNREAD])  # such as a batch, whose work is still to come
        is_final = bool(reported and reply.complete)
        if not reported:
            likely = self._worst.bound.likely
            reported = [Request(reply.model, likely, reply.cost_usd, cost_is_billed=True)]
        first, *others = reported
        events: list[UsageEvent] = [Counts(tool_calls=reply.tool_calls)]
        if is_final:
            memory.bounds.remember(request, self._worst.bound, first)
            memory.longest_reply = max(memory.longest_reply, first.tokens.output)
        elif reply.cost_usd:
            is_final = True
        else:
            written = max(first.tokens.output, reply.written_bytes // _BYTES_TO_BOOK)
            first = replace(first, tokens=replace(first.tokens, output=written))
            events.append(NO_USAGE_CAME)

        asked, given = self._worst.billing, first.billing
        billing = replace(
            asked,
            service_tier=given.service_tier or asked.service_tier,
            speed=given.speed or asked.speed,
        )
        # A reply names the model behind an alias.
        names = [first.model or request.model, request.model]
        if self._api.priced_as_asked:
            names.reverse()
        model = next((name for name in names if self._limiter.price(name, billing)), None)
        if not request.fallbacks:
            memory.answered_by[request.model] = model or request.model
        details = {**request.fees, **first.details}
        first = replace(
            first,
            model=model or names[0],
            details=details,
            sent=self._sent(reply.model),
            error="" if is_final else "incomplete",
            context=self._context(),
        )
        own_billing = replace(billing, names=self._names_of(reply.model))
        calls = [replace(first, billing=own_billing, start_ns=start_ns, plan=self.plan)]
        for other in others:
            its_billing = own_billing if other.model == reply.model else billing
            calls.append(replace(other, billing=its_billing, start_ns=start_ns, plan=self.plan))
        prices = [self._limiter.price(call.model, call.billing) or CAUTIOUS for call in calls]
        listed_usd = sum(price.of(call) for price, call in zip(prices, calls, strict=True))
        self._learn_markup(calls[0], prices[0], listed_usd)
        with_fees = _with_unpriced_fees(calls[0], prices[0], listed_usd)
        return Settlement([*calls, *events], is_final, with_fees)

    def failure(self, error: str, start_ns: int) -> Failure:
        """Return the event for a request that failed with this error and gave no usage."""
        failed = Request(self._request.model, turns=0, billing=self._worst.billing, error=error)
        return Failure(replace(failed, start_ns=start_ns, sent=self._sent(""), plan=self.plan))

    def _names_of(self, answering_model: str) -> tuple[str, ...]:
        """Return the names that stand for the model that answered, the one asked for first."""
        request = self._request
        others = {*request.fallbacks, *request.alternatives} - {request.model, ""}
        # A reply may add a date to the name.
        if any(answering_model.startswith(other) for other in others):
            return ()
        return tuple(filter(None, (request.model, answering_model)))

    def _sent(self, answering_model: str) -> Sent:
        url = self._request.url
        port = url.port or (443 if url.scheme == "https" else 80)
        return Sent(
            operation=self._api.operation,
            host=url.hostname or "",
            port=port,
            asked_model=self._request.model,
            answering_model=answering_model,
        )

    def _context(self) -> Context | None:
        bound = self._worst.bound
        if self._api.operation != "chat" or not bound.outline.messages:
            return None
        return self._memory.conversations.context_of(self._request, bound)

    def _learn_markup(self, call: Request, price: Price, listed_usd: float) -> None:
        """Remember how far above its price a stated cost that counts was, for later worst cases."""
        request, markups = self._request, self._memory.markups
        if not call.cost_usd or price.overrules(call, listed_usd):
            return
        if price.is_own and call.cost_usd > _MAX_MARKUP * listed_usd:
            self._memory.mispriced.add(request.model)
        if request.model in self._memory.mispriced:
            listed_usd = max(listed_usd, CAUTIOUS.of(call))
        if listed_usd and not request.tools:
            highest = max(markups.get(request.model, 1.0), call.cost_usd / listed_usd)
            markups[request.model] = min(highest, _MAX_MARKUP)


def _with_unpriced_fees(call: Request, price: Price, listed_usd: float) -> Usage | None:
    """Return `listed_usd` plus an allowance for the call's fees that have no price, if any."""
    if call.cost_usd:  # A stated cost includes them.
        return None
    unpriced = price.lacks(call)
    if not unpriced:
        return None
    fees = sum(call.details[unit] * price.allowed_for(unit) for unit in unpriced)
    return Usage(estimated_usd=listed_usd + fees)


# --------------------------------------------------------------------------------------------------
# One model request, from its admission to its usage, as a generator with no I/O.

# How long a reply is waited for once its client has left.
READ_ON_SECONDS = 60
_MAX_WAIT_SECONDS = 15 * 60
# A model may go on writing while its stream is silent, so a silence is looked at each second.
_READ = Read(seconds=1.0)
# A reply that has ended is taken to have had at most a token for each byte that it showed, plus
# the allowance, plus this many unseen ones for each second that it ran.
_TOP_TOKENS_PER_SECOND = 1000
_REJECTIONS = (400, 422)
_MAX_ERROR_BYTES = 2**20
_SPENT = "too little of the budget is left, so it could pass the run's {}"
_ENDED = "its run has ended"
_HELD_BY_OTHERS = (
    "a request was not sent: other requests had reserved all that was left, and it could not wait"
)
_TOO_LONG = MissingUsage("a model's reply was too long to be searched for the fees of its tools")
_CUT_AT_SHARE = Notice(
    "a reply was cut short at its share of what was left, and the run goes on; a request that sets "
    "an output limit of its own may use all that is left"
)

_Result = TypeVar("_Result")
_Steps = Generator[Command, Any, _Result]


class Exchange:
    """Says what to do with one request, a command at a time. `_steps` has them all.

    A driver calls `advance` with the result of each command. The usage is booked when the commands
    end, or sooner by `close`. Its methods may be called from any thread.
    """

    def __init__(
        self,
        limiter: Limiter,
        memory: Memory,
        api: ModelApi,
        request: ModelRequest,
        body: bytes,
        on_close: Callable[[Exchange], None],
    ) -> None:
        self.api = api
        self.request = request
        # The id by which the server knows a request that it is still at work on.
        self.unfinished_id = ""
        # It goes to a service that has proved to be no model's, so it gets no hold and no edit.
        self.is_free = memory.endpoints.needs_no_hold(request)
        self._body = body
        self._limiter = limiter
        self._on_close = on_close
        self._memory = memory
        self._conversations = memory.conversations
        self._worst = WorstCase(limiter, memory, request)
        self._editor = Editor(memory, request)
        self._usage = UsageReader(limiter, memory, api, request, self._worst)
        self._last = LastRequest(limiter, memory, request, self._worst)

        self._lock = threading.RLock()
        self._generator: _Steps[Answer | Relay | None] | None = self._steps()
        self._command: Command | None = None
        self._closed = False

        # The request as it was last sent.
        self._hold: Hold | None = None
        self._allowance = Allowance(self._worst.most_output)
        self._is_limited = self._sent = False
        self._edits: Edits = {}
        self._start_ns = 0

        # Its reply. Only one with a status of success has a reader.
        self._status = 0
        self._reader: ReplyReader | None = None
        self._length = StreamLength(0.0)
        self._decode: Callable[[bytes], bytes] = bytes
        self._reply_editor: ReplyEditor | None = None
        self._body_ended = False

    @property
    def is_over(self) -> bool:
        """Whether it has given its last command."""
        with self._lock:
            return self._generator is None

    @property
    def may_be_free(self) -> bool:
        """Whether it is too soon to tell the run that a model request has come."""
        return self.is_free or (self.request.is_doubtful and self.request.unknown)

    @property
    def in_flight(self) -> bool:
        """Whether it has a hold that has not ended."""
        return bool(self._hold) and not self._closed

    @property
    def abandoned(self) -> bool:
        """Whether its client has left, and its reply is still to be read for the usage."""
        return bool(self._hold and self._hold.abandoned) and not self._closed

    def advance(self, event: Event = None) -> Command | None:
        """Take the last command's result, and return the next command, or None if it is over."""
        with self._lock:
            generator, self._generator = self._generator, None
            if generator is None:
                return None
            try:
                if isinstance(event, Failed):
                    if not (event.sent or self._status or self.abandoned):
                        self._sent = False
                    return None
                if isinstance(event, ClientLeft):
                    self._command = generator.throw(event)
                else:
                    self._command = generator.send(event)
                self._generator = generator
                return self._command
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            except ClientLeft:
                return None
            finally:
                if self._generator is None:
                    self.close()

    def next_command(self) -> Command | None:
        """Return the command that is due, taking one that was for the client as carried out."""
        with self._lock:
            if self.is_over or isinstance(self._command, StartReply | Relay):
                return self.advance()
            return self._command

    def client_left(self) -> bool:
        """Take in that the client has left, and return whether to read the reply to its end."""
        with self._lock:
            if not self.abandoned:
                self.advance(ClientLeft())
            return self.abandoned

    def on_wait(self, hurry: Callable[[], object]) -> None:
        """Have `hurry` called while another request waits for this one's hold."""
        if self._hold:
            self._hold.hurry = hurry

    def close(self) -> None:
        """Book what the request has used so far. Later calls do nothing.

        A reply that is still coming goes on to its client, as when it outlasts its run.
        """
        with self._lock:
            if self._closed:
                return
            self._closed = True
            try:
                reply = self._reader.close(self._body_ended) if self._reader else Reply()
                self._conversations.note_calls(reply)
                self._book(reply)
            finally:
                self._on_close(self)

    def poll(self, body: bytes, on_usage: Callable[[Reply], None]) -> Exchange:
        """Make the exchange for a request that fetches this one's reply."""
        request = replace(self.request, body=b"", json={}, streams=True, counting=None)
        return _Poll(self._limiter, self.api, request, body, on_usage)

    def settle_later(self, reply: Reply | None) -> None:
        """Settle a background request by its fetched reply, or by none at the run's end."""
        if reply and not reply.complete:  # it has failed
            self._limiter.settle(self._hold, [])
        elif reply:
            settled = self._usage.of_reply(reply, self._start_ns)
            self._limiter.settle(self._hold, settled.events, settled.with_fees)
        else:
            self._limiter.settle(None, [NO_USAGE_CAME])

    # The steps

    def _steps(self) -> _Steps[Answer | Relay | None]:
        """Admit the request, send it, and relay its reply. The last command is returned."""
        if not self.is_free:
            self._stop_if_looping()
            if count := self._worst.counting(self._limiter.remaining()):
                self._worst.counted((yield count))
        try:
            while True:
                admitted = yield from self._admit()
                if isinstance(admitted, Answer):
                    return admitted
                self._sent = True
                head = yield admitted
                self._start_reply(head)
                if not (self._edits and head.status in _REJECTIONS):
                    break
                self._drop_some_edits((yield from _read_error(head)))
            yield StartReply(("content-encoding", "content-length") if self._reply_editor else ())
            return (yield from self._relay(head))
        except ClientLeft:
            yield from self._read_on()
            return None

    def _admit(self) -> _Steps[Send | Answer]:
        """Get a hold, waiting while other requests' holds are in the way."""
        if self.is_free:
            self._start_ns = self._limiter.now_ns()
            return Send(self._body, self.request.streams)
        deadline_ns = self._limiter.now_ns() + _MAX_WAIT_SECONDS * 10**9
        can_wait = True
        while not self._closed:
            held = self._try_to_hold()
            if isinstance(held, Admitted):
                return self._edited_request(held)
            if isinstance(held, Stop):
                return self._refuse(held)
            seconds = (deadline_ns - self._limiter.now_ns()) / 1e9
            if not can_wait or seconds <= 0:
                limit = self._limiter.remaining().dollar_limit or "max_tokens"
                return self._refuse(refusal(limit, _HELD_BY_OTHERS))
            can_wait = yield Wait(seconds, self._limiter.on_change, self._limiter.waits_for_store)
        return Answer(self.api.refusal_status, _ENDED)

    def _relay(self, head: Head) -> _Steps[Relay]:
        """Read the reply on its way to the client.

        Its end is kept back until the usage is booked, so that the client's next request sees it.
        """
        length = head.headers.get("content-length", "")
        unread = int(length) if length.isdecimal() else -1
        data = b""
        while (chunk := (yield _READ)) != b"":
            if chunk is None:
                self._cut_if_used_up()
                continue
            data += self._read(chunk)
            unread -= len(chunk)
            if data and unread:
                yield Relay(data)
                data = b""
        return Relay(data + self._read(b""))

    def _read_on(self) -> _Steps[None]:
        """Read a reply that its client has left, if the provider will finish and charge for it.

        Most providers stop a stream that nobody reads, and finish any other reply.
        """
        reply = self._reader.reply if self._reader else Reply()
        will_finish = reply.has_stopped or not self._stops_with_its_reader
        if not (self._hold and will_finish) or self._status >= 300 or reply.complete:
            return
        self._hold.abandoned = True
        deadline_ns = self._limiter.now_ns() + READ_ON_SECONDS * 10**9
        while not self._closed and self._limiter.now_ns() < deadline_ns:
            event = yield _READ
            if isinstance(event, Head):
                self._start_reply(event)
            elif event is not None:
                self._read(event)
                if not event:
                    return

    # The request

    def _stop_if_looping(self) -> None:
        if self._limiter.stops_loops:
            conversations = self._conversations
            conversations.note_results(self._last.conversation, self.request, self._worst.bound)
            if conversations.loop_detector.is_looping:
                self._limiter.stop(LOOP)

    def _try_to_hold(self) -> Admitted | Stop | None:
        self._is_limited = self._editor.can_lower_limit
        remaining = self._limiter.remaining()
        estimate = self._worst.estimate(remaining, self._is_limited)
        if remaining.plan_percent:
            held = self._last.hold(estimate, self._editor.can_add_note)
            if not (isinstance(held, Stop) and held.reason == PLAN_LIMIT):
                return held
        # A plan's window is full, perhaps only this moment. Its last answer needs no output limit.
        return self._last.hold(estimate, self._editor.has_place_for_note)

    def _edited_request(self, admitted: Admitted) -> Send:
        """Take the hold, and edit the request so that it cannot use more."""
        self._hold, self._allowance = admitted
        self._start_ns = self._limiter.now_ns()
        output = self._allowance.output
        limit = output if output < self._worst.most_output else None
        self._edits = self._editor.edits(limit, self._worst.uses, self._last.is_last)
        body = edited(self.request, self._edits) if self._edits else self._body
        self._limiter.sending(admitted.hold, body)
        return Send(body, self.request.streams)

    def _refuse(self, stop: Stop) -> Answer:
        if self.may_be_free:
            self._limiter.mark_metered()
        self._limiter.stop(stop)
        if self._limiter.is_attended and stop.reason in LIMITS:
            text, is_plain = self._limiter.refusal_text(stop), is_from_codex(self.request.headers)
            return Answer(self.api.refusal_status, text, by_a_limit=True, is_plain=is_plain)
        why = _SPENT.format(stop.reason) if stop.reason in LIMITS else _ENDED
        return Answer(self.api.refusal_status, why, by_a_limit=True)

    def _drop_some_edits(self, error: bytes) -> None:
        """Release the hold, and prepare to send the request with fewer of the rejected edits."""
        self._editor.drop_some(self._edits, error)
        hold, self._hold = self._hold, None
        self._status, self._sent, self._edits = 0, False, {}
        if not self._closed:
            self._limiter.settle(hold, [])

    # The reply

    def _start_reply(self, head: Head) -> None:
        self._status = head.status
        self._usage.plan = plan_use(self.request, head.headers)
        if not 200 <= head.status < 300:
            return
        encoding = encoding_of(head.headers)
        self._reader = ReplyReader(self.api, head.headers)
        self._decode = decoder(encoding, MAX_REQUEST_BYTES)
        self._length = StreamLength(self._limiter.now_ns() / 1e9)
        self._editor.remember_rejection()
        hides_usage = self.request.usage_key in self._edits and self.request.hides_usage
        hides_thinking = False
        if self._last.is_last:
            self._last.note_went_through()
            behind_alias = self._memory.answered_by.get(self.request.model, "")
            hides_thinking = binds_thinking(self.request.model) or binds_thinking(behind_alias)
        if (hides_usage or hides_thinking) and encoding in UNAMBIGUOUS:
            self._reply_editor = ReplyEditor(self.api, hides_usage, hides_thinking)

    def _read(self, chunk: bytes) -> bytes:
        """Read a part of the body, and return what the client is to get. Empty means the end."""
        if not (reader := self._reader):
            return chunk
        self._body_ended = not chunk
        try:
            plain = self._decode(chunk) if chunk else b""
            reader.feed(plain)
            if self._reply_editor:
                chunk = self._reply_editor.edit(plain, reader.framing, self._body_ended)
        except ValueError:
            if self._reply_editor:  # the client was to get the decoded text
                raise Cut from None
            self._decode = lambda _: b""
            reader.is_damaged = True
        if reader.reply.tool_names or reader.reply.tasks:
            self._conversations.note_calls(reader.reply)
        self._cut_if_used_up()
        return chunk

    def _cut_if_used_up(self) -> None:
        """Raise `Cut` if a reply that has no lowered limit may have written all that is held."""
        stop, reader = self._allowance.if_cut, self._reader
        if not (stop and reader) or self._is_limited or reader.reply.complete:
            return
        self._length.advance(reader.reply.written_bytes, self._limiter.now_ns() / 1e9)
        written = self._length.shown_tokens
        if self._stops_with_its_reader and not reader.reply.has_stopped:
            written += self._length.unseen_tokens
        if written >= self._allowance.output:
            self._limiter.stop(stop)
            raise Cut

    @property
    def _stops_with_its_reader(self) -> bool:
        streams = self._reader.is_stream if self._reader else None
        if streams is None:
            streams = self.request.streams
        return streams and not self.request.runs_on

    # The usage

    def _book(self, reply: Reply) -> None:
        hold = self._hold
        if self._was_for_no_model(reply):
            if hold:
                self._limiter.settle(hold, [])
            return
        if not (hold or self.is_free):
            return
        if self.may_be_free:
            self._limiter.mark_metered()
        if error := self._free_failure(reply):
            self._limiter.settle(hold, [self._usage.failure(error, self._start_ns)])
            return
        # If the reply cannot be made sense of, the whole hold is unconfirmed.
        events: list[UsageEvent] = [NO_USAGE_CAME]
        most = hold.most if hold else None
        try:
            if reply.unfinished and reply.id and self.request.json.get("background"):
                self.unfinished_id, events = reply.id, []
            elif self._reader:
                events, is_final, with_fees = self._usage.of_reply(reply, self._start_ns)
                if is_final and isinstance(first := events[0], Request):
                    self._last.answered(reply, first.tokens)
                most = with_fees if is_final else self._most_so_far(reply)
                if self._reader.skipped_a_part and self.request.tools:
                    events.append(_TOO_LONG)
                if self._is_limited and reply.stopped_at_limit:
                    events += self._after_a_cut()
            else:
                most = self._most_so_far(reply)
                events.append(self._usage.failure("no_reply", self._start_ns))
        finally:
            self._limiter.settle(hold, events, most)

    def _was_for_no_model(self, reply: Reply) -> bool:
        """Return whether the request only looked like a model's, and remember what its reply shows.

        Only a whole reply can show that, as usage comes last.
        """
        request, endpoints = self.request, self._memory.endpoints
        if not request.is_doubtful:
            return False
        reader = self._reader
        is_whole = reader and self._body_ended and not reader.is_damaged
        # A model's stream may end before it has shown anything.
        may_be_cut_off = reply.failed or (request.streams and not request.unknown)
        if reply.is_from_a_model or (is_whole and not may_be_cut_off):
            endpoints.note_reply(request, self._status, reply)
            return endpoints.has_no_model(request)
        return self.is_free

    def _free_failure(self, reply: Reply) -> str:
        """Name the error of a request that is known to have cost nothing, if this is one."""
        if self._status >= 300:
            return str(self._status)
        if not self._sent:
            return "not_sent"
        return "failed" if reply.failed and not (reply.usage or reply.written_bytes) else ""

    def _after_a_cut(self) -> list[UsageEvent]:
        """Act on a reply that has stopped at the output limit, and return what to tell the user."""
        if self._last.is_last:
            return []
        if self._allowance.if_cut:
            self._last.cut(self._allowance.if_cut)
            return []
        return [_CUT_AT_SHARE] if self._allowance.output < self._worst.most_output else []

    def _most_so_far(self, reply: Reply) -> Usage | None:
        """Return the most that a request whose usage never came can have used."""
        request, output, uses = self.request, self._allowance.output, self._worst.uses
        if request.unknown and not request.model:
            return None
        if not (self._is_limited or request.streams):
            output = self._worst.most_output
        if request.unknown and self._body_ended:  # it may be no model's reply at all
            output = min(output, reply.written_bytes)
        elif self._stops_with_its_reader or self._body_ended:
            seconds = max(0, self._limiter.now_ns() - self._start_ns) / 1e9
            unseen = ALLOWANCE_TOKENS + math.ceil(seconds * _TOP_TOKENS_PER_SECOND)
            output = min(output, reply.written_bytes + unseen)
            uses = min(uses, reply.tool_calls) if request.streams else uses
        return self._worst.estimate_for(uses, self._is_limited).usage(output)


class _Poll(Exchange):
    """A request that fetches a background request's reply. It is free, so it is always sent."""

    def __init__(
        self,
        limiter: Limiter,
        api: ModelApi,
        request: ModelRequest,
        body: bytes,
        on_usage: Callable[[Reply], None],
    ) -> None:
        super().__init__(limiter, Memory(), api, request, body, lambda _: None)
        self._on_usage = on_usage

    def _admit(self) -> _Steps[Send | Answer]:
        yield from ()
        return Send(self._body, streams=True)

    def _book(self, reply: Reply) -> None:
        if reply.complete or (reply.failed and reply.id):
            self._on_usage(reply)


def _read_error(head: Head) -> _Steps[bytes]:
    """Read the whole of a rejection, which may name the edit that it is about."""
    chunks = []
    while (chunk := (yield _READ)) != b"":
        chunks.append(chunk or b"")
    with suppress(ValueError):
        return decoder(head.headers.get("content-encoding", ""), _MAX_ERROR_BYTES)(b"".join(chunks))
    return b""

"""One model request, from its admission to its usage."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from fullsend_otel._apis.base import ModelApi
from fullsend_otel._apis.reading import ReplyReader
from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import ModelRequest
from fullsend_otel._core.holds import ALLOWANCE_TOKENS, Allowance, Hold, Refusal
from fullsend_otel._core.limits import METERS
from fullsend_otel._core.repeats import LOOP
from fullsend_otel._core.usage import Notice, Request, Unseen, Usage, UsageEvent
from fullsend_otel._gate.account import Account
from fullsend_otel._gate.edits import Editor, Edits
from fullsend_otel._gate.encodings import UNAMBIGUOUS, decoder
from fullsend_otel._gate.json_edit import with_values
from fullsend_otel._gate.last_request import LastRequest
from fullsend_otel._gate.memory import Memory
from fullsend_otel._gate.recognise import MAX_REQUEST_BYTES
from fullsend_otel._gate.settlement import NO_USAGE_CAME, Settler
from fullsend_otel._gate.steps import Answer, Count, Cut, Send
from fullsend_otel._gate.stream_length import StreamLength
from fullsend_otel._gate.worst_case import WorstCase

WAIT_SECONDS = 0.02
# How long a reply is waited for once its client has left.
READ_ON_SECONDS = 60
# A reply that has ended is taken to have had at most a token for each byte that it showed, plus
# the allowance, plus this many unseen ones for each second that it ran.
_TOP_TOKENS_PER_SECOND = 1000
_MAX_WAIT_SECONDS = 15 * 60
_REJECTIONS = (400, 422)
_USAGE_CHUNK = re.compile(rb'^data:(?=.*"choices"\s*:\s*\[\s*\])(?=.*"usage"\s*:\s*\{).*\n', re.M)
_SPENT = "too little of the budget is left, so it could pass the run's {}"
_HELD_BY_OTHERS = "a request was not sent: others held all that was left, and it could not wait"
_TOO_LONG = Unseen("a model's reply was too long to be searched for the fees of its tools")
_CUT_AT_SHARE = Notice(
    "a reply was cut short at its share of what was left, and the run goes on; a request that sets "
    "an output limit of its own may use all that is left"
)


class Exchange:
    def __init__(
        self,
        account: Account,
        memory: Memory,
        api: ModelApi,
        request: ModelRequest,
        body: bytes,
        on_close: Callable[[Exchange], None],
    ) -> None:
        self.api, self.request, self._body = api, request, body
        # It is known by this id to the server, which is still at work on it.
        self.unfinished_id = ""
        self._account, self._on_close = account, on_close
        self._worst = WorstCase(account, memory, request)
        self._editor = Editor(memory, request)
        self._settler = Settler(account, memory, api, request, self._worst)
        self._last = LastRequest(account, memory.conversations, request, self._worst)
        self._conversations = memory.conversations
        self._hold: Hold | None = None
        self._allowance = Allowance(self._worst.most_output)
        self._is_limited = False
        self._edits: Edits = {}
        self._rejections = 0
        self._start_ns = 0
        self._reader: ReplyReader | None = None
        self._length = StreamLength(0.0)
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

    @property
    def edit_was_rejected(self) -> bool:
        """If so, the reply is not for the client: give its body to `try_again`."""
        return bool(self._edits) and self._status in _REJECTIONS

    def admit(
        self, must_not_wait: Callable[[], bool] = lambda: False
    ) -> Iterator[Count | Send | Answer | None]:
        """The steps to take. None means to wait `WAIT_SECONDS`.

        They end with `Answer` or `Send`, and go on if that is followed by `try_again`.
        """
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        if self._account.stops_loops:
            self._conversations.note_results(
                self._last.conversation, self.request, self._worst.bound
            )
            if self._conversations.repeats.is_looping:
                self._account.refuse(LOOP)
        if counting := self._worst.counting(self._account.room()):
            yield counting
        while True:
            step = self._try_to_admit(time.monotonic() > deadline or must_not_wait())
            rejections = self._rejections
            yield step
            if step and self._rejections == rejections:
                return

    def on_wait(self, hurry: Callable[[], object]) -> None:
        """Have `hurry` called while another request waits for this one's hold."""
        if self._hold:
            self._hold.hurry = hurry

    def counted(self, body: bytes) -> None:
        self._worst.counted(body)

    def try_again(self, error: bytes) -> None:
        """Prepare to send the request with fewer edits, as its host has rejected some."""
        with self._lock:
            self._editor.drop_some(self._edits, error)
            hold, self._hold, self._status, self._edits = self._hold, None, 0, {}
            self._rejections += 1
        self._account.end(hold, [])

    def reply_started(self, status: int, headers: Mapping[str, str]) -> tuple[str, ...]:
        """Returns the headers that will not be true of what `relay` returns."""
        self._status, encoding = status, headers.get("content-encoding", "").strip().lower()
        if 200 <= status < 300:
            self._reader = ReplyReader(self.api, headers)
            self._decode = decoder(encoding, MAX_REQUEST_BYTES)
            self._length = StreamLength(self._account.now_ns() / 1e9)
            self._editor.remember_rejection()
        asked = self.request.usage_key in self._edits and self.request.hides_usage
        self._hides_usage = asked and encoding in UNAMBIGUOUS and self._reader is not None
        return ("content-encoding", "content-length") if self._hides_usage else ()

    def relay(self, chunk: bytes) -> bytes:
        """Read a part of the reply, and return what the client is to get. Empty means the end."""
        if not (reader := self._reader):
            return chunk
        self._body_ended = not chunk
        plain = b""
        with self._lock:
            try:
                reader.feed(plain := self._decode(chunk) if chunk else b"")
            except ValueError:
                if self._hides_usage:  # the client was to get the decoded text
                    raise Cut from None
                self._decode = lambda _: b""
        if reader.reply.tool_names or reader.reply.tasks:
            self._conversations.note_calls(reader.reply)
        self.cut_if_used_up()
        if not self._hides_usage:
            return chunk
        # The client did not ask for that last chunk, and may fail on its empty `choices`.
        data = self._unfinished_line + plain
        end = data.rfind(b"\n") + 1 if chunk and len(data) < 2**20 else len(data)
        self._unfinished_line = data[end:]
        return _USAGE_CHUNK.sub(b"", data[:end])

    def cut_if_used_up(self) -> None:
        """Raise `Cut` if a reply that has no lowered limit may have written all that is held.

        `relay` calls it. Call it too while a stream is silent.
        """
        cut, reader = self._allowance.if_cut, self._reader
        if not (cut and reader) or self._is_limited or reader.reply.complete:
            return
        self._length.advance(reader.reply.written_bytes, self._account.now_ns() / 1e9)
        written = self._length.shown_tokens
        if self._stops_with_its_reader and not reader.reply.has_stopped:
            written += self._length.unseen_tokens
        if written >= self._allowance.output:
            self._account.refuse(cut)
            raise Cut

    def abandon(self) -> bool:
        """The client has left. Returns whether to go on reading the reply, and only then `close`.

        Most providers stop a stream that nobody reads, and finish any other reply.
        """
        reply = self._reader.reply if self._reader else Reply()
        is_ending = reply.has_stopped or not self._stops_with_its_reader
        if self._hold and self.in_flight and self._status < 300 and not reply.complete:
            self._hold.abandoned |= is_ending
        return self.abandoned and self.in_flight

    def close(self, *, sent: bool = True) -> None:
        """Must be called on every way out. Later calls do nothing."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            reply = self._reader.close(self._body_ended) if self._reader else Reply()
        try:
            self._conversations.note_calls(reply)
            self._book(reply, sent)
        finally:
            self._on_close(self)

    def poll(self, body: bytes, on_usage: Callable[[Reply], None]) -> Exchange:
        """For a request that fetches this one's reply."""
        request = replace(self.request, body=b"", json={}, streams=True, counting=None)
        return _Poll(self._account, self.api, request, body, on_usage)

    def settle_later(self, reply: Reply | None) -> None:
        """By a reply that was fetched, or by none if the run is ending."""
        if reply and not reply.complete:  # it has failed
            self._account.end(self._hold, [])
        elif reply:
            settled = self._settler.settle(reply, self._start_ns)
            self._account.end(self._hold, settled.events, settled.with_fees)
        else:
            self._account.end(None, [NO_USAGE_CAME])

    @property
    def _stops_with_its_reader(self) -> bool:
        streams = self._reader.is_stream if self._reader else None
        return (self.request.streams if streams is None else streams) and not self.request.runs_on

    def _try_to_admit(self, last_try: bool) -> Send | Answer | None:
        status, worst = self.api.refusal_status, self._worst
        with self._lock:
            if self._closed:
                return Answer(status, "its run has ended")
            self._is_limited = self._editor.can_lower_limit
            claim = worst.claim(self._account.room(), self._is_limited)
            held = self._last.hold(claim, self._editor.can_add_note)
            if isinstance(held, tuple):
                (self._hold, self._allowance), self._start_ns = held, self._account.now_ns()
        if held is None and last_try:
            held = Refusal(self._account.room().dollar_limit or "max_tokens", _HELD_BY_OTHERS)
        if isinstance(held, Refusal):
            self._account.refuse(held)
            why = _SPENT.format(held.limit) if held.limit in METERS else "its run has ended"
            return Answer(status, why, by_a_limit=True)
        if held is None:
            return None
        limit = self._allowance.output if self._allowance.output < worst.most_output else None
        self._edits = self._editor.edits(limit, worst.uses, self._last.is_last)
        body = with_values(self._body, self._edits) if self._edits else self._body
        self._account.sending(held[0], body)
        return Send(body)

    def _book(self, reply: Reply, sent: bool) -> None:
        if not (hold := self._hold):
            return None
        nothing_came = not (reply.usage or reply.written_bytes)
        if not sent or self._status >= 300 or (reply.failed and nothing_came):
            error = str(self._status) if self._status >= 300 else "failed" if sent else "not_sent"
            return self._account.end(hold, [self._settler.failure(error, self._start_ns)])
        events: list[UsageEvent] = [NO_USAGE_CAME]
        most: Usage | None = hold.most
        try:
            if reply.unfinished and reply.id and self.request.json.get("background"):
                self.unfinished_id, events = reply.id, []
            elif self._reader:
                events, is_final, with_fees = self._settler.settle(reply, self._start_ns)
                if is_final and isinstance(first := events[0], Request):
                    self._last.answered(reply, first.tokens)
                most = with_fees if is_final else self._most_so_far(reply)
                events += [_TOO_LONG] * bool(self._reader.skipped_a_part and self.request.tools)
                events += self._after_a_cut() if self._is_limited and reply.stopped_at_limit else []
            else:
                most = self._most_so_far(reply)
                events.append(self._settler.failure("no_reply", self._start_ns))
        finally:
            self._account.end(hold, events, most)
        return None

    def _after_a_cut(self) -> list[UsageEvent]:
        if self._last.is_last:
            return []
        if self._allowance.if_cut:
            self._last.cut(self._allowance.if_cut)
            return []
        return [_CUT_AT_SHARE] * (self._allowance.output < self._worst.most_output)

    def _most_so_far(self, reply: Reply) -> Usage | None:
        """The most that a request whose usage never came can have used."""
        request, output, uses = self.request, self._allowance.output, self._worst.uses
        if request.unknown and not request.model:
            return None
        if not (self._is_limited or request.streams):
            output = self._worst.most_output
        if request.unknown and self._body_ended:  # it may be no model's reply at all
            output = min(output, reply.written_bytes)
        elif self._stops_with_its_reader or self._body_ended:
            seconds = max(0, self._account.now_ns() - self._start_ns) / 1e9
            unseen = ALLOWANCE_TOKENS + math.ceil(seconds * _TOP_TOKENS_PER_SECOND)
            output = min(output, reply.written_bytes + unseen)
            uses = min(uses, reply.tool_calls) if request.streams else uses
        return self._worst.claim_for(uses, self._is_limited).usage(output)


class _Poll(Exchange):
    """It is free, so it is always sent."""

    def __init__(
        self,
        account: Account,
        api: ModelApi,
        request: ModelRequest,
        body: bytes,
        on_usage: Callable[[Reply], None],
    ) -> None:
        super().__init__(account, Memory(), api, request, body, lambda _: None)
        self._on_usage = on_usage

    def _try_to_admit(self, last_try: bool) -> Send:
        return Send(self._body)

    def _book(self, reply: Reply, sent: bool) -> None:
        if reply.complete or (reply.failed and reply.id):
            self._on_usage(reply)

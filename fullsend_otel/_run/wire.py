"""Joins a live run to the gate, and to the proxy if it has one."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from fullsend_otel._apis.hosts import BASE_URL_VARIABLE, is_a_providers
from fullsend_otel._core.holds import Allowance, Claim, Hold, Refusal, Room
from fullsend_otel._core.price import Price
from fullsend_otel._core.usage import (
    HTTP,
    NO_USAGE,
    PROXY,
    Billing,
    Metered,
    Usage,
    UsageEvent,
)
from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.gate import Gate
from fullsend_otel._gate.steps import Answer
from fullsend_otel._run.agent_note import AgentNote
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer
from fullsend_otel._sources import RUNTIMES

if TYPE_CHECKING:
    from fullsend_otel._proxy.server import Proxy

# An agent that has exited has closed its connections, but the proxy may not have seen that yet.
_SETTLING_SECONDS = 1.0
_SESSION_HEADERS = [each.session_header for each in RUNTIMES.values() if each.session_header]


class Wire(Observer):
    def __init__(self, run: LiveRun, proxy: Proxy | None = None) -> None:
        self._run = run
        self._gate = Gate()
        self.proxy = proxy
        self._used_tickets: set[str] = set()
        if proxy:
            proxy.serve(self)

    def from_client(
        self, iteration: LiveIteration | None, url: str, headers: Mapping[str, str], body: bytes
    ) -> Exchange | Answer | None:
        """A request that this process is about to send."""
        account, model_host = _RunAccount(self._run, iteration, HTTP), self.is_model_host(url)
        if opened := self._gate.open(account, url, headers, body, model_host=model_host):
            account.mark_metered()
        return opened

    def is_model_host(self, url: str) -> bool:
        address = urlsplit(url)
        return is_a_providers(address.hostname or "") or address.netloc in self._named_hosts

    @cached_property
    def _named_hosts(self) -> set[str]:
        named = (url for name, url in os.environ.items() if re.fullmatch(BASE_URL_VARIABLE, name))
        return {url.strip().partition("://")[2].partition("/")[0].lower() for url in named}

    def environment(self) -> dict[str, str]:
        return self.proxy.env if self.proxy else {}

    def before_end(self) -> None:
        if self.proxy:
            self._gate.wait_until_idle(_SETTLING_SECONDS)
        self._gate.forget_conversations()

    def before_finish(self) -> None:
        if self.proxy:
            self.proxy.close()
        self._gate.close()

    # For the proxy

    @property
    def has_hard_limit(self) -> bool:
        return bool(self._run.room().spend_limit)

    def open_exchange(
        self, url: str, headers: dict[str, str], body: bytes
    ) -> Exchange | Answer | None:
        account, opened = _RunAccount(self._run, iteration := self._run.current, PROXY), None
        if iteration and not iteration.session_on_the_wire:
            iteration.session_on_the_wire = next(
                filter(None, map(headers.get, _SESSION_HEADERS)), ""
            )
        if self._has_ticket(body) or (
            opened := self._gate.open(account, url, headers, body, model_host=True)
        ):
            account.mark_metered()
        if isinstance(opened, Answer) and not self.has_hard_limit:
            self._run.note_uncounted(iteration, f"a request was sent unread: {opened.message}")
            return None
        return opened

    def admit_unread(self, host: str, cause: str) -> bool:
        run = self._run
        if limit := run.room().reached:
            run.refuse(
                run.current, Refusal(limit, f"a connection to {host} was refused at {limit}")
            )
            return False
        run.note_uncounted(run.current, cause)
        return True

    def note_refusal(self, warning: str) -> None:
        self.warn(warning)
        _RunAccount(self._run, self._run.current, PROXY).mark_metered()

    def warn(self, message: str) -> None:
        self._run.warnings.once(message)

    def use_up(self, ticket: str) -> None:
        """It is for a proxy further out. Needs the run's lock."""
        self._used_tickets.add(ticket)

    def _has_ticket(self, body: bytes) -> bool:
        """Whether the HTTP hook or an inner run has admitted this request. It passes once."""
        with self._run.lock:
            tickets = {ticket for hold in self._run.meter.holds for ticket in hold.tickets}
            self._used_tickets &= tickets
            digest = _digest(body) if tickets - self._used_tickets else ""
            for ticket in tickets - self._used_tickets:
                if ticket.startswith(digest):
                    self._used_tickets.add(ticket)
                    return True
        return False


class _RunAccount:
    """One request's view of its run."""

    def __init__(self, run: LiveRun, iteration: LiveIteration | None, source: str) -> None:
        self._run, self._iteration, self._source = run, iteration, source
        self.wraps_up, self.stops_loops = run.options.wrap_up, run.options.stops_loops

    def mark_metered(self) -> None:
        """If all that follows is errors and refusals, the cost is known to be nothing."""
        if not (self._iteration and self._source in self._iteration.tally.metered_by):
            with self._run.lock:
                self._run.loop.state.metered = True
                self.end(None, [Metered()])

    def price(self, model: str, billing: Billing) -> Price | None:
        return self._run.options.prices.find(model, billing)

    def room(self) -> Room:
        return self._run.room()

    def now_ns(self) -> int:
        return self._iteration.now_ns() if self._iteration else time.time_ns()

    def hold(self, claim: Claim) -> tuple[Hold, Allowance] | Refusal | None:
        run = self._run
        with run.lock:
            if run.ended.is_set():
                return Refusal("", "its run has ended")
            if not isinstance(allowed := run.allow(claim), Allowance):
                return allowed
            run.meter.holds.add(hold := Hold(claim.usage(allowed.output)))
            run.publish()
            return hold, allowed

    def sending(self, hold: Hold, body: bytes) -> None:
        run = self._run
        is_outermost = self._source == PROXY and not run.start.outer_run_id
        if run.terms.proxied and not is_outermost:
            ticket = _digest(body) + os.urandom(4).hex()
            with run.lock:
                hold.tickets = [ticket]
                if self._source == PROXY:
                    run.observer(Wire).use_up(ticket)
                if not run.ended.is_set():
                    run.publish()

    def end(
        self, hold: Hold | None, events: Sequence[UsageEvent], most: Usage | None = None
    ) -> None:
        run, meter = self._run, self._run.meter
        with run.lock:
            if run.ended.is_set():
                return
            before = meter.usage
            if hold and hold.kept is not NO_USAGE:
                meter.keep(NO_USAGE - hold.kept)
            if hold and not most:
                meter.holds.discard(hold)
            # A hold that is kept stands until its amount is known, should the run die in between.
            run.charge(self._iteration, events, self._source)
            if hold and most:
                booked = meter.usage - before
                unconfirmed_usd = max(0.0, most.spend_usd - max(0.0, booked.spend_usd))
                meter.holds.discard(hold)
                hold.kept = Usage(most.tokens.beyond(booked.tokens), 0.0, unconfirmed_usd)
                meter.keep(hold.kept)
            if hold and (most or not events):
                run.publish()

    def refuse(self, refusal: Refusal) -> None:
        self._run.refuse(self._iteration, refusal)

    def leave_note(self) -> None:
        self._run.observer(AgentNote).leave()


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:16]

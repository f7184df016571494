"""Opens a run's exchanges, and knows which of them have not ended."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Mapping
from functools import cached_property, partial
from urllib.parse import urlsplit

from fullsend_otel._apis.base import Reply
from fullsend_otel._apis.registry import BASE_URL_VARIABLE, is_provider_host, polled_id
from fullsend_otel._gate.body import path_of, recognise
from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.memory import Conversations, Memory
from fullsend_otel._gate.protocol import Answer, Limiter

# An agent that has exited has closed its connections, but the proxy may not have seen that yet.
_SETTLING_SECONDS = 1.0


class Gate:
    """All of one run's model requests pass it, from the proxy and from the HTTP hook."""

    def __init__(self) -> None:
        self._memory = Memory()
        self._open: set[Exchange] = set()
        # Those that run in the background, by the id of their reply.
        self._unfinished: dict[str, Exchange] = {}
        self._changed = threading.Condition()

    def open_for_hook(
        self, limiter: Limiter, url: str, headers: Mapping[str, str], body: bytes
    ) -> Exchange | Answer | None:
        """Open the exchange of a request that this process is to send. None means it is free."""
        opened = self._open_exchange(limiter, url, headers, body, self.is_model_host(url))
        if opened and not (isinstance(opened, Exchange) and opened.may_be_free):
            limiter.mark_metered()
        return opened

    def open_for_proxy(
        self, limiter: Limiter, url: str, headers: Mapping[str, str], body: bytes
    ) -> Exchange | Answer | None:
        """Open the exchange of a request to a model host. None means to send it as it is."""
        limiter.note_session(headers)
        if limiter.use_ticket(body):
            limiter.mark_metered()
            return None
        opened = self._open_exchange(limiter, url, headers, body, model_host=True)
        if opened:
            limiter.mark_metered()
        if isinstance(opened, Answer) and not limiter.remaining().spend_limit:
            limiter.note_uncounted(f"a request was sent unread: {opened.message}")
            return None
        return opened

    def is_model_host(self, url: str) -> bool:
        """Return whether a URL's host is a provider's, or one that the environment names."""
        address = urlsplit(url)
        return is_provider_host(address.hostname or "") or address.netloc in self._named_hosts

    def end_iteration(self, has_proxy: bool) -> None:
        """Let the proxy's requests end, briefly, and forget the iteration's conversations."""
        if has_proxy:
            with self._changed:
                self._changed.wait_for(lambda: not self._open, _SETTLING_SECONDS)
        self._memory.conversations = Conversations()

    def go_on(self) -> None:
        """Forget the wrap-up, as a budget that stopped the work has money again."""
        self._memory.conversations.go_on()

    def close(self) -> None:
        """Book what the requests that are still in flight have used so far."""
        with self._changed:
            in_flight = list(self._open)
        for exchange in in_flight:
            exchange.close()
        for reply_id in list(self._unfinished):
            self._settle(reply_id, None)

    @cached_property
    def _named_hosts(self) -> set[str]:
        names = filter(re.compile(BASE_URL_VARIABLE).fullmatch, os.environ)
        named = (os.environ.get(name, "") for name in names)
        return {url.strip().partition("://")[2].partition("/")[0].lower() for url in named}

    def _open_exchange(
        self, limiter: Limiter, url: str, headers: Mapping[str, str], body: bytes, model_host: bool
    ) -> Exchange | Answer | None:
        if reply_id := polled_id(path_of(url)):
            earlier = self._unfinished.get(reply_id)
            return earlier.poll(body, partial(self._settle, reply_id)) if earlier else None
        try:
            if not (found := recognise(url, headers, body, model_host)):
                return None
            api, request = found
            exchange = Exchange(limiter, self._memory, api, request, body, self._forget)
        except (ValueError, RecursionError) as error:
            cause = error if isinstance(error, ValueError) else "it is nested too deeply"
            return Answer(400, f"{cause}, so it cannot be metered")
        with self._changed:
            self._open.add(exchange)
        return exchange

    def _settle(self, reply_id: str, reply: Reply | None) -> None:
        if exchange := self._unfinished.pop(reply_id, None):
            exchange.settle_later(reply)

    def _forget(self, exchange: Exchange) -> None:
        with self._changed:
            self._open.discard(exchange)
            if exchange.unfinished_id:
                self._unfinished[exchange.unfinished_id] = exchange
            self._changed.notify_all()

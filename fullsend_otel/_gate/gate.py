"""Tells model requests from other requests, and knows which of a run's are in flight."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from urllib.parse import urlsplit

from fullsend_otel._core.usage import Unseen
from fullsend_otel._gate.exchange import Account, Exchange
from fullsend_otel._gate.input_bound import InputBounds
from fullsend_otel._gate.model_request import ModelRequest
from fullsend_otel._gate.steps import Answer
from fullsend_otel._sources import model_apis

_UNREAD = Unseen("a batch, image, audio or similar request went to a model API, and is not priced")
_PROMPT_KEYS = {"messages", "input", "prompt", "request", "previous_response_id", "conversation"}
_PROMPT_KEYS |= {"max_tokens", "max_output_tokens", "stream"}


def costs_money(method: str, url: str) -> bool:
    """Whether the gate wants to see this request."""
    path = urlsplit(url).path
    return method == "POST" and bool(model_apis.api_at(path) or model_apis.UNREAD.search(path))


class Gate:
    def __init__(self) -> None:
        self._bounds = InputBounds()
        self._open: set[Exchange] = set()
        self._changed = threading.Condition()

    def open(
        self,
        account: Account,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        *,
        model_host: bool,
    ) -> Exchange | Answer | None:
        """None means to send the request as it is.

        Other services have paths such as /messages too. Where the host is not known to be a
        `model_host`, only a JSON request with a model and a prompt is taken for a model's.
        """
        if (found := model_apis.api_at(urlsplit(url).path)) is None:
            if model_host or b'"model"' in body:
                account.end(None, [_UNREAD])
            return None
        try:
            request = ModelRequest(*found, url, headers, body)
            named = request.model or "/deployments/" in url
            if not (model_host or found[1] or (named and request.json.keys() & _PROMPT_KEYS)):
                return None
            exchange = Exchange(account, self._bounds, request, self._forget)
        except (ValueError, RecursionError) as error:
            cause = error if isinstance(error, ValueError) else "it is nested too deeply"
            is_json = "json" in headers.get("content-type", "json")
            is_a_models = model_host or found[1] or (is_json and b'"model"' in body)
            return Answer(400, f"{cause}, so it cannot be metered") if is_a_models else None
        with self._changed:
            self._open.add(exchange)
        return exchange

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._open, seconds)

    def close(self) -> None:
        """Book what the requests that are still in flight have used so far."""
        with self._changed:
            in_flight = list(self._open)
        for exchange in in_flight:
            exchange.close()

    def _forget(self, exchange: Exchange) -> None:
        with self._changed:
            self._open.discard(exchange)
            self._changed.notify_all()

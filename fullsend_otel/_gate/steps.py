"""What the gate tells a proxy or an HTTP client to do with a request."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from fullsend_otel._core.errors import NOT_SENT, NOT_SENT_HEADER


class Send(NamedTuple):
    body: bytes


class Answer(NamedTuple):
    """Our own reply, in a shape that the clients of every API read."""

    status: int
    # It has no figures: some clients retry when they see 500 or 429 in a message.
    message: str
    by_a_limit: bool = False

    @property
    def headers(self) -> list[tuple[str, str]]:
        retry = "true" if self.status == 502 else "false"  # a network fault may pass
        mark = [(NOT_SENT_HEADER, "true")] if self.by_a_limit else []
        return [("content-type", "application/json"), ("x-should-retry", retry), *mark]

    @property
    def body(self) -> bytes:
        message = f"{NOT_SENT}: {self.message}"
        error = {"type": "invalid_request_error", "code": str(self.status), "message": message}
        return msgspec.json.encode({"type": "error", "error": error, "message": message})


class Count(NamedTuple):
    """Post this to the request's host with its headers, and give the reply's body to `counted`."""

    # The path and the query.
    target: str
    body: bytes


class Cut(Exception):
    """The reply has used up what was held for it. Close both connections."""

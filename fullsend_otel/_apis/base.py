"""`ModelApi`, the base class that each model API implements."""

from __future__ import annotations

from collections.abc import Mapping

from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import ModelRequest
from fullsend_otel._core.fields import Json

# A reply's usage under the names of genai-prices, where `input_tokens` includes the cache.
UnitCounts = dict[str, int]


class ModelApi:
    """One model API: the paths that call it, and how to read its requests and replies."""

    # A pattern for the path of a POST. It may have a group named `model`.
    path = ""
    # A pattern, with a group named `id`, for the path where a reply can be fetched later.
    poll_path = ""
    # Its name in OpenTelemetry's conventions.
    operation = "chat"
    # The status that its clients do not retry.
    refusal_status = 402
    # Only the request's name for the model has all that the price depends on, such as the region.
    priced_as_asked = False

    def read_request(self, request: ModelRequest) -> None:
        """Fill in what the request's cost depends on, and where it may be edited."""

    def read_headers(self, headers: Mapping[str, str], reply: Reply) -> None:
        """Update `reply` from the response's headers."""

    def read_event(self, event: Json, reply: Reply) -> None:
        """Update `reply` from one event of a stream, or from a whole body.

        The event may be in another API's format.
        """

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        """Return the counts in a reply's usage, or None if it does not have this API's shape."""
        return None

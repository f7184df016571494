"""A request to a model API: what it asks for, and how to make it ask for less."""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

import msgspec

from fullsend_otel._core.usage import Billing
from fullsend_otel._gate.encodings import decoder
from fullsend_otel._gate.json_edit import value_at, with_value
from fullsend_otel._sources import model_apis
from fullsend_otel._sources.fields import Json, count, label, read_json
from fullsend_otel._sources.model_apis import ModelApi

MAX_REQUEST_BYTES = 64 * 2**20
# For a request that sets no limit, to a model whose own is not known: what it is taken to write
# at most, and the highest limit that it is likely to accept.
_ASSUMED_MAX_OUTPUT = 128_000
_ACCEPTED_LIMIT = 16_384
# A reply with less room than this is not worth its input.
_LEAST_OUTPUT = 256
_LEAST_THINKING = 1024
_SIGNATURE_HEADER = re.compile(
    r"content-md5|(content-|repr-)?digest|signature|x-amz-(content-sha256|checksum-.*)"
)
_CLAUDE_CODE_CHECKSUM = re.compile(rb'x-anthropic-billing-header[^"]{0,500}cch=(?!0+\b)\w')
_ONE_HOUR_CACHE = re.compile(rb'"ttl"\s*:\s*"1h"')
_STREAM_PATH = re.compile(r"[:-]stream\w*$")
_USAGE_IN_STREAM = ("stream_options", "include_usage")


class ModelRequest:
    def __init__(
        self, api: ModelApi, path_model: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> None:
        """`headers` has lower-case names. Raises `ValueError` if the body cannot be read."""
        self.api, self.body = api, body
        if len(body) > MAX_REQUEST_BYTES:
            raise ValueError(f"it is over {MAX_REQUEST_BYTES >> 20} MiB")
        plain = decoder(headers.get("content-encoding", ""), MAX_REQUEST_BYTES)(body)
        try:
            document = read_json(plain)
        except ValueError:
            document = None
        if type(document) is not dict:
            raise ValueError("it is not a JSON object")
        self.json: Json = document
        address = urlsplit(url)
        self.model = label(unquote(path_model) or self.json.get("model"))
        self.streams = self.json.get("stream") is True or bool(_STREAM_PATH.search(address.path))
        tier, speed = label(self.json.get("service_tier")), label(self.json.get("speed"))
        self.billing = Billing(f"{address.scheme}://{address.hostname}/", tier, speed)
        self.caches_for_an_hour = b'"1h"' in plain and bool(_ONE_HOUR_CACHE.search(plain))
        self.signed = (
            headers.get("authorization", "").startswith("AWS4-")
            or "x-amz-signature=" in address.query.lower()
            or any(map(_SIGNATURE_HEADER.fullmatch, headers))
            or bool(_CLAUDE_CODE_CHECKSUM.search(plain))
        )
        self._limits = {key: count(value_at(self.json, key)) for key in api.limit_keys}
        asked = max(self._limits.values(), default=0)
        # Bedrock's other models, and the backend of a ChatGPT login, reject our limit.
        takes_limit = asked or (api.limit_keys and api is not model_apis.BEDROCK)
        takes_limit = takes_limit and address.hostname != "chatgpt.com"
        self.alterable = bool(takes_limit) and plain == body and not self.signed

        self.sets_no_limit = not asked
        own_limit = model_apis.max_output_tokens(self.model)
        self.most_output = asked or own_limit or _ASSUMED_MAX_OUTPUT
        if api is model_apis.EMBEDDINGS:
            self.most_output = 0
        self.highest_limit = asked or own_limit or _ACCEPTED_LIMIT
        self.answers = count(value_at(self.json, api.answers_key)) or 1
        self._thinking = count(value_at(self.json, api.thinking_key))
        self.least_output = _LEAST_OUTPUT + _LEAST_THINKING * bool(self._thinking)

    @property
    def lacks_usage(self) -> bool:
        """A Chat Completions stream gives its usage only if it is asked to."""
        is_chat = self.api is model_apis.CHAT
        return is_chat and self.streams and not value_at(self.json, _USAGE_IN_STREAM)

    def altered(self, limit: int | None) -> bytes:
        """The body with this output limit, if any, and asking for its usage."""
        body = with_value(self.body, _USAGE_IN_STREAM, True) if self.lacks_usage else self.body
        if limit is None:
            return body
        keys = [key for key, asked in self._limits.items() if asked]
        # OpenAI's own models want the newer of the two names.
        newer = self.api is model_apis.CHAT and re.match(r"(\w+/)?(gpt-[4-9]|o\d)", self.model)
        for key in keys or [self.api.limit_keys[bool(newer)]]:
            body = with_value(body, key, limit)
        if self._thinking >= limit:
            body = with_value(body, self.api.thinking_key, max(_LEAST_THINKING, limit * 3 // 4))
        return body

    def for_counting(self) -> bytes:
        keys = self.api.count_keys
        return msgspec.json.encode({key: self.json[key] for key in keys if key in self.json})

"""Tells the requests that may cost money from the rest, and reads them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import SplitResult, unquote, urlsplit

from fullsend_otel._apis import hosts
from fullsend_otel._apis.base import ModelApi
from fullsend_otel._apis.registry import OTHER, api_at, polled_id
from fullsend_otel._apis.request import ModelRequest
from fullsend_otel._core.fields import Json, label, read_json
from fullsend_otel._gate.encodings import decoder

MAX_REQUEST_BYTES = 64 * 2**20
_SIGNATURE_HEADER = re.compile(
    r"content-md5|(content-|repr-)?digest|signature|x-amz-(content-sha256|checksum-.*)"
)
_STREAM_PATH = re.compile(r"[:-]stream\w*$")
_PROMPT_KEYS = {"messages", "input", "prompt", "contents", "request", "previous_response_id"}
_OTHER_MODEL_KEYS = {"conversation", "max_tokens", "max_output_tokens", "stream"}


def path_of(url: str) -> str:
    return unquote(urlsplit(url).path).rstrip("/")


def wants_to_see(method: str, url: str) -> bool:
    """Whether a request to a model host may cost money, or bring an earlier one's usage."""
    if method not in ("GET", "POST"):
        return False
    return bool(polled_id(path := path_of(url))) or (method == "POST" and not hosts.is_free(path))


def recognise(
    url: str, headers: Mapping[str, str], body: bytes, model_host: bool
) -> tuple[ModelApi, ModelRequest] | None:
    """`headers` has lower-case names. Raises `ValueError` for a model request that is unreadable.

    Other services have paths such as /messages too. Where the host is not known to be a
    `model_host`, a request must name a model and have a prompt.
    """
    address, path = urlsplit(url), path_of(url)
    api, match = api_at(path)
    in_path = match.groupdict().get("model") if match else None
    try:
        plain, document = _read(headers, body)
    except ValueError:
        is_json = "json" in headers.get("content-type", "json")
        if api is not OTHER and (model_host or in_path or (is_json and b'"model"' in body)):
            raise
        plain, document = body, {}  # such as a form with a file
    model = label(in_path or document.get("model"))
    names_a_model = model or "agent_id" in document
    if api is OTHER and not names_a_model and hosts.is_free_without_a_model(path):
        return None
    keys = _PROMPT_KEYS if api is OTHER else _PROMPT_KEYS | _OTHER_MODEL_KEYS
    has_prompt = (model or "/deployments/" in path) and document.keys() & keys
    is_known_to_cost = api is OTHER and match and (b'"model"' in plain or "/models/" in path)
    if not (model_host or in_path or has_prompt or is_known_to_cost):
        return None

    base_url = f"{address.scheme}://{address.hostname}{path[: match.start()] if match else ''}/"
    request = ModelRequest(address, headers, plain, document, model, base_url)
    request.streams = document.get("stream") is True or bool(_STREAM_PATH.search(path))
    request.tier = label(document.get("service_tier"))
    api.read_request(request)
    if plain != body or _is_signed(address, headers):  # its headers would not fit another body
        request.sealed, request.counting = True, None
    return api, request


def _read(headers: Mapping[str, str], body: bytes) -> tuple[bytes, Json]:
    if len(body) > MAX_REQUEST_BYTES:
        raise ValueError(f"it is over {MAX_REQUEST_BYTES >> 20} MiB")
    plain = decoder(headers.get("content-encoding", ""), MAX_REQUEST_BYTES)(body)
    try:
        document = read_json(plain)
    except ValueError:
        document = None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if type(document) is not dict:
        raise ValueError("it is not a JSON object")
    return plain, document


def _is_signed(address: SplitResult, headers: Mapping[str, str]) -> bool:
    return (
        headers.get("authorization", "").startswith("AWS4-")
        or "x-amz-signature=" in address.query.lower()
        or any(map(_SIGNATURE_HEADER.fullmatch, headers))
    )

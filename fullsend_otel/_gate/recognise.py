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
# Mistral's conversations run a model without naming it.
_AGENT_KEYS = {"agent_id", "inputs"}
_FORM_MODEL = re.compile(rb'name="model"\r\n(?:[ -~]+\r\n){0,3}\r\n([ -~]{1,200})\r\n')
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
    in_path = match.groupdict().get("model") if match else ""
    # Other services have /model/NAME/invoke too, but the names of language models have a version.
    is_a_models: object = model_host or re.search(r"\d", in_path or "")
    try:
        plain, document = _read(headers, body)
    except ValueError:
        is_object = "json" in headers.get("content-type", "json") and body.lstrip()[:1] != b"["
        if api is not OTHER and (is_a_models or (is_object and b'"model"' in body)):
            raise
        field = _FORM_MODEL.search(body)
        plain, document = body, {"model": field[1].decode()} if field else {}
    model = label(in_path or document.get("model"))
    if api is OTHER:
        if not (model or document.keys() & _AGENT_KEYS) and hosts.is_free_without_a_model(path):
            return None
        # With a usage of its own, it is the record of a call that is being saved somewhere.
        asks = document.keys() & _PROMPT_KEYS and "usage" not in document
        is_a_models = is_a_models or (model and (match or asks)) or "/messages/batches" in path
    elif document.get("model") or "/deployments/" in path:
        is_a_models = is_a_models or document.keys() & (_PROMPT_KEYS | _OTHER_MODEL_KEYS)
    if not is_a_models:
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

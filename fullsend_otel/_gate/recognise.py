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
    """Return a URL's path, unquoted and without a final slash."""
    return unquote(urlsplit(url).path).rstrip("/")


def wants_to_see(method: str, url: str) -> bool:
    """Return whether a request to a model host may cost money, or bring an earlier one's usage."""
    if method not in ("GET", "POST"):
        return False
    path = path_of(url)
    return bool(polled_id(path)) or (method == "POST" and not hosts.is_free(path))


def recognise(
    url: str, headers: Mapping[str, str], body: bytes, model_host: bool
) -> tuple[ModelApi, ModelRequest] | None:
    """Read a request to a model and return it with its API, or return None for any other request.

    Other services have paths such as /messages too. Where the host is not known to be a
    `model_host`, a request must name a model and have a prompt.

    `headers` has lower-case names. Raises `ValueError` for a model request that is unreadable.
    """
    address = urlsplit(url)
    path = path_of(url)
    api, match = api_at(path)
    model_in_path = match.groupdict().get("model") if match else ""
    # Other services have /model/NAME/invoke too, but the names of language models have a version.
    url_shows_a_model = model_host or bool(re.search(r"\d", model_in_path or ""))
    try:
        plain, document = _read(headers, body)
    except ValueError:
        is_object = "json" in headers.get("content-type", "json") and body.lstrip()[:1] != b"["
        if api is not OTHER and (url_shows_a_model or (is_object and b'"model"' in body)):
            raise
        field = _FORM_MODEL.search(body)
        plain = body
        document = {"model": field[1].decode()} if field else {}
    model = label(model_in_path or document.get("model"))
    if api is OTHER:
        if not (model or document.keys() & _AGENT_KEYS) and hosts.is_free_without_a_model(path):
            return None
        # With a usage of its own, it is the record of a call that is being saved somewhere.
        has_prompt = bool(document.keys() & _PROMPT_KEYS) and "usage" not in document
        calls_a_model = bool(model) and (match is not None or has_prompt)
        looks_like_a_call = calls_a_model or "/messages/batches" in path
    else:
        names_a_model = bool(document.get("model")) or "/deployments/" in path
        has_model_keys = bool(document.keys() & (_PROMPT_KEYS | _OTHER_MODEL_KEYS))
        looks_like_a_call = names_a_model and has_model_keys
    if not (url_shows_a_model or looks_like_a_call):
        return None

    prefix = path[: match.start()] if match else ""
    base_url = f"{address.scheme}://{address.hostname}{prefix}/"
    request = ModelRequest(
        url=address, headers=headers, body=plain, json=document, model=model, base_url=base_url
    )
    request.streams = document.get("stream") is True or bool(_STREAM_PATH.search(path))
    request.tier = label(document.get("service_tier"))
    api.read_request(request)
    if plain != body or _is_signed(address, headers):  # its headers would not fit another body
        request.sealed = True
        request.counting = None
    return api, request


def _read(headers: Mapping[str, str], body: bytes) -> tuple[bytes, Json]:
    """Return a body decompressed and as a JSON object, or raise `ValueError` with the reason."""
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
    """Return whether the request has a signature or checksum that an edit would break."""
    return (
        headers.get("authorization", "").startswith("AWS4-")
        or "x-amz-signature=" in address.query.lower()
        or any(map(_SIGNATURE_HEADER.fullmatch, headers))
    )

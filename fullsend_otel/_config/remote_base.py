"""Reads a harness's `base` that is a URL: from upstream's cache, or else fetched if allowed."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fullsend_otel._config import document, fullsend_config
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._waiting import BackgroundCall

FETCH_SECONDS = 15


def read_remote_base(reference: str, root: Path) -> document.Field:
    """Return the document at an https URL, checked against the `#sha256=` pin that ends the URL.

    `root` is the fullsend directory, which has the cache and the list of allowed prefixes.
    """
    url, _, pin = reference.partition("#")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ConfigError("it is not a valid URL") from None
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if parts.scheme != "https":
        raise ConfigError(f"{shown} is not an https URL")
    if not re.fullmatch("sha256=[0-9a-fA-F]{64}", pin):
        raise ConfigError(f"{shown} must be pinned by #sha256= and 64 hex digits")
    digest = pin.removeprefix("sha256=").lower()

    cached = root / ".fullsend-cache/resources/sha256" / digest / "content"
    if cached.is_file():
        origin, content = str(cached), document.read_bytes(cached)
    elif _allowed(url, root):
        origin, content = shown, _fetch(url, shown)
    else:
        raise ConfigError(
            f"{shown} is not in {root / '.fullsend-cache'}, and no prefix under "
            f"allowed_remote_resources in {root / 'config.yaml'} permits fetching it"
        )
    if len(content) <= document.MAX_BYTES and hashlib.sha256(content).hexdigest() != digest:
        raise ConfigError(f"{origin} does not match its sha256 pin")
    return document.parse(content, shown)


def _allowed(url: str, root: Path) -> bool:
    path = unquote(unquote(urlsplit(url).path))
    if ".." in re.split(r"[/\\]", path) or "\\" in url:
        return False
    prefixes = fullsend_config.allowed_prefixes(root)
    # The whole host must match: https://example.com is also a prefix of https://example.com.test.
    return any(url.startswith(p) and p.split("/")[2:3] == url.split("/")[2:3] for p in prefixes)


def _fetch(url: str, shown: str) -> bytes:
    import requests

    def download() -> bytes:
        with requests.get(url, stream=True, timeout=FETCH_SECONDS, allow_redirects=False) as reply:
            if reply.status_code != 200:
                raise ConfigError(f"{shown} answered HTTP {reply.status_code}")
            content = b""
            for chunk in reply.iter_content(2**16):
                content += chunk
                if len(content) > document.MAX_BYTES:
                    break
            return content

    try:
        return BackgroundCall(download, "fullsend-fetch").result(FETCH_SECONDS)
    except ConfigError:
        raise
    except TimeoutError:
        raise ConfigError(f"{shown} was not fetched within {FETCH_SECONDS} s") from None
    except Exception as error:  # the library's own words can quote a password in the URL
        raise ConfigError(f"{shown} cannot be fetched ({type(error).__name__})") from None

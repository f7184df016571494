"""The user's own proxy and certificate settings, which carry over to the run's proxy."""

from __future__ import annotations

import base64
import ipaddress
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import certifi

from fullsend_otel._core.errors import ConfigError, ProxyError

# The user name in the URL of a run's proxy.
RUN_USER = "fullsend"
# Node adds its file to its own roots. Each of the others replaces them.
NODE_CA_VARIABLE = "NODE_EXTRA_CA_CERTS"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
NETWORK_VARIABLE = re.compile(
    "|".join(
        ["(?i:(https?|all|no)_proxy)", *_CA_VARIABLES, NODE_CA_VARIABLE, "CLAUDE_CODE_CLIENT_CERT"]
    )
)


class Address(NamedTuple):
    """A host's name or IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether the host is `localhost` or a loopback address."""
        return self.host in ("localhost", "::1") or covers("127.0.0.0/8", self)


class UserProxy(NamedTuple):
    """An HTTP proxy that the environment names, with the headers that log in to it."""

    address: Address
    headers: list[tuple[str, str]]
    # Whether it is the proxy of a fullsend-otel run.
    is_ours: bool


class Network:
    """How a program with this environment reaches a host. Making one may raise `ProxyError`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.no_proxy = re.findall(r"[^,\s]+", env.get("no_proxy") or env.get("NO_PROXY") or "")
        self.proxies = {scheme: user_proxy(scheme, env) for scheme in ("http", "https")}

        own = {name: _read_bundle(name, env) for name in (*_CA_VARIABLES, NODE_CA_VARIABLE)}
        roots = own["SSL_CERT_FILE"] or _default_roots()
        # The certificates that each variable is to name, beside this run's CA.
        self.bundles = {name: own[name] or roots for name in _CA_VARIABLES}
        self.bundles[NODE_CA_VARIABLE] = own[NODE_CA_VARIABLE]
        if codex := _read_bundle("CODEX_CA_CERTIFICATE", env):
            self.bundles["CODEX_CA_CERTIFICATE"] = codex
        # For a gateway that wants one: Claude Code's certificate, its key and that key's password.
        self.client_certificate = env.get("CLAUDE_CODE_CLIENT_CERT")
        self.client_key = env.get("CLAUDE_CODE_CLIENT_KEY") or None
        self.client_key_password = env.get("CLAUDE_CODE_CLIENT_KEY_PASSPHRASE", "")

    def user_proxy(self, scheme: str, address: Address) -> UserProxy | None:
        """Return the user's proxy for this scheme and address, or None to connect directly."""
        proxy = self.proxies[scheme]
        if not proxy or any(covers(entry, address) for entry in self.no_proxy):
            return None
        # Only a proxy on this machine, such as an outer run's, can reach its loopback.
        return None if address.is_loopback and not proxy.address.is_loopback else proxy


def covers(entry: str, address: Address) -> bool:
    """Return whether a NO_PROXY entry applies to an address, as any usual client reads it.

    The entry may be a domain, a pattern with `*`, an IP address or a network, and may have a port.
    """
    name, port = split_entry(entry)
    if port and address.port and port != address.port:
        return False
    with suppress(ValueError):
        return ipaddress.ip_address(address.host) in ipaddress.ip_network(name, strict=False)
    return fnmatchcase(address.host, name) or fnmatchcase(address.host, f"*.{name}")


def split_entry(entry: str) -> tuple[str, int]:
    """Return a NO_PROXY entry's name, less any mark for its subdomains, and its port or 0."""
    name = entry.lower()
    port = 0
    if match := re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", name):
        name, port = match[1], int(match[2])
    return name.removeprefix("*.").strip(".[]"), port


def address_of(url: SplitResult) -> Address:
    """Return a URL's host and port. The default port is 80 for http, and else 443."""
    return Address(url.hostname or "", url.port or (80 if url.scheme == "http" else 443))


def parse_url(
    origin: str, text: object, scheme: str, error: type[ConfigError] = ProxyError
) -> SplitResult:
    """Read a URL or a host. The error leaves the value out, as a URL can hold a password."""
    try:
        if isinstance(text, str):
            url = urlsplit(text.strip() if "://" in text else f"{scheme}//{text.strip()}")
            if re.fullmatch(r"[\w:-]+(\.[\w-]+)*", url.hostname or "", re.ASCII) and url.port != 0:
                return url
    except ValueError:
        pass
    raise error(f"{origin} must be a host name with an optional port, or a URL")


def user_proxy(scheme: str, env: Mapping[str, str]) -> UserProxy | None:
    """Return the proxy that `env` names for a scheme, if any. Raises `ProxyError` for a bad one."""
    names = (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    name = next((each for each in names if env.get(each)), "")
    if not name:
        return None
    url = parse_url(name, env[name], "http:")
    if url.scheme != "http":
        raise ProxyError(f"{name} must be an http:// proxy for our own to go through it")
    login = base64.b64encode(
        f"{unquote(url.username or '')}:{unquote(url.password or '')}".encode()
    )
    headers = [("Proxy-Authorization", f"Basic {login.decode()}")] if url.username else []
    return UserProxy(address_of(url), headers, is_ours=url.username == RUN_USER)


def _read_bundle(name: str, env: Mapping[str, str]) -> str:
    """Return the certificates in the file that the variable `name` names, if it is set."""
    try:
        return _certificates(env[name]) if env.get(name) else ""
    except OSError as error:
        raise ProxyError(f"{name}: cannot read {env[name]}: {error.strerror}") from None


def _default_roots() -> str:
    system = ssl.get_default_verify_paths().cafile
    return _certificates(*filter(None, (system, certifi.where())))


def _certificates(*paths: str) -> str:
    """Return only the certificates in these files, each once: a user's file may hold a key too."""
    text = "".join(Path(path).read_text("latin-1") for path in paths)
    found = re.findall(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text)
    return "".join(f"{certificate}\n" for certificate in dict.fromkeys(found))

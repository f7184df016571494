"""Which hosts the proxy decrypts, and how the user's own proxy and CA settings carry over."""

from __future__ import annotations

import base64
import re
import ssl
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import certifi

from fullsend_otel._apis.hosts import BASE_URL_VARIABLE, FAMILIES, PROVIDERS, is_a_providers
from fullsend_otel._core.errors import ConfigError, ProxyError
from fullsend_otel._proxy.gateways import configured_urls

# Node adds its file to its own roots. Each of the others replaces them.
NODE_CA_VARIABLE = "NODE_EXTRA_CA_CERTS"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class UserProxy(NamedTuple):
    address: Address
    headers: list[tuple[str, str]]


def address_of(url: SplitResult) -> Address:
    return Address(url.hostname or "", url.port or (80 if url.scheme == "http" else 443))


class ProxySettings:
    """Making one checks everything that can be wrong, before the run starts."""

    def __init__(
        self, hosts: Iterable[str], env: Mapping[str, str], argv: Sequence[str] = ()
    ) -> None:
        # A port of 0 stands for any.
        self._named = {Address(host, 443) for host in PROVIDERS}
        for given in hosts:
            url = _parse("--proxy-host (proxy_hosts= in Python)", given, "", ConfigError)
            self._named.add(
                address_of(url) if url.scheme else Address(url.hostname or "", url.port or 0)
            )
        for name, value in env.items():
            if value and re.fullmatch(BASE_URL_VARIABLE, name):
                self._named.add(address_of(_parse(name, value, "https:")))
        for found in configured_urls(argv, env):
            with suppress(ProxyError):  # The agent may never use it.
                self._named.add(address_of(_parse("", found, "https:")))
        self._no_proxy = env.get("no_proxy") or env.get("NO_PROXY") or ""
        self._proxies = {scheme: _user_proxy(scheme, env) for scheme in ("http", "https")}

        own = {name: _read_bundle(name, env) for name in (*_CA_VARIABLES, NODE_CA_VARIABLE)}
        roots = own["SSL_CERT_FILE"] or _default_roots()
        # The certificates that each variable is to name, beside this run's CA.
        self.bundles = {name: own[name] or roots for name in _CA_VARIABLES}
        self.bundles[NODE_CA_VARIABLE] = own[NODE_CA_VARIABLE]
        if codex := _read_bundle("CODEX_CA_CERTIFICATE", env):
            self.bundles["CODEX_CA_CERTIFICATE"] = codex

    @property
    def domains(self) -> list[str]:
        """All that this run's CA may vouch for."""
        return sorted({*FAMILIES, *(address.host for address in self._named)})

    def is_model_host(self, address: Address) -> bool:
        if address in self._named or Address(address.host, 0) in self._named:
            return True
        return address.port == 443 and is_a_providers(address.host)

    def user_proxy(self, scheme: str, address: Address) -> UserProxy | None:
        proxy = self._proxies[scheme]
        # Only a proxy on this machine, such as an outer run's, can reach its loopback.
        out_of_reach = proxy and address.host in _LOOPBACK and proxy.address.host not in _LOOPBACK
        return None if out_of_reach or _bypasses(self._no_proxy, address) else proxy

    def no_proxy(self) -> str:
        """The user's list and loopback, less any entry that would hide a model host from us."""
        hosts = [*self._named, *(Address(f"any.{domain}", 443) for domain in FAMILIES)]
        entries = dict.fromkeys([*re.findall(r"[^,\s]+", self._no_proxy), *_LOOPBACK])
        on_loopback = any(address.host in _LOOPBACK for address in self._named)

        def hides(entry: str) -> bool:
            name = entry.lstrip("*.").partition(":")[0]
            return (
                any(_bypasses(entry.lstrip("*") or "*", address) for address in hosts)
                or self.is_model_host(Address(name, 443))
                or (on_loopback and entry in _LOOPBACK)
                or ("/" in entry and any(host[-1].isdigit() for host, _ in self._named))
            )

        return ",".join(entry for entry in entries if not hides(entry))


def _bypasses(no_proxy: str, address: Address) -> bool:
    return bool(proxy_bypass_environment(str(address), {"no": no_proxy}))


def _parse(
    origin: str, text: object, scheme: str, error: type[ConfigError] = ProxyError
) -> SplitResult:
    """The message leaves the value out: a URL can hold a password."""
    try:
        if isinstance(text, str):
            url = urlsplit(text.strip() if "://" in text else f"{scheme}//{text.strip()}")
            if re.fullmatch(r"[\w:-]+(\.[\w-]+)*", url.hostname or "", re.ASCII) and url.port != 0:
                return url
    except ValueError:
        pass
    raise error(f"{origin} must be a host name with an optional port, or a URL")


def _user_proxy(scheme: str, env: Mapping[str, str]) -> UserProxy | None:
    names = (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    if not (name := next((name for name in names if env.get(name)), "")):
        return None
    url = _parse(name, env[name], "http:")
    if url.scheme != "http":
        raise ProxyError(f"{name} must be an http:// proxy for our own to go through it")
    login = base64.b64encode(
        f"{unquote(url.username or '')}:{unquote(url.password or '')}".encode()
    )
    headers = [("Proxy-Authorization", f"Basic {login.decode()}")] if url.username else []
    return UserProxy(address_of(url), headers)


def _read_bundle(name: str, env: Mapping[str, str]) -> str:
    try:
        return _certificates(env[name]) if env.get(name) else ""
    except OSError as error:
        raise ProxyError(f"{name}: cannot read {env[name]}: {error.strerror}") from None


def _default_roots() -> str:
    system = ssl.get_default_verify_paths().cafile
    return _certificates(*filter(None, (system, certifi.where())))


def _certificates(*paths: str) -> str:
    """Only the certificates, each once: a user's file may hold a key as well."""
    text = "".join(Path(path).read_text("latin-1") for path in paths)
    found = re.findall(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text)
    return "".join(f"{certificate}\n" for certificate in dict.fromkeys(found))

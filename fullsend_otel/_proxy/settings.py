"""Which hosts the proxy decrypts, and through whose network settings it reaches them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from fullsend_otel._apis.hosts import (
    BASE_URL_VARIABLE,
    FAMILIES,
    PROVIDERS,
    hosts_with_a_key,
    is_a_providers,
)
from fullsend_otel._core.errors import ConfigError, ProxyError
from fullsend_otel._proxy.gateways import configured_urls
from fullsend_otel._proxy.network import (
    NETWORK_VARIABLE,
    Address,
    Network,
    address_of,
    covers,
    parse_url,
    split_entry,
)
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.claude_settings import ClaudeSettings
from fullsend_otel._sources.launchers import (
    clears_environment,
    launch_environment,
    launch_variables,
    launched,
)

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ProxySettings:
    """The hosts and the network of one run. Making it checks all that can be wrong with them."""

    def __init__(
        self,
        hosts: Iterable[str],
        env: Mapping[str, str],
        argv: Sequence[str] = (),
        retry_argv: Sequence[str] = (),
    ) -> None:
        program, arguments = launched(argv)
        _require_our_variables(argv)
        env = launch_environment(argv, env)
        claude_env: Mapping[str, str] = {}
        if program == "claude":
            settings = ClaudeSettings(arguments, env)
            _require_our_proxy(settings)
            env = settings.whole_env
        elif program not in RUNTIMES:
            claude_env = ClaudeSettings((), env).env

        # The model hosts that the run has an address or a key for. A port of 0 stands for any.
        self.own_hosts = {Address(host, 443) for host in hosts_with_a_key(env)}
        for given in hosts:
            url = parse_url(
                "--proxy-host (proxy_hosts= in Python)", given, scheme="", error=ConfigError
            )
            if url.scheme:
                self.own_hosts.add(address_of(url))
            else:
                self.own_hosts.add(Address(url.hostname or "", url.port or 0))
        for name, value in env.items():
            if value and re.fullmatch(BASE_URL_VARIABLE, name):
                self.own_hosts.add(address_of(parse_url(name, value, "https:")))
        for found in configured_urls([*argv, *retry_argv], env):
            with suppress(ProxyError):  # The agent may never use it.
                self.own_hosts.add(address_of(parse_url("", found, "https:")))
        self._named = self.own_hosts | {Address(host, 443) for host in PROVIDERS}

        self.network = Network(env)
        # The network of a Claude Code that the program may start, if its settings change it.
        self.claude_network: Network | None = None
        if any(map(NETWORK_VARIABLE.fullmatch, claude_env)):
            with suppress(ProxyError):
                self.claude_network = Network({**env, **claude_env})

    @property
    def domains(self) -> list[str]:
        """The domains and addresses that this run's CA may sign certificates for."""
        return sorted({*FAMILIES, *(address.host for address in self._named)})

    def is_model_host(self, address: Address) -> bool:
        """Return whether an address is a provider's, or one that the run names as a model host."""
        if address in self._named or Address(address.host, 0) in self._named:
            return True
        return address.port == 443 and is_a_providers(address.host)

    def no_proxy(self) -> str:
        """Return the children's NO_PROXY: the user's list and loopback.

        Any entry that would hide a model host from us is left out. The proxy applies those entries
        itself.
        """
        entries = dict.fromkeys([*self.network.no_proxy, *_LOOPBACK])
        return ",".join(entry for entry in entries if not self._hides_a_model_host(entry))

    def _hides_a_model_host(self, entry: str) -> bool:
        """Return whether a NO_PROXY entry could send a client straight to a model host."""
        name, port = split_entry(entry)
        hosts = [*self._named, *(Address(f"any.{domain}", 443) for domain in FAMILIES)]
        if any(covers(entry, address) for address in hosts):
            return True
        if any(name.endswith(f".{domain}") for domain in FAMILIES):
            return True  # such as one region of a cloud
        # Some clients take each name of loopback for the others.
        on_loopback = any(each.is_loopback and port in (0, each.port) for each in self._named)
        return on_loopback and name in _LOOPBACK


def _require_our_variables(argv: Sequence[str]) -> None:
    """Raise `ProxyError` if a launcher in the command line would undo the proxy's variables."""
    for name in launch_variables(argv):
        if NETWORK_VARIABLE.fullmatch(name) and name.lower() != "no_proxy":
            raise ProxyError(f"the command changes {name}; do that before fullsend-otel instead")
    if launched(argv)[0] in RUNTIMES and clears_environment(argv):
        raise ProxyError("the command clears its environment; do that before fullsend-otel instead")


def _require_our_proxy(settings: ClaudeSettings) -> None:
    """Raise `ProxyError` if settings that we cannot override give Claude Code another proxy."""
    # It prefers the lower-case variables, so only those can outrank ours.
    for name in ("https_proxy", "http_proxy"):
        if settings.fixed_env.get(name):
            raise ProxyError(
                f"Claude Code's settings set {name}, which outranks ours; "
                f"set {name.upper()} there instead"
            )

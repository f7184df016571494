"""Connects to the hosts that the agent asks for, through the user's own proxy if there is one."""

from __future__ import annotations

import socket
import ssl
from contextlib import suppress
from functools import cached_property

import h11

from fullsend_otel._proxy.network import Address, Network
from fullsend_otel._proxy.peer import Peer

_CONNECT_SECONDS = 30


class Upstreams:
    """Opens connections to hosts, with the proxies and certificates of one `Network`."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._trusted: dict[Address, bool] = {}

    def tunnel_to(self, address: Address) -> tuple[socket.socket, bytes]:
        """Return a TCP connection to a host, and any bytes that have come over it already."""
        if not (proxy := self.network.user_proxy("https", address)):
            return _connect(address), b""
        peer = Peer(_connect(proxy.address), h11.CLIENT)
        try:
            headers = [("Host", str(address)), *proxy.headers]
            request = h11.Request(method="CONNECT", target=str(address), headers=headers)
            peer.send(request, h11.EndOfMessage())
            if (status := peer.receive().status_code) != 200:
                raise OSError(0, f"the user's own proxy answered {status}")
        except BaseException:
            peer.socket.close()
            raise
        return peer.socket, peer.http.trailing_data[0]

    def open(self, scheme: str, address: Address) -> Peer:
        """Open an HTTP connection to a host, with TLS unless `scheme` is "http"."""
        if scheme == "http":
            proxy = self.network.user_proxy(scheme, address)
            return Peer(_connect(proxy.address if proxy else address), h11.CLIENT)
        plain = self.tunnel_to(address)[0]
        plain.settimeout(_CONNECT_SECONDS)
        return Peer(self._tls.wrap_socket(plain, server_hostname=address.host), h11.CLIENT)

    def trusts(self, address: Address) -> bool:
        """Return whether nothing is known against a host's certificate, connecting once to see."""
        if address not in self._trusted:
            try:
                self.open("https", address).socket.close()
                self._trusted[address] = True
            except ssl.SSLCertVerificationError:
                self._trusted[address] = False
            except (OSError, h11.ProtocolError):
                return True  # The client's own request will find the fault.
        return self._trusted[address]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """The TLS context for hosts, which trusts what any of the agent's own clients would."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for bundle in filter(None, set(self.network.bundles.values())):
            context.load_verify_locations(cadata=bundle)
        if folder := ssl.get_default_verify_paths().capath:
            context.load_verify_locations(capath=folder)
        if certificate := self.network.client_certificate:
            network = self.network
            with suppress(OSError):  # Only a host that wants one then fails.
                context.load_cert_chain(
                    certificate, network.client_key, network.client_key_password
                )
        return context


def _connect(address: Address) -> socket.socket:
    connection = socket.create_connection(address, _CONNECT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection

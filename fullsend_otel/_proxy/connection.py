"""Serves one of the agent's connections: tunnels it, or takes its requests to the gate."""

from __future__ import annotations

import hmac
import socket
import ssl
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import h11

from fullsend_otel._apis.openai import is_from_codex
from fullsend_otel._core.stop import refusal
from fullsend_otel._gate.body import MAX_REQUEST_BYTES, decoder, path_of, wants_to_see
from fullsend_otel._gate.commands import Answer, ClientLeft, Count, Cut, Failed, Head, Send
from fullsend_otel._gate.drive import Driver, Transport
from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.gate import Gate
from fullsend_otel._gate.limiter import Limiter
from fullsend_otel._proxy.certificates import CertificateAuthority
from fullsend_otel._proxy.settings import Address, ProxySettings, address_of
from fullsend_otel._proxy.sockets import (
    TLS_HANDSHAKE,
    ClientGone,
    Peer,
    Upstreams,
    peek_opening,
    speaks_only_http2,
    tunnel,
)

_FOR_THE_PROXY = (b"proxy-authorization", b"proxy-connection")
_FRAMING = (b"content-length", b"transfer-encoding")
_MAX_COUNT_BYTES = 2**20
_NETWORK_ERRORS = (OSError, h11.ProtocolError)
_Response = h11.Response | h11.InformationalResponse


class _Unreachable(Exception):
    """The client's connection is reset, so that it sees the error which it would without us."""


class _NoReply(Exception):
    """The host gave no reply. It may have acted on a request that was `sent` whole."""

    def __init__(self, problem: str, sent: bool) -> None:
        super().__init__(problem)
        self.sent = sent


@dataclass
class Shared:
    """What all the connections of one proxy use."""

    settings: ProxySettings
    authority: CertificateAuthority
    authorization: bytes
    gate: Gate
    # Makes a view of the run as it is now.
    limiter: Callable[[], Limiter]
    # The model hosts that a request has gone to, and those whose client refused our certificate.
    used_hosts: set[Address] = field(default_factory=set)
    distrusted_hosts: set[Address] = field(default_factory=set)


class Connection:
    """One connection of a client's, and the connection to the host that it is for."""

    def __init__(self, shared: Shared, upstreams: Upstreams, sock: socket.socket) -> None:
        self._shared = shared
        self._upstreams = upstreams
        self._client = Peer(sock, h11.SERVER)
        self._host = _HostConnection(upstreams, "", Address("", 0))
        self._in_tunnel = False

    def serve(self) -> None:
        """Serve the client's requests until its connection ends."""
        try:
            with suppress(ClientGone, Cut, *_NETWORK_ERRORS):
                while isinstance(request := self._client.receive(), h11.Request):
                    client = self._client
                    self._serve_request(request)
                    if client is self._client and not client.start_next():
                        return
        except _Unreachable:
            self._client.reset_on_close()
        finally:
            self._client.socket.close()
            self._host.close()

    def _serve_request(self, request: h11.Request) -> None:
        headers, target = _as_dict(request), request.target.decode("latin-1")
        if not self._in_tunnel:
            given = headers.get("proxy-authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, self._shared.authorization):
                challenge = ("Proxy-Authenticate", 'Basic realm="fullsend-otel"')
                return self._answer(Answer(407, "it lacks this run's secret"), challenge)
            try:
                url = urlsplit(f"https://{target}" if request.method == b"CONNECT" else target)
                scheme, address = url.scheme, address_of(url)
            except ValueError:
                scheme, address = "", Address("", 0)
            if scheme not in ("http", "https") or not address.host:
                return self._answer(Answer(400, "it names no host"))
            if request.method == b"CONNECT":
                return self._connect(address)
            self._use_host(scheme, address)
            target = target.partition(url.netloc)[2] or "/"

        address = self._host.address
        url_text = f"{self._host.scheme}://{address}{target}"
        model_host = self._shared.settings.is_model_host(address)
        if model_host and "upgrade" in headers and "h2c" not in headers["upgrade"]:
            if self._admits_websocket(url_text, headers):
                return self._pass_on(request, target, self._client.body())
            return self._answer(Answer(426, "a websocket cannot be metered; use plain HTTP"))
        if self._client.http.they_are_waiting_for_100_continue:
            self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        if not (model_host and wants_to_see(request.method.decode(), url_text)):
            return self._pass_on(request, target, self._client.body())
        if (body := self._client.whole_body(MAX_REQUEST_BYTES)) is None:
            return self._answer(Answer(413, f"it is over {MAX_REQUEST_BYTES >> 20} MiB"))
        self._shared.used_hosts.add(address)
        opened = self._shared.gate.open_for_proxy(self._shared.limiter(), url_text, headers, body)
        if isinstance(opened, Answer):
            return self._answer(opened)
        if opened is None:
            return self._pass_on(request, target, body)
        with closing(opened):
            return self._drive(request, target, opened)

    def _use_host(self, scheme: str, address: Address) -> None:
        if (scheme, address) != (self._host.scheme, self._host.address):
            self._host.close()
            self._host = _HostConnection(self._upstreams, scheme, address)

    @property
    def _has_hard_limit(self) -> bool:
        return bool(self._shared.limiter().remaining().spend_limit)

    def _admits_websocket(self, url: str, headers: dict[str, str]) -> bool:
        # If it is refused, Codex uses HTTP at once, which is counted.
        if is_from_codex(headers) and path_of(url).endswith("/responses"):
            return False
        host = self._host.address.host
        if not self._has_hard_limit:
            cause = f"a client uses a websocket to {host}, which is not read"
            return self._admits_unread(host, cause)
        limiter = self._shared.limiter()
        limiter.warn(
            f"a websocket to {host} was refused, as a limit cannot hold on it; have its client "
            "use HTTP, or give --soft-cap to let it through uncounted"
        )
        limiter.mark_metered()
        return False

    def _admits_unread(self, host: str, cause: str) -> bool:
        """Let a connection to a model host go unread, unless a limit is reached, and say which."""
        limiter = self._shared.limiter()
        if limit := limiter.remaining().reached:
            limiter.stop(refusal(limit, f"a connection to {host} was refused at {limit}"))
            return False
        limiter.note_uncounted(cause)
        return True

    def _connect(self, address: Address) -> None:
        """Serve a CONNECT: tunnel it, or for a model host go on to read the requests in it."""
        client = self._client
        established = h11.Response(status_code=200, headers=[], reason="Connection established")
        client.receive()
        if not self._shared.settings.is_model_host(address):
            try:
                upstream, early = self._upstreams.tunnel_to(address)
            except _NETWORK_ERRORS:
                raise _Unreachable from None
            with upstream:
                client.send(established)
                client.socket.sendall(early)
                upstream.sendall(client.http.trailing_data[0])
                tunnel(client.socket, upstream)
            return
        client.send(established)
        sock, scheme = client.socket, "http"  # some clients tunnel plain HTTP too
        opening = peek_opening(sock)
        if cause := self._why_unread(address, opening):
            upstream, early = self._upstreams.tunnel_to(address)
            with upstream:
                if self._admits_unread(address.host, cause):
                    sock.sendall(early)
                    tunnel(sock, upstream)
            return
        if opening.startswith(TLS_HANDSHAKE):
            context, scheme = self._shared.authority.server_context(address.host), "https"
            try:
                sock = context.wrap_socket(sock, server_side=True)
            except ssl.SSLError as error:
                if "ALERT" in (error.reason or ""):
                    self._shared.distrusted_hosts.add(address)
                    self._shared.limiter().warn(
                        f"a client does not trust the proxy's certificate for {address.host}, so "
                        "its requests fail; have it use the CA bundle in $SSL_CERT_FILE"
                    )
                raise
        self._use_host(scheme, address)
        self._client = Peer(sock, h11.SERVER)
        self._in_tunnel = True

    def _why_unread(self, address: Address, opening: bytes) -> str:
        """Say why this connection to a model host is to be tunnelled, if it is."""
        if speaks_only_http2(opening):
            return (
                f"a client speaks only HTTP/2 to {address.host}, so its requests are not read or "
                "capped"
            )
        if self._has_hard_limit or not opening.startswith(TLS_HANDSHAKE):
            return ""
        if address in self._shared.distrusted_hosts - self._shared.used_hosts:
            return f"requests to {address.host} are not read, as their client refused our CA"
        if not self._upstreams.trusts(address):  # Its client may have a CA of its own.
            return f"requests to {address.host} are not read, as its certificate is not trusted"
        return ""

    def _drive(self, request: h11.Request, target: str, exchange: Exchange) -> None:
        """Drive a model request's exchange, and give the client what comes of it."""
        transport = _ProxyTransport(self._host, self._client, request, target)
        driver = Driver(exchange, transport)
        try:
            first = driver.start()
            if isinstance(first, Answer):
                self._answer(first)
            elif self._start_reply(transport.response, first.stale_headers):
                while data := driver.read():
                    self._client.send(h11.Data(data))
                self._client.send(h11.EndOfMessage())
        except _NoReply as failure:
            self._shared.limiter().warn(f"the model host {failure}")
            self._fail(failure, is_admitted=False)
        except (ClientGone, OSError):
            transport.client = None
            if exchange.client_left():
                driver.read()
            raise

    def _pass_on(self, request: h11.Request, target: str, body: bytes | Iterable[bytes]) -> None:
        """Relay a request that this proxy does not count, and its reply."""
        try:
            response = self._host.ask(request, target, body, self._client)
        except _NoReply as failure:
            self._fail(failure, is_admitted=isinstance(body, bytes))
            return
        if self._start_reply(response):
            for chunk in self._host.peer.body(self._client):
                self._client.send(h11.Data(chunk))
            self._client.send(h11.EndOfMessage())

    def _start_reply(self, response: _Response, stale: tuple[str, ...] = ()) -> bool:
        """Give the client a reply's head. Return False if a tunnel has followed, and no body."""
        status, fields = response.status_code, response.headers.raw_items()
        headers = [pair for pair in fields if pair[0].decode().lower() not in stale]
        self._client.send(
            type(response)(status_code=status, headers=headers, reason=response.reason)
        )
        if status == 101:  # a websocket to a host that is not a model's
            self._client.socket.sendall(self._host.peer.http.trailing_data[0])
            tunnel(self._client.socket, self._host.peer.socket)
        return status != 101

    def _fail(self, failure: _NoReply, is_admitted: bool) -> None:
        """Tell the client that no reply came.

        A gate further in may have admitted the request, and would keep its hold after a reset.
        """
        if failure.sent or not (is_admitted or isinstance(failure.__cause__, ssl.SSLError)):
            raise _Unreachable from None
        self._answer(Answer(502, str(failure)))

    def _answer(self, answer: Answer, *more: tuple[str, str]) -> None:
        if self._client.http.their_state is h11.SEND_BODY:
            for _ in self._client.body():
                pass  # a client that is still sending would miss the answer
        headers = [*answer.headers, *more, ("content-length", str(len(answer.body)))]
        response = h11.Response(status_code=answer.status, headers=headers)
        self._client.send(response, h11.Data(answer.body), h11.EndOfMessage())


class _HostConnection:
    """The connection to one host, which is opened on first use and kept for the next request."""

    def __init__(self, upstreams: Upstreams, scheme: str, address: Address) -> None:
        self.scheme = scheme
        self.address = address
        self._upstreams = upstreams
        self._peer: Peer | None = None

    @property
    def peer(self) -> Peer:
        """The host's end, once `ask` has returned."""
        assert self._peer
        return self._peer

    def ask(
        self, request: h11.Request, target: str, body: bytes | Iterable[bytes], client: Peer | None
    ) -> _Response:
        """Send a request, and return the head of its reply. Raises `_NoReply` or `ClientGone`."""
        sent = False
        try:
            head = self._request_head(request, target, body)
            chunks = [body] if isinstance(body, bytes) else body
            peer = self._ready_peer()
            peer.send(head)
            with suppress(ConnectionError):  # a host may answer and close before it has read it all
                for chunk in chunks:
                    peer.send(h11.Data(chunk))
                peer.send(h11.EndOfMessage())
                sent = True
            for _ in chunks:
                pass  # a client that is still sending would miss the answer
            response: _Response
            while not isinstance(response := peer.receive(client), h11.Response):
                if not isinstance(response, h11.InformationalResponse):
                    raise ConnectionError(0, "it sent no reply")
                if response.status_code == 101:
                    break
        except _NETWORK_ERRORS as error:
            raise _NoReply(f"{self.address} cannot be reached: {_cause(error)}", sent) from error
        return response

    def close(self) -> None:
        """Close the connection, if it is open."""
        if self._peer:
            self._peer.socket.close()
            self._peer = None

    def _ready_peer(self) -> Peer:
        peer = self._peer
        if not (peer and peer.start_next() and peer.read_available() is None):
            self.close()
            self._peer = peer = self._upstreams.open(self.scheme, self.address)
        return peer

    def _request_head(
        self, request: h11.Request, target: str, body: bytes | Iterable[bytes]
    ) -> h11.Request:
        dropped = _FOR_THE_PROXY + (_FRAMING if isinstance(body, bytes) else ())
        headers = [pair for pair in request.headers.raw_items() if pair[0].lower() not in dropped]
        if isinstance(body, bytes) and request.method != b"GET":
            headers.append((b"Content-Length", b"%d" % len(body)))
        if not any(name.lower() == b"host" for name, _ in headers):
            headers.append((b"Host", str(self.address).encode()))
        network = self._upstreams.network
        if self.scheme == "http" and (proxy := network.user_proxy("http", self.address)):
            headers += [(name.encode(), value.encode()) for name, value in proxy.headers]
            target = f"http://{self.address}{target}"
        return h11.Request(method=request.method, target=target, headers=headers)


class _ProxyTransport(Transport):
    """Does an exchange's I/O on the host's connection, and notices if the client hangs up."""

    # The head of the last reply.
    response: _Response

    def __init__(
        self, host: _HostConnection, client: Peer, request: h11.Request, target: str
    ) -> None:
        # None once it has left.
        self.client: Peer | None = client
        self._host = host
        self._request = request
        self._target = target

    def count(self, command: Count) -> bytes:
        try:
            response = self._host.ask(self._request, command.target, command.body, self.client)
            decode = decoder(_as_dict(response).get("content-encoding", ""), _MAX_COUNT_BYTES)
            return decode(b"".join(self._host.peer.body(self.client)))
        except (_NoReply, ValueError, *_NETWORK_ERRORS):
            return b""

    def wait(self, woken: threading.Event, seconds: float) -> bool:
        in_time = woken.wait(seconds)
        if self.client:
            self.client.require_present()
        return in_time

    def send(self, command: Send) -> Head:
        self.response = self._host.ask(self._request, self._target, command.body, self.client)
        return Head(self.response.status_code, _as_dict(self.response))

    def read(self, seconds: float) -> bytes | Head | None:
        event = self._host.peer.receive(self.client, seconds)
        if isinstance(event, h11.Data):
            return bytes(event.data)
        if isinstance(event, h11.Response):
            return Head(event.status_code, _as_dict(event))
        if event is None or isinstance(event, h11.InformationalResponse):
            return None
        return b""

    def outcome(self, error: BaseException) -> ClientLeft | Failed:
        if isinstance(error, ClientGone):
            return ClientLeft()
        return Failed(error.sent if isinstance(error, _NoReply) else True)


def _as_dict(message: h11.Request | _Response) -> dict[str, str]:
    return {name.decode(): value.decode("latin-1") for name, value in message.headers}


def _cause(error: Exception) -> str:
    """Name a network error, but never in a protocol error's own words, which can quote a header."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    return getattr(error, "strerror", None) or type(error).__name__

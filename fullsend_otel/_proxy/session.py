"""Serves one of the agent's connections: tunnels it, or takes its requests to the gate."""

from __future__ import annotations

import hmac
import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import urlsplit

import h11

from fullsend_otel._apis.openai_responses import is_from_codex
from fullsend_otel._gate.encodings import decoder
from fullsend_otel._gate.exchange import READ_ON_SECONDS, WAIT_SECONDS, Exchange
from fullsend_otel._gate.recognise import MAX_REQUEST_BYTES, path_of, wants_to_see
from fullsend_otel._gate.steps import Answer, Count, Cut, Send
from fullsend_otel._proxy.authority import Authority
from fullsend_otel._proxy.network import Address, address_of
from fullsend_otel._proxy.opening import TLS_HANDSHAKE, peek_opening, speaks_only_http2
from fullsend_otel._proxy.peer import ClientGone, Peer, tunnel
from fullsend_otel._proxy.settings import ProxySettings
from fullsend_otel._proxy.upstream import Upstreams

_FOR_THE_PROXY = (b"proxy-authorization", b"proxy-connection")
_FRAMING = (b"content-length", b"transfer-encoding")
_SILENCE_SECONDS = 1.0
_NETWORK_ERRORS = (OSError, h11.ProtocolError)


class _Unreachable(Exception):
    """The client's connection is reset, so that it sees the error which it would without us."""


class ProxiedRun(Protocol):
    """What the proxy needs of its run."""

    @property
    def has_hard_limit(self) -> bool: ...

    def open_exchange(
        self, url: str, headers: dict[str, str], body: bytes
    ) -> Exchange | Answer | None: ...

    def admit_unread(self, host: str, cause: str) -> bool:
        """Whether a connection to a model host may go unread. If so, the cost is a floor."""

    def note_refusal(self, warning: str) -> None:
        """Take in that a request was refused as it cannot be read, and so cost nothing."""

    def warn(self, message: str) -> None: ...


@dataclass
class Shared:
    """What all the connections of one proxy use."""

    settings: ProxySettings
    authority: Authority
    authorization: bytes
    run: ProxiedRun
    # The model hosts that a request has gone to, and those whose client refused our certificate.
    used_hosts: set[Address] = field(default_factory=set)
    distrusted_hosts: set[Address] = field(default_factory=set)


class Session:
    def __init__(self, shared: Shared, upstreams: Upstreams, sock: socket.socket) -> None:
        self._shared, self._run, self._upstreams = shared, shared.run, upstreams
        self._client = Peer(sock, h11.SERVER)
        self._upstream: Peer | None = None
        # The scheme and address that the current request is for, and that `_upstream` leads to.
        self._origin = "", Address("", 0)
        self._in_tunnel = False
        # The whole of the current request has gone upstream.
        self._sent = False

    def serve(self) -> None:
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
            self._drop_upstream()

    def _serve_request(self, request: h11.Request) -> None:
        headers, target = _as_dict(request), request.target.decode("latin-1")
        if not self._in_tunnel:
            given = headers.get("proxy-authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, self._shared.authorization):
                challenge = ("Proxy-Authenticate", 'Basic realm="fullsend-otel"')
                return self._answer(Answer(407, "it lacks this run's secret"), challenge)
            try:
                url = urlsplit(f"https://{target}" if request.method == b"CONNECT" else target)
                origin = url.scheme, address_of(url)
            except ValueError:
                origin = "", Address("", 0)
            if origin[0] not in ("http", "https") or not origin[1].host:
                return self._answer(Answer(400, "it names no host"))
            if request.method == b"CONNECT":
                return self._connect(origin[1])
            if origin != self._origin:
                self._drop_upstream()
            self._origin = origin
            target = target.partition(url.netloc)[2] or "/"

        scheme, address = self._origin
        url_text = f"{scheme}://{address}{target}"
        model_host = self._shared.settings.is_model_host(address)
        if model_host and "upgrade" in headers and "h2c" not in headers["upgrade"]:
            if self._admits_websocket(url_text, headers):
                return self._relay(request, target, self._client.body(), None)
            return self._answer(Answer(426, "a websocket cannot be metered; use plain HTTP"))
        if self._client.http.they_are_waiting_for_100_continue:
            self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        if not (model_host and wants_to_see(request.method.decode(), url_text)):
            return self._relay(request, target, self._client.body(), None)
        if (body := self._client.whole_body(MAX_REQUEST_BYTES)) is None:
            return self._answer(Answer(413, f"it is over {MAX_REQUEST_BYTES >> 20} MiB"))
        self._shared.used_hosts.add(address)
        opened = self._run.open_exchange(url_text, headers, body)
        if isinstance(opened, Answer):
            return self._answer(opened)
        if opened is None:
            return self._relay(request, target, body, None)
        with closing(opened):
            return self._admit(request, target, opened)

    def _admits_websocket(self, url: str, headers: dict[str, str]) -> bool:
        # If it is refused, Codex uses HTTP at once, which is counted.
        if is_from_codex(headers) and path_of(url).endswith("/responses"):
            return False
        host = self._origin[1].host
        if not self._run.has_hard_limit:
            cause = f"a client uses a websocket to {host}, which is not read"
            return self._run.admit_unread(host, cause)
        self._run.note_refusal(
            f"a websocket to {host} was refused, as a limit cannot hold on it; have its client "
            "use HTTP, or give --soft-cap to let it through uncounted"
        )
        return False

    def _connect(self, address: Address) -> None:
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
                if self._run.admit_unread(address.host, cause):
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
                    self._run.warn(
                        f"a client does not trust the proxy's certificate for {address.host}, so "
                        "its requests fail; have it use the CA bundle in $SSL_CERT_FILE"
                    )
                raise
        self._drop_upstream()
        self._client, self._origin, self._in_tunnel = (
            Peer(sock, h11.SERVER),
            (scheme, address),
            True,
        )

    def _why_unread(self, address: Address, opening: bytes) -> str:
        """Why this connection to a model host is to be tunnelled, if it is."""
        if speaks_only_http2(opening):
            return (
                f"a client speaks only HTTP/2 to {address.host}, so its requests are not read or "
                "capped"
            )
        if self._run.has_hard_limit or not opening.startswith(TLS_HANDSHAKE):
            return ""
        if address in self._shared.distrusted_hosts - self._shared.used_hosts:
            return f"requests to {address.host} are not read, as their client refused our CA"
        if not self._upstreams.trusts(address):  # Its client may have a CA of its own.
            return f"requests to {address.host} are not read, as its certificate is not trusted"
        return ""

    def _admit(self, request: h11.Request, target: str, exchange: Exchange) -> None:
        for step in exchange.admit():
            if isinstance(step, Send):
                try:
                    self._relay(request, target, step.body, exchange)
                except (ClientGone, OSError):
                    if self._upstream and exchange.abandon():
                        _read_on(self._upstream, exchange)
                    raise
            elif isinstance(step, Answer):
                self._answer(step)
            elif isinstance(step, Count):
                exchange.counted(self._count(request, step))
            else:
                time.sleep(WAIT_SECONDS)
                self._client.require_present()

    def _count(self, request: h11.Request, count: Count) -> bytes:
        try:
            return self._short_body(*self._ask(request, *count))
        except _NETWORK_ERRORS:
            return b""

    def _short_body(self, upstream: Peer, head: h11.Response | h11.InformationalResponse) -> bytes:
        try:
            decode = decoder(_as_dict(head).get("content-encoding", ""), 2**20)
            return decode(b"".join(upstream.body(self._client)))
        except (ValueError, *_NETWORK_ERRORS):
            return b""

    def _relay(
        self,
        request: h11.Request,
        target: str,
        body: bytes | Iterable[bytes],
        exchange: Exchange | None,
    ) -> None:
        try:
            upstream, response = self._ask(request, target, body)
        except _NETWORK_ERRORS as error:
            problem = f"{self._origin[1]} cannot be reached: {_cause(error)}"
            if exchange:
                exchange.close(sent=self._sent)
                self._run.warn(f"the model host {problem}")
            # A gate further in may have admitted it, and would keep its hold after a reset.
            is_admitted = isinstance(body, bytes) and not exchange
            if self._sent or not (is_admitted or isinstance(error, ssl.SSLError)):
                raise _Unreachable from None
            self._answer(Answer(502, problem))
            return
        status = response.status_code
        stale = exchange.reply_started(status, _as_dict(response)) if exchange else ()
        if exchange and exchange.edit_was_rejected:
            exchange.try_again(self._short_body(upstream, response))
            return
        headers = [
            pair for pair in response.headers.raw_items() if pair[0].decode().lower() not in stale
        ]
        self._client.send(
            type(response)(status_code=status, headers=headers, reason=response.reason)
        )
        if status == 101:  # a websocket to a host that is not a model's
            self._client.socket.sendall(upstream.http.trailing_data[0])
            tunnel(self._client.socket, upstream.socket)
            return
        # The reply's end is sent once it is booked, so that the client's next request finds it so.
        unread, rest = int(_as_dict(response).get("content-length", -1)), b""
        for chunk in self._reply_body(upstream, exchange):
            data, unread = exchange.relay(chunk) if exchange else chunk, unread - len(chunk)
            if not unread:
                rest = data
            elif data:
                self._client.send(h11.Data(data))
        if exchange:
            rest += exchange.relay(b"")
            exchange.close()
        self._client.send(*[h11.Data(rest)] * bool(rest), h11.EndOfMessage())

    def _reply_body(self, upstream: Peer, exchange: Exchange | None) -> Iterator[bytes]:
        """The parts of a reply. A model may go on writing while its stream is silent."""
        while True:
            event = upstream.receive(self._client, _SILENCE_SECONDS if exchange else None)
            if isinstance(event, h11.Data):
                yield bytes(event.data)
            elif exchange and event is None:
                exchange.cut_if_used_up()
            else:
                return

    def _ask(
        self, request: h11.Request, target: str, body: bytes | Iterable[bytes]
    ) -> tuple[Peer, h11.Response | h11.InformationalResponse]:
        """Send the request upstream, and wait for the head of its reply."""
        scheme, address = self._origin
        dropped = _FOR_THE_PROXY + (_FRAMING if isinstance(body, bytes) else ())
        headers = [pair for pair in request.headers.raw_items() if pair[0].lower() not in dropped]
        if isinstance(body, bytes):
            headers += [(b"Content-Length", b"%d" % len(body))] * (request.method != b"GET")
            body = [body]
        if not any(name.lower() == b"host" for name, _ in headers):
            headers.append((b"Host", str(address).encode()))
        if scheme == "http" and (proxy := self._upstreams.network.user_proxy(scheme, address)):
            headers += [(name.encode(), value.encode()) for name, value in proxy.headers]
            target = f"http://{address}{target}"

        upstream, self._sent = self._upstream, False
        if not (upstream and upstream.start_next() and upstream.read_available() is None):
            self._drop_upstream()
            upstream = self._upstream = self._upstreams.open(scheme, address)
        upstream.send(h11.Request(method=request.method, target=target, headers=headers))
        with suppress(ConnectionError):  # a host may answer and close before it has read it all
            for chunk in body:
                upstream.send(h11.Data(chunk))
            upstream.send(h11.EndOfMessage())
            self._sent = True
        for _ in body:
            pass  # a client that is still sending would miss the answer
        while not isinstance(response := upstream.receive(self._client), h11.Response):
            if not isinstance(response, h11.InformationalResponse):
                raise ConnectionError(0, "it sent no reply")
            if response.status_code == 101:
                break
        return upstream, response

    def _answer(self, answer: Answer, *more: tuple[str, str]) -> None:
        if self._client.http.their_state is h11.SEND_BODY:
            for _ in self._client.body():
                pass  # a client that is still sending would miss the answer
        headers = [*answer.headers, *more, ("content-length", str(len(answer.body)))]
        response = h11.Response(status_code=answer.status, headers=headers)
        self._client.send(response, h11.Data(answer.body), h11.EndOfMessage())

    def _drop_upstream(self) -> None:
        if self._upstream:
            self._upstream.socket.close()
            self._upstream = None


def _read_on(upstream: Peer, exchange: Exchange) -> None:
    """Read the rest of a reply that the client has left, for its usage."""
    deadline = time.monotonic() + READ_ON_SECONDS
    while exchange.in_flight and time.monotonic() < deadline:
        event = upstream.receive(seconds=1)
        if isinstance(event, h11.Response):
            exchange.reply_started(event.status_code, _as_dict(event))
        elif isinstance(event, h11.Data):
            exchange.relay(bytes(event.data))
        elif isinstance(event, h11.EndOfMessage):
            exchange.relay(b"")
            return
        elif event and not isinstance(event, h11.InformationalResponse):
            return


def _as_dict(message: h11.Request | h11.Response | h11.InformationalResponse) -> dict[str, str]:
    return {name.decode(): value.decode("latin-1") for name, value in message.headers}


def _cause(error: Exception) -> str:
    """Never a protocol error's own words, which can quote a header."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    return getattr(error, "strerror", None) or type(error).__name__

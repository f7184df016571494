"""Serves the agent's connections: tunnels each, or takes its requests to the gate."""

from __future__ import annotations

import errno
import hmac
import logging
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from urllib.parse import urlsplit

import h11

from fullsend_otel._apis.openai import is_from_codex
from fullsend_otel._apis.registry import api_at
from fullsend_otel._core.stop import refusal
from fullsend_otel._gate.body import MAX_REQUEST_BYTES, decoder, path_of, wants_to_see
from fullsend_otel._gate.drive import Driver, Transport
from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.gate import Gate
from fullsend_otel._gate.protocol import Answer, ClientLeft, Count, Cut, Failed, Head, Limiter, Send
from fullsend_otel._log import log
from fullsend_otel._proxy.certificates import CertificateAuthority
from fullsend_otel._proxy.settings import Address, ProxySettings, address_of
from fullsend_otel._proxy.sockets import (
    TLS_HANDSHAKE,
    ClientGone,
    Peer,
    Response,
    TunnelRefused,
    Upstreams,
    peek_opening,
    prepared,
    relay_reply,
    reset_on_close,
    speaks_only_http2,
    tunnel,
)

_FOR_THE_PROXY = (b"proxy-authorization", b"proxy-connection")
_FRAMING = (b"content-length", b"transfer-encoding")
_MAX_COUNT_BYTES = 2**20
_NETWORK_ERRORS = (OSError, h11.ProtocolError)
# How much of an upload the gate is shown.
_UPLOAD_START_BYTES = 2**20
# A crawler may meet thousands of hosts that are down.
_MAX_FAILED_HOSTS = 10


class _NoReply(Exception):
    """The host gave no reply. It may have acted on a request that was `sent` whole."""

    def __init__(self, problem: str, sent: bool) -> None:
        super().__init__(problem)
        self.sent = sent


class Connections:
    """The open connections of one proxy, and what they all use."""

    def __init__(
        self,
        settings: ProxySettings,
        authority: CertificateAuthority,
        authorization: bytes,
        gate: Gate,
        limiter: Callable[[], Limiter],
    ) -> None:
        self.settings = settings
        self.authority = authority
        self.authorization = authorization
        self.gate = gate
        # Makes a view of the run as it is now.
        self.limiter = limiter
        # The model hosts that got a request, and those whose client refused our certificate.
        self.used_hosts: set[Address] = set()
        self.distrusted_hosts: set[Address] = set()
        # The hosts that could not be reached, other than for a model request.
        self.failed_hosts: set[Address] = set()
        self._upstreams = Upstreams(settings.network)
        self._claude_upstreams: Upstreams | None = None
        if settings.claude_network:
            self._claude_upstreams = Upstreams(settings.claude_network)
        self._open: set[Connection] = set()
        self._closed = False

    def accept(self, listener: socket.socket) -> tuple[socket.socket, object]:
        """Return the next client's socket and address. Warns if no more files can be opened."""
        try:
            sock, client_address = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self.limiter().warn(
                    "the proxy has run out of open files, so connections wait; raise `ulimit -Hn`"
                )
                time.sleep(0.05)
            raise
        return prepared(sock), client_address

    def serve(self, sock: socket.socket) -> None:
        """Serve one client's connection to its end."""
        connection = Connection(self, self._choose_upstreams(), sock)
        self._open.add(connection)
        try:
            if not self._closed:
                connection.serve()
        finally:
            self._open.discard(connection)

    def close(self) -> None:
        """End every connection, and serve no new one."""
        self._closed = True
        for connection in list(self._open):
            connection.abort()

    def _choose_upstreams(self) -> Upstreams:
        """Use Claude Code's network settings while a script has it running, and else the run's."""
        if self._claude_upstreams:
            import psutil

            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if process.name().removesuffix(".exe") == "claude":
                        return self._claude_upstreams
        return self._upstreams


class Connection:
    """One connection of a client's, and the connection to the host that it is for."""

    def __init__(self, shared: Connections, upstreams: Upstreams, sock: socket.socket) -> None:
        self._shared = shared
        self._upstreams = upstreams
        self._client = Peer(sock, h11.SERVER)
        self._host = _HostConnection(upstreams, "", Address("", 0))
        self._in_tunnel = False
        self._aborted = False

    def serve(self) -> None:
        """Serve the client's requests until its connection ends."""
        try:
            with suppress(ClientGone, Cut, *_NETWORK_ERRORS):
                while isinstance(request := self._client.receive(), h11.Request):
                    client = self._client
                    self._serve_request(request)
                    if client is self._client and not client.start_next():
                        return
        finally:
            self._client.socket.close()
            self._host.close()

    def abort(self) -> None:
        """End the client's connection, from another thread."""
        self._aborted = True
        with suppress(OSError):  # A TLS socket's own method would turn its encryption off.
            socket.socket.shutdown(self._client.socket, socket.SHUT_RDWR)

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
        if not (model_host and wants_to_see(request.method.decode(), url_text)):
            return self._pass_on(request, target, self._client.body())
        return self._take_to_gate(request, target, url_text, headers)

    def _take_to_gate(
        self, request: h11.Request, target: str, url: str, headers: dict[str, str]
    ) -> None:
        """Serve a request that may cost money."""
        if self._client.http.they_are_waiting_for_100_continue:
            self._client.send(
                h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
            )
        is_model_path = bool(api_at(path_of(url))[1])
        body, upload = _read_body(self._client, headers, is_model_path)
        if upload and is_model_path:
            return self._answer(Answer(413, f"it is over {MAX_REQUEST_BYTES >> 20} MiB"))
        self._shared.used_hosts.add(self._host.address)
        opened = self._shared.gate.open_for_proxy(self._shared.limiter(), url, headers, body)
        if isinstance(opened, Answer):
            return self._answer(opened)
        if opened is None:
            return self._pass_on(request, target, upload or body, may_be_admitted=True)
        with closing(opened):
            self._say_if_a_file_names_the_host()
            transport = _ProxyTransport(self._host, self._client, request, target, upload)
            return self._drive(opened, transport)

    def _say_if_a_file_names_the_host(self) -> None:
        address = self._host.address
        if file := self._shared.settings.files.pop(address, None):
            # An agent's own settings name its real gateway. A .env may name the tests' fake one.
            level = logging.WARNING if file.name == ".env" else logging.INFO
            log.log(level, f"requests to {address} are charged, as {file} names it as a model host")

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
            except _NETWORK_ERRORS as error:
                self._refuse_tunnel(address, error)
                return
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
            sock = context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        self._client = Peer(sock, h11.SERVER)
        if self._aborted:  # `abort` may have missed the socket, as TLS took it over.
            raise ClientGone
        if isinstance(sock, ssl.SSLSocket):
            self._shake_hands(sock, address)
        self._use_host(scheme, address)
        self._in_tunnel = True

    def _shake_hands(self, sock: ssl.SSLSocket, address: Address) -> None:
        try:
            sock.do_handshake()
        except ssl.SSLError as error:
            if "ALERT" in (error.reason or ""):
                self._shared.distrusted_hosts.add(address)
                advice = (
                    "have it use the CA bundle in $SSL_CERT_FILE, as Python's requests and boto3 "
                    'do with REQUESTS_CA_BUNDLE="$SSL_CERT_FILE"'
                )
                if sys.platform == "darwin":
                    advice += ". A Go program must be built with Go 1.27 or later"
                self._shared.limiter().warn(
                    f"a client does not trust the proxy's certificate for {address.host}, so its "
                    f"requests fail; {advice}"
                )
            raise

    def _refuse_tunnel(self, address: Address, error: Exception) -> None:
        """Answer a CONNECT as the user's own proxy did, or with 502 and the cause."""
        status, reason = 502, _cause(error).encode("ascii", "replace")
        if isinstance(error, TunnelRefused):
            status, reason = error.response.status_code, error.response.reason
        self._report_failure(address, _unreachable(address, error), logging.INFO)
        headers = [("content-length", "0"), ("connection", "close")]
        self._client.send(h11.Response(status_code=status, headers=headers, reason=reason))

    def _report_failure(self, address: Address, problem: str, level: int) -> None:
        """Say once why a host cannot be reached, as few clients show what a proxy says."""
        failed = self._shared.failed_hosts
        if address not in failed and len(failed) < _MAX_FAILED_HOSTS:
            failed.add(address)
            log.log(level, problem)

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

    def _drive(self, exchange: Exchange, transport: _ProxyTransport) -> None:
        """Drive a model request's exchange, and give the client what comes of it."""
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
            self._fail(failure, may_be_admitted=False)
        except (ClientGone, OSError):
            transport.client = None
            if exchange.client_left():
                driver.read()
            raise

    def _pass_on(
        self,
        request: h11.Request,
        target: str,
        body: bytes | Iterable[bytes],
        may_be_admitted: bool = False,
    ) -> None:
        """Relay a request that this proxy does not count, and its reply."""
        try:
            response = self._host.ask(request, target, body, self._client)
        except _NoReply as failure:
            if not failure.sent:
                # Over TLS this is mostly an agent's own telemetry, which many networks block.
                level = logging.INFO if self._host.scheme == "https" else logging.WARNING
                self._report_failure(self._host.address, str(failure), level)
            self._fail(failure, may_be_admitted)
            return
        # An HTTP/1.0 client cannot read the framing that the host may have chosen for us.
        if request.http_version == b"1.1" and response.status_code != 101:
            relay_reply(request.method, response, self._host.peer, self._client)
        elif self._start_reply(response):
            for chunk in self._host.peer.body(self._client):
                self._client.send(h11.Data(chunk))
            self._client.send(h11.EndOfMessage())

    def _start_reply(self, response: Response, stale: tuple[str, ...] = ()) -> bool:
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

    def _fail(self, failure: _NoReply, may_be_admitted: bool) -> None:
        """Tell the client that no reply came, in the way that is nearest to what it would see.

        Any answer of ours could pass for the host's, so most failures only end the connection. But
        a gate further in may have admitted the request, and would keep its hold after that.
        """
        cause = failure.__cause__
        if isinstance(cause, TunnelRefused) and cause.response.status_code < 500:
            self._answer(Answer(403, str(failure)))
        elif not failure.sent and (may_be_admitted or isinstance(cause, ssl.SSLError)):
            self._answer(Answer(502, str(failure)))
        elif not (failure.sent and self._host.was_closed_in_order):
            reset_on_close(self._client.socket)

    def _answer(self, answer: Answer, *more: tuple[str, str]) -> None:
        http = self._client.http
        if http.their_state is h11.SEND_BODY and not http.they_are_waiting_for_100_continue:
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

    @property
    def was_closed_in_order(self) -> bool:
        """Whether the connection was opened, and the host has not reset it."""
        return self._peer is not None and not self._peer.was_reset

    def ask(
        self, request: h11.Request, target: str, body: bytes | Iterable[bytes], client: Peer | None
    ) -> Response:
        """Send a request, and return the head of its reply. Raises `_NoReply` or `ClientGone`."""
        sent = False
        try:
            head = self._request_head(request, target, body)
            chunks = [body] if isinstance(body, bytes) else body
            peer = self._ready_peer()
            peer.send(head)
            waits = client is not None and client.http.they_are_waiting_for_100_continue
            if client and waits and (early := _reply_before_body(peer, client)):
                return early
            with suppress(ConnectionError, ssl.SSLEOFError):  # a host may answer early and close
                for chunk in chunks:
                    peer.send(h11.Data(chunk))
                peer.send(h11.EndOfMessage())
                sent = True
            for _ in chunks:
                pass  # a client that is still sending would miss the answer
            response: Response
            while not isinstance(response := peer.receive(client), h11.Response):
                if not isinstance(response, h11.InformationalResponse):
                    raise ConnectionError(0, "it sent no reply")
                if response.status_code == 101:
                    break
                # A client whose body we have read whole has had its 100 from us.
                is_repeated = response.status_code == 100 and isinstance(body, bytes)
                if client and request.http_version == b"1.1" and not is_repeated:
                    client.write_head(response)
        except _NETWORK_ERRORS as error:
            raise _NoReply(_unreachable(self.address, error), sent) from error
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
        headers = [
            pair for pair in request.headers.raw_items() if pair[0].lower() not in _FOR_THE_PROXY
        ]
        if isinstance(body, bytes):
            headers = _with_length(headers, len(body))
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
    response: Response

    def __init__(
        self,
        host: _HostConnection,
        client: Peer,
        request: h11.Request,
        target: str,
        upload: Iterator[bytes] | None,
    ) -> None:
        # None once it has left.
        self.client: Peer | None = client
        self._host = host
        self._request = request
        self._target = target
        # The whole body, if the exchange has only its start. Such a request is never edited.
        self._upload = upload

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
        body = self._upload or command.body
        self.response = self._host.ask(self._request, self._target, body, self.client)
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


def _read_body(
    client: Peer, headers: dict[str, str], is_model_path: bool
) -> tuple[bytes, Iterator[bytes] | None]:
    """Return a request's whole body; or the start of an upload, and all its parts as they come.

    An upload is too large for a model request, or is large, no JSON, and for no model's path.
    """
    parts = client.body()
    chunks: list[bytes] = []
    size = 0

    def ends_within(max_bytes: int) -> bool:
        nonlocal size
        while size <= max_bytes and (chunk := next(parts, None)) is not None:
            chunks.append(chunk)
            size += len(chunk)
        return size <= max_bytes

    if ends_within(_UPLOAD_START_BYTES):
        return b"".join(chunks), None
    start = b"".join(chunks)[:_UPLOAD_START_BYTES]
    may_be_json = "content-encoding" in headers or start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{"
    may_fit = int(headers.get("content-length", 0)) <= MAX_REQUEST_BYTES
    if (is_model_path or may_be_json) and may_fit and ends_within(MAX_REQUEST_BYTES):
        return b"".join(chunks), None
    return start, chain(chunks, parts)


def _with_length(headers: list[tuple[bytes, bytes]], length: int) -> list[tuple[bytes, bytes]]:
    """Return a request's headers with this length in the place of any framing that they have."""
    kept = [pair for pair in headers if pair[0].lower() not in _FRAMING]
    for place, (name, _) in enumerate(headers):
        if name.lower() in _FRAMING:
            spelling = name if name.lower() == b"content-length" else b"Content-Length"
            kept.insert(place, (spelling, b"%d" % length))
            break
    return kept


def _reply_before_body(host: Peer, client: Peer) -> h11.Response | None:
    """Wait for the host's word to a client that has asked whether to send its body.

    Return the reply if the host wants no body. Return None once it does, or the client sends it.
    """
    while not client.http.trailing_data[0]:
        event = host.receive(seconds=0)
        if isinstance(event, h11.Response):
            return event
        if isinstance(event, h11.InformationalResponse):
            client.write_head(event)
            if event.status_code == 100:
                break
        else:
            host.wait(client, None)
    return None


def _as_dict(message: h11.Request | Response) -> dict[str, str]:
    return {name.decode(): value.decode("latin-1") for name, value in message.headers}


def _unreachable(address: Address, error: Exception) -> str:
    return f"{address} cannot be reached: {_cause(error)}"


def _cause(error: Exception) -> str:
    """Name a network error, but never in a protocol error's own words, which can quote a header."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    return getattr(error, "strerror", None) or type(error).__name__

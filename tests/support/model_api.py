import json
import ssl
import threading
from contextlib import contextmanager
from pathlib import Path

from support.mock_model_server import Server

# Dollars per million tokens of input, output, cache read, cache write and 1-hour cache write.
RATES = {
    "claude-sonnet-4-6": (3, 15, 0.3, 3.75, 6),
    "claude-opus-5-6": (4, 20, 0.2, 5, 8),
    "claude-opus-5-5": (4, 20, 0.2, 5, 8),
    "claude-haiku-4-5": (1, 5, 0.1, 1.25, 2),
    "claude-haiku-5-5": (0.1, 0.5, 0.01, 0.125, 0.2),
    "gpt-5.5": (5, 30, 0.5, 5, 5),
    "gpt-6.3-astra": (8, 40, 0.4, 10, 10),
    "gemini-3.5-flash-lite": (0.3, 2.5, 0.03, 0.3, 0.3),
    "gemini-3.1-pro-preview": (2, 12, 0.2, 2, 2),
}
OWN_HOSTS = {"claude": "api.anthropic.com", "codex": "api.openai.com"}
# A request, and a step that answers it for about ten cents.
ASK = {
    "model": "claude-sonnet-4-6",
    "max_tokens": 8000,
    "messages": [{"role": "user", "content": "Hello"}],
}
STREAM = {**ASK, "stream": True}
TEN_CENTS = {"side": True, "repeat": True, "text": "Hi", "usage": {"output": 6667}}


@contextmanager
def model_api(steps, folder=Path(), *, sized=False, tls_host=None, client_ca=None):
    """The mock model server on loopback. It keeps each request's body in `folder`.

    With `tls_host` it serves https under that name, and leaves its CA in `folder`/ca.pem. Under a
    provider's own name it takes port 443, which needs the namespace of offline.sh.
    """
    folder, port = folder.absolute(), 443 if tls_host in OWN_HOSTS.values() else 0
    with Server(port, steps, folder / "served.jsonl", folder, 3.5 if sized else None) as server:
        if tls_host:
            import trustme

            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(tls_host).configure_cert(context)
            if client_ca:
                client_ca.configure_trust(context)
                context.verify_mode = ssl.CERT_REQUIRED
            authority.cert_pem.write_to_path(folder / "ca.pem")
            server.socket = context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            origin = f"https://{tls_host}" if tls_host else "http://127.0.0.1"
            yield origin if port else f"{origin}:{server.server_address[1]}"
        finally:
            server.shutdown()


def server_log(folder=Path()):
    path = folder / "served.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def served(folder=Path()):
    """The server's log of the requests that it answered in full, titles and summaries apart."""
    return [entry for entry in server_log(folder) if entry.get("complete") and not entry["side"]]


def billed(folder=Path(), rates=RATES):
    """What the server's log comes to in dollars, by the providers' published rates."""
    total = 0
    for entry in (entry for entry in server_log(folder) if "usage" in entry):
        (rate,) = (rate for name, rate in rates.items() if name in entry["model"])
        used, one_hour = entry["usage"], entry["usage"]["cache_write_1h"]
        counts = used["input"], used["output"], used["cache_read"], used["cache_write"] - one_hour
        total += sum(a * b for a, b in zip((*counts, one_hour), rate, strict=True)) / 1e6
    return total

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class _Webhook(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        self.server.messages.append(
            json.loads(self.rfile.read(int(self.headers["content-length"])))
        )
        Path("notified").touch()
        if self.path.endswith("hang"):
            self.server.released.wait()
            return
        self.send_response(500 if self.path.endswith("fail") else 200)
        self.end_headers()


@contextmanager
def webhook_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Webhook) as server:
        server.messages, server.released = [], threading.Event()
        server.url = f"json://127.0.0.1:{server.server_port}/hunter2"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()

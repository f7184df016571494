import json
import threading
from contextlib import contextmanager
from pathlib import Path

from support.mock_model_server import Server


@contextmanager
def model_api(steps, folder=Path()):
    """The mock model server on loopback. It keeps each request's body in `folder`."""
    with Server(0, steps, folder.absolute() / "served.jsonl", folder.absolute()) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def served(folder=Path()):
    """The server's log of the requests that it answered in full, titles and summaries apart."""
    log = map(json.loads, (folder / "served.jsonl").read_text().splitlines())
    return [entry for entry in log if entry.get("complete") and not entry["side"]]

"""Real clients that know nothing of the proxy. As a script, it prints all that each one sees."""

import hashlib
import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import requests
from urllib3.util import Retry

# The hosts whose requests are read have "model" in their name.
ROUTES = ("http://other.test", "https://other.test", "http://model.test", "https://model.test")
ASK = {
    "model": "claude-sonnet-4-6",
    "max_tokens": 9,
    "messages": [{"role": "user", "content": "Hi"}],
}
# How the server replies, to a GET and to a model request alike.
REPLIES = (
    *("whole", "events", "large-event", "gzip", "gzip-events", "cookies", "large-head", "hints"),
    *("status-404", "status-500", "redirect-307", "no-reply", "reset", "cut-length", "cut-chunks"),
)
# Only a request that is not read keeps these as they are, as a model's reply may have to be cut.
FRAMINGS = ("until-close", "old-http", "trailers", "status-204", "status-304", "download", "chunks")
POST = f"-H content-type:application/json -d {shlex.quote(json.dumps(ASK))}"
PIP = f"{sys.executable} -m pip download --no-cache-dir --disable-pip-version-check --retries 0 -q"
GIT = "git -c user.name=a -c user.email=a@other.test"
COMMANDS = {
    **{f"curl {name}": f"curl -sSiL --compressed $URL/{name}" for name in REPLIES + FRAMINGS},
    **{
        f"curl asks {name}": f"curl -sSiL --compressed {POST} $URL/{name}/v1/messages"
        for name in REPLIES
    },
    "curl head": "curl -sSI $URL/whole $URL/events",
    "curl keeps its connection": "curl -sS -w '%{num_connects}' $URL/whole $URL/events $URL/gzip",
    "curl over HTTP/1.0": "curl -sS -0 $URL/events",
    "curl redirect-302": "curl -sSiL $URL/redirect-302",
    "curl retries": "curl -sSf --retry 1 $URL/flaky-$RUN-curl",
    "curl times out": "curl -sS -m 1 $URL/hang",
    "curl is cancelled": "curl -sN $URL/endless | head -c 100",
    "curl shows its request": "curl -sS -H 'X-mIxed: a' -H 'x-mixed: b' \"$URL/echo?a=%2F&b\"",
    "curl asks and shows its request": f"curl -sS {POST} -H X-Last:1 $URL/echo/v1/messages",
    "curl basic login": "curl -sSi -u me:dummy --anyauth $URL/login",
    "curl wrong login": "curl -sSif -u me:wrong $URL/login",
    "curl puts": "curl -sSi -T $UPLOAD $URL/echo/file",
    "curl puts in chunks": "curl -sSi -T - $URL/echo/file <$UPLOAD",
    "curl uploads a file": "curl -sSi --data-binary @$UPLOAD $URL/echo/v1/files",
    "curl uploads 70 MiB": "head -c 73400320 /dev/zero | curl -sS -XPOST -T - $URL/echo/store",
    "curl upload is refused": "curl -sSi --expect100-timeout 30 -w '%{size_upload}' -T $UPLOAD "
    "$URL/refuse/file",
    "git clones": "git clone -q $URL/git/work.git . && git log --format=%H && cksum data",
    "git pushes": f"git clone -q $URL/git/work.git . && cat $UPLOAD >data && {GIT} commit -qam b "
    "&& git push -q origin HEAD:refs/heads/$RUN-$(echo $URL | tr -dc a-z)",
    "git finds nothing": "git ls-remote $URL/status-404/work.git",
    "git logs in": "git ls-remote $(echo $URL | sed s,//,//me:dummy@,)/login/git/work.git main",
    "pip downloads": f"{PIP} $TRUST -i $URL/index tiny && cksum *.whl",
    "pip finds nothing": f"{PIP} $TRUST -i $URL/status-404 tiny",
}


def digest(data):
    return f"{data[:1500]!r}, {len(data)} bytes, {hashlib.sha256(data).hexdigest()}"


def run_command(command, url, run):
    with tempfile.TemporaryDirectory() as folder:
        # pip wants leave to use plain HTTP.
        trust = url.replace("http://", "--trusted-host=") if url.startswith("http:") else ""
        script = f"URL={url} RUN={run} TRUST={trust}; {command}"
        done = subprocess.run(script, shell=True, cwd=folder, capture_output=True, timeout=80)
    # curl shows a proxy's answer to CONNECT, and how long it has waited.
    output = done.stdout.replace(b"HTTP/1.1 200 Connection established\r\n\r\n", b"")
    errors = re.sub(r"\d+ milliseconds", "some time", done.stderr.decode())
    return done.returncode, digest(output), errors


def observe(library, action, url, run):
    with requests.Session() if library == "requests" else httpx.Client(timeout=60) as client:
        try:
            return action(client, url, f"{run}-{library}")
        except requests.exceptions.ProxyError:  # urllib3 blames any proxy for a host that hangs up.
            return "ConnectionError"
        except (requests.RequestException, httpx.HTTPError) as error:
            return type(error).__name__


def seen(reply):
    headers = list(reply.headers.items())
    return reply.status_code, digest(repr(headers).encode()), digest(reply.content)


def gets(name, client, url, run):
    return seen(client.get(f"{url}/{name}"))


def asks(name, client, url, run):
    return seen(client.post(f"{url}/{name}/v1/messages", json=ASK))


def times_out(client, url, run):
    return seen(client.post(f"{url}/hang/v1/messages", json=ASK, timeout=1))


def cancels_and_asks_again(client, url, run):
    target, body = f"{url}/endless/v1/messages", ASK | {"stream": True}
    if isinstance(client, httpx.Client):
        with client.stream("POST", target, json=body) as reply:
            first = next(reply.iter_lines())
    else:
        with client.post(target, json=body, stream=True) as reply:
            first = next(reply.iter_lines()).decode()
    return first, asks("whole", client, url, run)


def retries(client, url, run):
    if isinstance(client, requests.Session):
        retry = Retry(1, allowed_methods=None, status_forcelist=[503])
        client.mount(url, requests.adapters.HTTPAdapter(max_retries=retry))
    return [asks(f"flaky-{run}", client, url, run) for _ in range(2)]


def logs_in(client, url, run):
    return seen(client.post(f"{url}/login/echo/v1/messages", json=ASK, auth=("me", "dummy")))


def uploads(client, url, run):
    parts = {"content" if isinstance(client, httpx.Client) else "data": iter([b"a" * 2**20] * 3)}
    return seen(client.post(f"{url}/echo/v1/files", **parts))


ACTIONS = {
    **{f"gets {name}": partial(gets, name) for name in FRAMINGS},
    **{f"asks {name}": partial(asks, name) for name in REPLIES},
    **{it.__name__: it for it in (times_out, cancels_and_asks_again, retries, logs_in, uploads)},
}
CLIENTS = {
    **{name: partial(run_command, command) for name, command in COMMANDS.items()},
    **{
        f"{library} {name}": partial(observe, library, action)
        for library in ("requests", "httpx")
        for name, action in ACTIONS.items()
    },
}

if __name__ == "__main__":
    url, run = sys.argv[1:]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda client: client(url, run), CLIENTS.values())
        print(json.dumps(dict(zip(CLIENTS, results, strict=True))))

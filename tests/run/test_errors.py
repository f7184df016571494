"""Which errors a `Run` block turns into a result, and which it lets through."""

import logging
import os
import runpy
import subprocess
import urllib.request
from contextlib import nullcontext, suppress
from pathlib import Path

import httpx
import pytest

from fullsend_otel import Run, instrument_http
from fullsend_otel._run import recorder

from support import python, wait_for

URL = "http://model.test/v1/messages"
ASK = {"model": "claude-sonnet-4-6", "max_tokens": 1000, "messages": []}


class SaveFailed(Exception):
    pass


def refused():
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(500)))
    return client.post(URL, json=ASK)


def wraps_it():
    try:
        refused().raise_for_status()
    except httpx.HTTPError as error:
        raise SaveFailed from error


def quotes_it():
    raise RuntimeError(refused().text)


def fails_while_handling_it():
    try:
        refused().raise_for_status()
    except httpx.HTTPError:
        open("no-such-folder/work.txt", "w").close()


def fails_afterwards():
    refused()
    raise SaveFailed


def run_until(work):
    with instrument_http(), Run(max_cost_usd=1e-6, hard_cap=True) as run:
        for _ in run:
            work()
    return run.result


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (lambda: refused().raise_for_status(), "HTTPStatusError"),
        (wraps_it, "SaveFailed"),
        (quotes_it, "RuntimeError"),
    ],
)
def test_an_error_that_a_refusal_caused_becomes_the_result_and_its_type_is_logged(
    work, name, caplog
):
    assert run_until(work).stop_reason == "max_cost_usd"
    assert f"caught {name}, which the stop at max_cost_usd caused" in caplog.text


@pytest.mark.parametrize(
    ("work", "kind"), [(fails_while_handling_it, FileNotFoundError), (fails_afterwards, SaveFailed)]
)
def test_any_other_error_after_a_refusal_is_raised(work, kind):
    with pytest.raises(kind):
        run_until(work)


@pytest.mark.proxy
def test_a_refused_childs_failure_becomes_the_result_but_not_a_later_childs():
    agent = python(f"import requests; requests.post({URL!r}, json={ASK}).raise_for_status()")
    capped = {"max_cost_usd": 1e-6, "proxy": True, "proxy_hosts": ["model.test"]}
    with Run(**capped) as run, run.iteration() as iteration:
        subprocess.run(agent, env=os.environ | iteration.env, check=True)
    assert run.result.outcome == "degraded"

    with pytest.raises(subprocess.CalledProcessError), Run(**capped) as run, run.iteration() as it:
        with suppress(subprocess.CalledProcessError):
            subprocess.run(agent, env=os.environ | it.env, check=True)
        subprocess.run(["false"], check=True)


SDK = """
import httpx

class Incomplete(Exception):
    pass

def send(client, url, body):
    return client.post(url, json=body)

def complain():
    raise Incomplete("the reply is not whole")
"""


@pytest.mark.parametrize(
    ("folder", "name", "sends", "then_saves", "is_raised"),
    [
        pytest.param("site-packages", "acme", True, False, False, id="an SDK that sent it"),
        pytest.param("site-packages", "acme", True, True, True, id="after another request"),
        pytest.param("site-packages", "strands", False, False, True, id="an SDK that did not"),
        pytest.param("project", "agents", True, False, True, id="the user's own module"),
    ],
)
def test_an_error_with_no_mark_is_known_by_when_it_came_and_not_by_its_modules_name(
    folder, name, sends, then_saves, is_raised
):
    (path := Path(folder, f"{name}.py").absolute()).parent.mkdir()
    path.write_text(SDK)
    sdk = runpy.run_path(str(path), run_name=name)
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))

    def work():
        assert (sdk["send"](client, URL, ASK) if sends else refused()).status_code == 402
        if then_saves:
            client.put("http://other.test/results")
        sdk["complain"]()

    with pytest.raises(sdk["Incomplete"]) if is_raised else nullcontext():
        assert run_until(work).stop_reason == "max_cost_usd"


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_failure_of_a_child_that_was_not_running_at_the_refusal_is_raised(by_hand):
    with (
        pytest.raises(subprocess.CalledProcessError),
        instrument_http(),
        Run(max_cost_usd=1e-6) as run,
        run.iteration() as iteration,
    ):
        earlier = subprocess.run(["false"], env=os.environ | iteration.env)
        refused()
        if by_hand:
            raise subprocess.CalledProcessError(1, "false")
        earlier.check_returncode()


@pytest.mark.proxy
def test_urllibs_error_for_a_refusal_becomes_the_result():
    with Run(max_cost_usd=1e-6, proxy=True, proxy_hosts=["model.test"]) as run:
        for iteration in run:
            proxy = urllib.request.ProxyHandler({"http": iteration.env["HTTP_PROXY"]})
            urllib.request.build_opener(proxy).open(
                URL, httpx.Request("POST", URL, json=ASK).read()
            )
    assert run.result.outcome == "degraded"


def test_an_error_in_the_background_is_logged_and_does_not_end_the_checks(monkeypatch, caplog):
    def collect(*_):
        checks.append(1)
        raise SaveFailed("a secret")

    checks = []
    with Run(), monkeypatch.context() as patch:
        patch.setattr(recorder, "read_inbox", collect)
        wait_for(lambda: len(checks) > 1)
    (warning,) = (each.message for each in caplog.records if each.levelno == logging.WARNING)
    assert "raised SaveFailed" in warning and "secret" not in warning

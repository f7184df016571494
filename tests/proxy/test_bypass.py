"""A process that connects straight to a model host is seen, and ends a run with a hard limit."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import cli, metrics, python
from support.model_api import ASK, TEN_CENTS, billed, model_api

pytestmark = pytest.mark.proxy

CAP = "--max-cost-usd", 1
SLOW = {**TEN_CENTS, "delay": 0.7}
DIRECT = f"""
import http.client, urllib.request
def direct(times):
    for _ in range(times):
        link = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
        link.request("POST", "/v1/messages", json.dumps({ASK!r}))
        link.getresponse().read()
def proxied():
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
    urllib.request.urlopen(url, json.dumps({ASK!r}).encode()).read()
"""


def run(*arguments):
    with model_api([SLOW], sized=True) as url:
        return cli("run", *arguments, env={"ANTHROPIC_BASE_URL": url})


@pytest.mark.parametrize("limit", [CAP, ("--max-tokens", 100_000)])
def test_it_ends_the_run_names_the_program_and_is_not_retried(limit):
    done = run(*limit, "--max-iterations", 3, "--", *python(DIRECT + "proxied(); direct(40)"))
    assert done.returncode == 124
    assert billed() < 1
    found = metrics()
    assert (found["iterations"], found["cost_source"]) == (1, "unknown")
    assert found["spend_usd"] == pytest.approx(0.1, abs=0.001)
    assert f"{Path(sys.executable).name} connected straight to 127.0.0.1:" in found["reason"]
    assert "next: have python" in done.stderr and "$HTTPS_PROXY" in done.stderr
    assert "too little" not in done.stderr


def test_a_tool_that_has_left_the_agents_session_is_seen_and_stopped():
    detached = f"subprocess.Popen({python(DIRECT + 'direct(40)')!r}, start_new_session=True)"
    agent = python(f"subprocess.run({python(detached)!r}); time.sleep(60)")
    assert run(*CAP, "--", *agent).returncode == 124
    assert billed() < 1


@pytest.mark.parametrize("flags", [(), (*CAP, "--soft-cap")])
def test_with_no_hard_limit_it_goes_on_as_a_lower_bound(flags):
    done = run(*flags, "--", *python(DIRECT + "proxied(); direct(5)"))
    assert done.returncode == 0
    assert billed() == pytest.approx(0.6, abs=0.001)
    assert metrics()["cost_source"] == "unknown"
    assert done.stderr.count("warning") == done.stderr.count("connected straight") == 1


def test_a_providers_address_is_watched_only_with_a_key_for_it():
    """Here, as in a content network, other.test has the address of api.openai.com."""
    agent = python(
        "import socket; link = socket.create_connection(('other.test', 443)); time.sleep(3)"
    )
    with socket.create_server(("127.0.0.1", 443)):
        assert cli("run", *CAP, "--", *agent).returncode == 0
        assert cli("run", *CAP, "--", *agent, env={"OPENAI_API_KEY": "dummy"}).returncode == 124


def test_a_process_outside_the_run_and_another_port_end_nothing():
    with socket.create_server(("127.0.0.1", 0)) as other, model_api([SLOW], sized=True) as url:
        env = {"ANTHROPIC_BASE_URL": url}
        agent = python(f"""
            import socket
            link = socket.create_connection({other.getsockname()})
            time.sleep(3)
        """)
        with subprocess.Popen(python(DIRECT + "direct(5)"), env=env):
            assert cli("run", *CAP, "--", *agent, env=env).returncode == 0


def test_an_inner_run_that_reads_its_own_requests_needs_no_proxy():
    agent = python(f"""
        import httpx, fullsend_otel
        fullsend_otel.instrument_http()
        url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
        with fullsend_otel.Run(output_dir=False) as run, run.iteration():
            for _ in range(4):
                httpx.post(url, json={ASK!r}, trust_env=False)
    """)
    done = run(*CAP, "--", *agent)
    assert done.returncode == 0, done.stderr
    assert metrics()["spend_usd"] == pytest.approx(billed())
    assert metrics()["cost_source"] == "estimated"


def test_a_host_in_no_proxy_that_shares_the_gateways_address_ends_nothing():
    with socket.create_server(("127.0.0.1", 0)) as ingress:
        port = ingress.getsockname()[1]
        env = {"ANTHROPIC_BASE_URL": f"http://model.test:{port}", "no_proxy": "other.test"}
        agent = (
            f"import socket; link = socket.create_connection(('other.test', {port})); time.sleep(3)"
        )
        assert cli("run", *CAP, "--", *python(agent), env=env).returncode == 0


def test_a_known_agent_that_a_script_sends_to_another_proxy_is_stopped():
    with socket.create_server(("127.0.0.1", 0)) as company:
        address = company.getsockname()
        connects = (
            f"import socket, time; link = socket.create_connection({address}); time.sleep(60)"
        )
        Path("claude").write_text(f"#!{sys.executable}\n{connects}")
        Path("claude").chmod(0o755)
        script = f"export https_proxy=http://127.0.0.1:{address[1]}; ./claude"
        assert cli("run", *CAP, "--", "sh", "-c", script).returncode == 124
    assert "claude connected straight" in metrics()["reason"]

"""Under --proxy, the gate holds runs to a shared budget before each request."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from support import COMMAND, cli, metrics, python, run_dirs, wait_for
from support.budgets import accounts, define, has, started
from support.model_api import billed, model_api

pytestmark = pytest.mark.proxy

DIME = {"side": True, "repeat": True, "text": "Hi", "usage": {"output": 6667}}
# It prints no usage, and asks until it is refused.
AGENT = python("""
    import requests
    ask = {"model": "claude-sonnet-4-6", "max_tokens": 20000}
    ask["messages"] = [{"role": "user", "content": "Hi"}]
    while not os.path.exists("go"):
        time.sleep(0.02)
    while requests.post(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", json=ask).ok:
        pass
""")


def test_runs_that_reserve_their_caps_are_billed_no_more_than_their_shared_budget():
    define("{name: all, max_cost_usd: 0.6}", settings="reserve: cap")
    command = "run", "--proxy", "--max-cost-usd", 0.35, "--", *AGENT
    with model_api([DIME], sized=True) as url, ExitStack() as stack:
        env = {"ANTHROPIC_BASE_URL": url}
        processes = [stack.enter_context(started(*command, env=env)) for _ in range(3)]
        wait_for(lambda: any(process.poll() for process in processes))
        assert has(reserved_usd=0.6, runs=2)
        Path("go").touch()
        for process in processes:
            process.communicate()
    assert 0.58 < billed() <= 0.6
    assert accounts()[0]["spent_usd"] == pytest.approx(billed())
    reasons = sorted(metrics(each)["stop_reason"] for each in run_dirs())
    assert reasons == ["max_cost_usd", "shared_budget", "shared_budget"]


def test_a_proxied_run_inside_a_proxied_run_is_booked_once():
    define("{name: all, max_cost_usd: 5}")
    Path("go").touch()
    inner = *COMMAND, "run", "--proxy", "--max-cost-usd", 0.35, "--", *AGENT
    with model_api([DIME], sized=True) as url:
        cli("run", "--proxy", "--max-cost-usd", 2, "--", *inner, env={"ANTHROPIC_BASE_URL": url})
    assert 0.34 < billed() <= 0.35
    assert accounts()[0]["spent_usd"] == pytest.approx(billed())

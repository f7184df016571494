"""A person's session goes on once its shared budget has room again. No other run does."""

import time
from contextlib import contextmanager

import httpx
import pytest

from fullsend_otel import Run, instrument_http
from fullsend_otel._core.explain import NOTE
from fullsend_otel._core.stop import Stop
from fullsend_otel._run.context import here

from support import cli, mock_model_server
from support.budgets import define
from support.gate import SONNET, Host, counts
from support.plans import RESETS, claude_headers

DAY = 24 * 3600


class Agent:
    """Calls a tool in each reply, for about 3 cents, until it is asked for its last answer."""

    def __init__(self):
        self.host = Host(self._reply)
        self._turns = [{"role": "user", "content": "Go"}]

    @property
    def notes(self):
        return sum(NOTE in request.content.decode() for request in self.host.requests)

    def step(self):
        body = {"model": SONNET, "max_tokens": 2000, "tools": [{"name": "look"}], "stream": True}
        reply = self.host.send("/v1/messages", {**body, "messages": self._turns})
        self._turns += [{"role": "assistant", "content": "x"}, {"role": "user", "content": "On"}]
        return reply

    def work(self):
        while (reply := self.step()).status_code == 200:
            pass
        return reply.json()["message"]

    def _reply(self, request):
        step = {"tools": [{"name": "look", "input": {}}]}
        if NOTE in request.content.decode():
            step = {"text": "Done"}
        usage = counts(input=50, output=2000 if "tools" in step else 100)
        return mock_model_server.anthropic(len(self._turns), SONNET, step, usage)[0]


@contextmanager
def stopped(is_attended=True):
    define("{name: daily, window: day, max_cost_usd: 0.5}")
    with instrument_http(), Run() as run, run.iteration():
        here().run.is_attended = is_attended
        agent = Agent()
        agent.refusal = agent.work()
        yield run, agent


def grant(usd):
    assert cli("grant", "daily", "--usd", usd, "--reason=x").returncode == 0
    time.sleep(0.6)  # Until then the store's last answer counts as fresh.


@pytest.mark.parametrize("cause", ["grant", "window"])
def test_it_goes_on_and_each_stop_has_one_note(cause, monkeypatch):
    with stopped() as (run, agent):
        assert "of $0.50 is spent. It resets at" in agent.refusal
        assert (agent.step().status_code, agent.notes) == (402, 1)
        assert here().run.status().stopped_by == "shared_budget"
        if cause == "grant":
            grant(0.5)
        else:
            monkeypatch.setattr(time, "time", lambda real=time.time: real() + DAY)
        assert (agent.step().status_code, agent.notes) == (200, 1)
        assert run.result.stop_reason == "unverified"
        agent.work()
        assert agent.notes == 2
    assert run.result.stop_reason == "shared_budget"
    assert 0.8 < run.result.spend_usd <= 1


def test_a_grant_that_gives_no_room_brings_no_second_note():
    with stopped() as (_, agent):
        grant(0.001)
        assert (agent.step().status_code, agent.notes) == (402, 1)
        assert "fullsend-otel grant daily --usd" in agent.work()


def test_a_grant_does_not_lift_another_stop():
    with stopped() as (run, agent):
        here().run.stop(Stop("stuck"))
        grant(5)
        agent.step()
    assert run.result.outcome == "degraded"


def test_an_unattended_run_stays_stopped():
    with stopped(is_attended=False) as (run, agent):
        grant(5)
        assert agent.step().status_code == 402
    assert "$" not in agent.refusal
    assert run.result.stop_reason == "shared_budget"


def test_a_person_is_told_which_window_of_the_plan_is_full():
    define("{name: daily, window: day, max_cost_usd: 5}")
    usage = {"usage": {"input_tokens": 1, "output_tokens": 1}, "stop_reason": "end_turn"}
    host = Host(lambda _: httpx.Response(200, json=usage, headers=claude_headers(0.9)))
    body = {"model": SONNET, "max_tokens": 10, "messages": [{"role": "user", "content": "Hi"}]}
    with instrument_http(), Run(max_plan_percent=80) as run, run.iteration():
        here().run.is_attended = True
        host.send("/v1/messages", body)
        refusal = host.send("/v1/messages", body).json()["message"]
    assert "is 90% used" in refusal and RESETS in refusal
    assert refusal.endswith("fullsend-otel resume --usd N --max-plan-percent N")

"""What a subscription pays for, and the limit on how much of it is used."""

import json
import random
from pathlib import Path

import httpx
import pytest

from fullsend_otel import ConfigError, Run
from fullsend_otel._core.explain import NOTE

from support import RECORDINGS, cli, metrics, run_dirs, spans
from support import mock_model_server as mock
from support.gate import MESSAGES, SONNET, Host, ask, counts
from support.plans import RESETS, chatgpt_headers, claude_headers

LOGIN = {"authorization": "Bearer dummy"}
ACCOUNT = LOGIN | {"chatgpt-account-id": "dummy"}
CHATGPT = "https://chatgpt.com/backend-api/codex/responses"
OPENAI = "https://api.openai.com/v1/responses"
# Each reply has 10,000 tokens of output.
SONNET_USD, GPT_USD = 0.15, 0.3
EXTRA = {"status": "rejected", "overage-status": "allowed"}


def replying(*headers):
    """A host whose replies have these headers in turn. It calls a tool until it sees the note."""

    def reply(request):
        body = json.loads(request.content)
        api = mock.responses if "input" in body else mock.anthropic
        goes_on = "tools" in body and NOTE not in request.content.decode()
        step = {"tools": [{"name": "look", "input": {}}]} if goes_on else {"text": "Done."}
        whole = api(random.random(), body["model"], step, counts(output=10_000))[2]
        place = min(len(host.requests), len(headers)) - 1
        return httpx.Response(200, json=whole, headers=headers[place])

    host = Host(reply)
    return host


def send(host, url=MESSAGES, headers=LOGIN):
    body = ask() if url == MESSAGES else {"model": "gpt-5.5", "input": "Hi"}
    return host.send(url, {}, json=body, headers=headers)


def work(host, most=10, headers=LOGIN):
    """Go on with one conversation until it is answered or refused, and return the last status."""
    turns = [{"role": "user", "content": "Go"}]
    for number in range(most):
        body = ask(tools=[{"name": "look"}], messages=turns)
        reply = host.send(MESSAGES, {}, json=body, headers=headers)
        if reply.status_code != 200 or reply.json()["stop_reason"] != "tool_use":
            break
        result = {"type": "tool_result", "tool_use_id": str(number), "content": str(number)}
        turns += [
            {"role": "assistant", "content": reply.json()["content"]},
            {"role": "user", "content": [result]},
        ]
    return reply.status_code


def notes(host):
    return [NOTE in request.content.decode() for request in host.requests]


@pytest.mark.parametrize(
    ("url", "sent", "got", "plan_usd"),
    [
        (MESSAGES, LOGIN, claude_headers(0.2), SONNET_USD),
        (MESSAGES, LOGIN, claude_headers(0.2, **{"overage-status": "allowed"}), SONNET_USD),
        (MESSAGES, LOGIN, claude_headers(1, **EXTRA), 0),
        (MESSAGES, LOGIN, claude_headers(0.2, **{"overage-in-use": "true"}), 0),
        (MESSAGES, LOGIN, claude_headers(0.2, **{"representative-claim": "overage"}), 0),
        (MESSAGES, LOGIN, {}, 0),
        (MESSAGES, {"x-api-key": "dummy"}, claude_headers(0.2), 0),
        (CHATGPT, ACCOUNT, chatgpt_headers(20), GPT_USD),
        (CHATGPT, ACCOUNT, chatgpt_headers(20, credits=True), GPT_USD),
        (CHATGPT, ACCOUNT, chatgpt_headers(100), GPT_USD),
        (CHATGPT, ACCOUNT, {}, GPT_USD),
        (CHATGPT, ACCOUNT, chatgpt_headers(100, credits=True), 0),
        (CHATGPT, ACCOUNT, {"x-codex-credits-unlimited": "True"}, 0),
        (OPENAI, LOGIN, chatgpt_headers(20), 0),
    ],
)
def test_only_what_a_subscription_pays_for_is_kept_apart(url, sent, got, plan_usd):
    with Run() as run, run.iteration():
        send(replying(got), url, sent)
    assert run.result.spend_usd == pytest.approx(SONNET_USD if url == MESSAGES else GPT_USD)
    assert run.result.plan_usd == metrics()["plan_usd"] == pytest.approx(plan_usd)


def test_a_plan_loosens_no_cap():
    host = replying(claude_headers(0.01))
    with Run(max_cost_usd=0.3) as run, run.iteration():
        assert [send(host).status_code for _ in range(3)] == [200, 200, 402]
    assert run.result.stop_reason == "max_cost_usd"


def test_the_plans_part_is_in_the_spans_the_store_and_the_reports():
    Path("budgets.yaml").write_text("budgets: [{name: all, max_cost_usd: 9}]")
    host = replying(claude_headers(0.9), claude_headers(0.99), claude_headers(1, **EXTRA))
    with Run(max_cost_usd=5, budgets="budgets.yaml") as run, run.iteration():
        for _ in range(3):
            send(host)
    plan_usd = pytest.approx(0.3)
    calls = [span["attributes"] for span in spans() if span["name"].startswith("chat")]
    assert [call.get("fullsend.request.plan_usd", 0) for call in calls] == pytest.approx(
        [0.15, 0.15, 0]
    )
    assert spans(name="run")[0]["attributes"]["fullsend.plan_usd"] == plan_usd
    assert spans(name="agent")[0]["attributes"]["fullsend.iteration.plan_usd"] == plan_usd
    assert "$0.30 of the spend paid by a plan" in str(run.result)
    words = "$0.30 is paid by a subscription, and $0.15 is billed"
    assert words in cli("show").stdout and words in cli("report").stdout
    for source in ((), ("--budgets=budgets.yaml",)):
        report = json.loads(cli("report", "--format=json", "--by=model", *source).stdout)
        assert report["totals"]["spend_usd"] == pytest.approx(0.45)
        assert (
            report["totals"]["plan_usd"] == report["spend_by"]["model"][0]["plan_usd"] == plan_usd
        )


def test_a_reply_that_is_recorded_too_is_the_plans_once():
    with Run() as run, run.iteration() as iteration:
        iteration.record(send(replying(claude_headers(0.2))).json(), cost_usd=0.2)
    assert run.result.plan_usd == run.result.spend_usd == pytest.approx(0.2)


@pytest.mark.parametrize(("extra_usage", "share"), [([False], 1), ([True, False], 0), ([], 0)])
def test_claude_codes_output_says_who_pays(extra_usage, share):
    with Run() as run, run.iteration() as iteration:
        first, *rest = (RECORDINGS / "claude/success.jsonl").read_text().splitlines()
        iteration.feed([first])
        for is_extra in extra_usage:
            info = {"status": "allowed", "rateLimitType": "five_hour", "isUsingOverage": is_extra}
            iteration.feed({"type": "rate_limit_event", "rate_limit_info": info})
        iteration.feed(rest)
    assert run.result.spend_usd > 0
    assert run.result.plan_usd == pytest.approx(run.result.spend_usd * share)


@pytest.mark.parametrize("window", ["5h", "7d"])
def test_a_window_at_the_limit_gets_a_last_answer(window):
    host = replying(*(claude_headers(share, window) for share in (0.1, 0.56, 0.57)))
    with Run(max_plan_percent=57, max_iterations=3) as run:
        for iteration in run:
            assert work(host) == 200
            iteration.succeed()
    result = run.result
    assert notes(host) == [False, False, False, True]
    assert (result.outcome, result.stop_reason) == ("degraded", "max_plan_percent")
    assert (result.limits_hit, result.iterations) == (["max_plan_percent"], 1)
    assert f"{window} window is 57% used, and resets at {RESETS}" in result.reason


@pytest.mark.parametrize(
    ("arguments", "headers", "sent"),
    [({"wrap_up": False}, LOGIN, 1), ({}, LOGIN | {"content-md5": "signed"}, 3)],
)
def test_an_agent_that_gets_no_note_is_refused(arguments, headers, sent):
    host = replying(claude_headers(0.9))
    with Run(max_plan_percent=80, **arguments) as run, run.iteration():
        assert work(host, headers=headers) == 402
    assert notes(host) == [False] * sent and run.result.stop_reason == "max_plan_percent"


def test_side_requests_cannot_go_on_for_ever_beside_a_dropped_conversation():
    host = replying(claude_headers(0.9))
    with Run(max_plan_percent=80) as run, run.iteration():
        work(host, most=1)
        assert [send(host).status_code for _ in range(5)] == [200] * 4 + [402]


@pytest.mark.parametrize(("verified", "reason"), [(True, "verified"), (False, "max_plan_percent")])
def test_the_last_reply_at_the_limit_spoils_no_work_but_bars_a_retry(verified, reason):
    host = replying(chatgpt_headers(80))
    with Run(max_plan_percent=80, max_iterations=3) as run:
        for iteration in run:
            send(host, CHATGPT, ACCOUNT)
            if verified:
                iteration.succeed()
    assert (run.result.stop_reason, run.result.iterations) == (reason, 1)


def test_a_soft_limit_acts_between_iterations():
    host = replying(claude_headers(0.9))
    with Run(max_plan_percent=80, max_iterations=3, hard_cap=False) as run:
        for _ in run:
            assert work(host, most=5) == 200
    assert notes(host) == [False] * 5 and run.result.stop_reason == "max_plan_percent"


def test_an_outer_run_sees_the_plan_of_a_run_inside_it():
    host = replying(claude_headers(0.1), claude_headers(0.9))
    outer, inner = Run("outer", max_plan_percent=80), Run("inner")
    with outer, outer.iteration(), inner, inner.iteration():
        work(host)
    assert notes(host) == [False, False, True]
    assert outer.result.stop_reason == inner.result.stop_reason == "max_plan_percent"
    assert [metrics(run)["plan_usd"] for run in run_dirs()] == pytest.approx([0.45, 0.45])


@pytest.mark.parametrize("figure", [None, "nan", "inf", "-1", "", "most"])
def test_a_first_reply_with_no_figure_gives_one_warning(figure, caplog):
    host = replying({} if figure is None else {"x-codex-primary-used-percent": figure})
    with Run(max_plan_percent=80) as run, run.iteration():
        for _ in range(2):
            assert send(host).status_code == 200
            assert caplog.text.count("max_plan_percent cannot") == 1


def test_a_limit_that_cannot_hold_is_never_silent(caplog):
    with pytest.raises(ConfigError, match="at most 100"):
        Run(max_plan_percent=101)
    done = cli("run", "--max-plan-percent=80", "--no-proxy", "true")
    assert done.returncode == 2 and "needs the proxy" in done.stderr
    with Run(max_plan_percent=80) as run, run.iteration() as iteration:
        iteration.record(model=SONNET, output_tokens=1)
    assert "max_plan_percent cannot" in caplog.text


def test_the_share_is_a_gauge(collector, monkeypatch):
    for name, value in collector.env.items():
        monkeypatch.setenv(name, value)
    with Run() as run, run.iteration():
        send(replying(chatgpt_headers(42)), CHATGPT, ACCOUNT)
    points = [each for each in collector.points if each["name"] == "fullsend.plan.utilization"]
    read = {each["attributes"]["fullsend.plan.window"]: each["asDouble"] for each in points}
    assert read == {"5h": 0.42}

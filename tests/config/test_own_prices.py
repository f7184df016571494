"""The user's own prices: which entry applies, and that it does wherever money is counted."""

import json
import pickle
import re
import time
from datetime import datetime, timedelta
from pathlib import Path

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider

from fullsend_otel import Run, UsageSpanProcessor
from fullsend_otel._config.prices import _day_of_list, read_prices

from support import cli, events, metrics, python, run_dirs
from support.agents import read, stand_in
from support.gate import CHAT, SONNET, Host, ask, capped
from support.scripted_host import REPLY_USD, scripted_host

# What `reply` costs by the list.
GPT_41, GPT_55, GPT_55_LONG = 0.28, 0.8, 4.45
FIFTH_OFF = {"input": 4, "output": 24}
LOCAL = "http://localhost:11434/v1/chat/completions"


def reply(model, prompt=100_000, **more):
    usage = {"prompt_tokens": prompt, "completion_tokens": 10_000, **more.pop("usage", {})}
    choice = {"message": {"content": "ok"}, "finish_reason": "stop"}
    return {"id": "r1", "model": model, "choices": [choice], "usage": usage, **more}


def recorded(prices, response, **arguments):
    with Run(prices=prices) as run, run.iteration() as iteration:
        iteration.record(response, **arguments)
    return run.result.spend_usd


def sent(prices, asked, response, url=CHAT, **more):
    with capped(100, prices=prices) as run:
        Host(response).send(url, ask(model=asked, **more))
    return run.result.spend_usd


@pytest.mark.parametrize("entry", [FIFTH_OFF, {"multiplier": 0.8}])
@pytest.mark.parametrize(
    "response",
    [
        reply("gpt-5.5"),
        reply("gpt-5.5", 400_000),
        reply("gpt-5.5", 400_000, usage={"prompt_tokens_details": {"cached_tokens": 300_000}}),
        reply("gpt-5.5", service_tier="priority"),
        reply("gpt-5.5", 400_000, service_tier="flex"),
    ],
)
def test_a_discount_keeps_the_lists_tiers(entry, response, caplog):
    assert recorded({"gpt-5.5": entry}, response) == pytest.approx(0.8 * recorded(None, response))
    assert not caplog.text


def test_each_kind_of_token_keeps_its_own_proportion():
    prices = {"gpt-5.5": {"input": 1, "output": 100}}
    assert recorded(prices, reply("gpt-5.5", 400_000)) == pytest.approx(0.4 * 2 + 1 * 1.5)


def test_a_multiplier_applies_to_fees():
    usage = {"input_tokens": 10**5, "server_tool_use": {"web_search_requests": 3}}
    response = {"model": SONNET, "usage": {"output_tokens": 0, **usage}}
    assert recorded({"*": {"multiplier": 0.5}}, response) == pytest.approx(0.165)


@pytest.mark.parametrize(
    ("prices", "usd"),
    [
        ({"eu": {"input": 2.42, "output": 9.68}}, 0.3388),
        ({"eu": {"input": 1, "output": 0}, "gpt-4.1": FIFTH_OFF}, 0.1),
        ({"eu": {"multiplier": 1.1}}, 1.1 * GPT_41),
        ({"eu": {"multiplier": 2}, "gpt-4.1": {"input": 1, "output": 0}}, 0.2),
        ({"eu": {"like": "gpt-5.5"}, "gpt-4.1": {"input": 1, "output": 0}}, GPT_55),
        ({"eu": {"like": "gpt-5.5"}, "gpt-5.5": FIFTH_OFF}, 0.8 * GPT_55),
        ({"eu": {"like": "gpt-5.5"}, "gpt-5*": {"multiplier": 0.5}}, 0.5 * GPT_55),
        ({"eu": {"like": "gpt-5.5"}, "*": {"like": "gpt-4o"}}, GPT_55),
        ({"eu": {"like": "us"}, "us": {"like": "GPT-5.5", "multiplier": 2}}, 2 * GPT_55),
        ({"e*": {"like": "gpt-5.5"}}, GPT_55),
        ({"*": {"multiplier": 0.5}, "gpt-*": {"multiplier": 2}}, 2 * GPT_41),
        ({"*": {"multiplier": 0.5}, "eu": {"input": 1, "output": 0}}, 0.1),
        ({"*": {"multiplier": 0.5}, "https://model.test": {"multiplier": 2}}, 2 * GPT_41),
        ({"eu": {"multiplier": 0.5}, "https://*.test": {"multiplier": 2}}, 0.5 * GPT_41),
        ({"eu": {"like": "gpt-5.5"}, "https://*.test": {"multiplier": 2}}, 2 * GPT_55),
        ({"eu": FIFTH_OFF, "https://model.test": {"multiplier": 0}}, 0),
        ({"claude-*": {"multiplier": 0}, "e[u]*": {"multiplier": 0}}, GPT_41),
    ],
)
def test_which_entry_prices_a_deployment(prices, usd):
    assert sent(prices, "eu", reply("gpt-4.1-2025-04-14")) == pytest.approx(usd)


def test_a_deployments_price_keeps_the_tiers_of_the_model_that_answered():
    response, prices = reply("gpt-5.5", 400_000), {"eu": FIFTH_OFF}
    assert sent(prices, "eu", response) == pytest.approx(0.8 * GPT_55_LONG)
    assert recorded(prices, response, model="eu") == pytest.approx(0.8 * GPT_55_LONG)


def test_a_fallback_that_the_request_names_has_its_own_price():
    prices = {"cheap": {"input": 0, "output": 0}}
    assert sent(prices, "cheap", reply("gpt-5.5"), models=["gpt-5.5"]) == pytest.approx(GPT_55)


@pytest.mark.parametrize(
    ("key", "is_free"),
    [
        ("http://localhost:11434", True),
        ("HTTP://127.0.0.1:11434/v1/", True),
        ("http://me:word@localhost:11434?key=1", True),
        ("http://localhost:4000", False),
        ("http://localhost", False),
        ("http://localhost:11434/v", False),
        ("http://localhost.test:11434", False),
    ],
)
def test_a_hosts_entry_applies_to_its_port_and_path_alone(key, is_free):
    usd = sent({key: {"multiplier": 0}}, "gpt-5.5", reply("gpt-5.5"), LOCAL)
    assert usd == pytest.approx(0 if is_free else GPT_55)


def test_a_free_server_is_neither_held_for_nor_warned_of(caplog):
    host, body = Host(reply("qwen-ours")), ask(model="qwen-ours")
    with capped(0.001, prices={"http://localhost:11434": {"multiplier": 0}}) as run:
        assert [host.send(LOCAL, body).status_code for _ in range(3)] == [200] * 3
    assert host.bodies == [body] * 3
    assert run.result.spend_usd == 0 and run.result.cost_source != "unknown"
    assert "price" not in "".join(r.message for r in caplog.records if r.levelname == "WARNING")


def test_with_no_address_the_models_name_tells_the_host():
    prices = {"https://api.openai.com/v1": {"multiplier": 0.5}}
    assert recorded(prices, reply("gpt-5.5")) == pytest.approx(0.5 * GPT_55)
    assert recorded(prices, reply(SONNET)) == pytest.approx(0.45)


@pytest.mark.parametrize("key", ["eu", "*", "https://model.test"])
def test_a_premium_is_held(key):
    host = Host(reply(SONNET, 10))
    with capped(1, prices={key: {"like": SONNET, "multiplier": 2}}, wrap_up=False):
        host.send(CHAT, ask(model="eu"))
    assert 33_000 < host.bodies[0]["max_tokens"] <= 33_333


@pytest.mark.parametrize("inner", [False, True])
def test_a_source_that_does_not_know_the_host_does_not_undo_its_price(inner):
    with Run(prices={"https://model.test": {"multiplier": 0.5}}) as run, run.iteration() as outer:
        response = Host(reply("gpt-5.5")).send(CHAT, ask(model="gpt-5.5")).json()
        if inner:
            with Run() as other, other.iteration() as iteration:
                iteration.record(response)
        else:
            outer.record(response)
    assert run.result.spend_usd == pytest.approx(0.5 * GPT_55)


@pytest.mark.parametrize(
    ("key", "where"),
    [
        ("eu", {}),
        ("http://localhost:8000/v1", {"server.address": "127.0.0.1", "server.port": 8000}),
        ("http://localhost:8000", {"gen_ai.openai.api_base": "http://localhost:8000/v1/"}),
    ],
)
def test_a_frameworks_span_is_priced_by_its_name_and_host(key, where):
    provider = TracerProvider()
    provider.add_span_processor(UsageSpanProcessor())
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "eu",
        "gen_ai.response.model": "gpt-5.5",
        "gen_ai.usage.input_tokens": 100_000,
    }
    with Run(prices={key: {"multiplier": 0.5}}) as run, run.iteration():
        provider.get_tracer("framework").start_span("chat", attributes=attributes | where).end()
    assert run.result.spend_usd == pytest.approx(0.25)


@pytest.mark.parametrize(("stated", "usd"), [(0.29, 0.1), (0.31, 0.31)])
def test_a_billed_cost_counts_at_over_three_times_the_own_price(stated, usd):
    prices, response = {"m": {"input": 1, "output": 0}}, reply("m", usage={"cost": stated})
    assert recorded(prices, response) == pytest.approx(usd)
    assert ("fullsend.cost_mismatch" in events()) == (usd == stated)
    assert sent(prices, "m", response) == pytest.approx(usd)


def test_the_cap_holds_when_a_free_model_turns_out_to_be_billed(caplog):
    def answer(request):
        output = min(9000, json.loads(request.content)["max_tokens"])
        body = reply("m", 40, id=str(len(host.requests)), usage={"completion_tokens": output})
        return httpx.Response(
            200, json=body, headers={"x-litellm-response-cost": f"{output / 4e4}"}
        )

    host = Host(answer)
    with capped(1, prices={"m": {"input": 0, "output": 0}}) as run:
        for _ in range(12):
            host.send(CHAT, ask(model="m", max_tokens=9000))
    assert 0.9 <= run.result.spend_usd <= 1
    assert "so the billed cost counts" in caplog.text


def test_what_an_agent_works_out_from_list_prices_does_not_outrank_a_free_model():
    used = {SONNET: {"inputTokens": 10**5, "costUSD": 0.3}}
    with Run(prices={"*": {"multiplier": 0}}) as run, run.iteration() as iteration:
        iteration.feed({"type": "result", "total_cost_usd": 0.3, "modelUsage": used})
    assert (run.result.spend_usd, run.result.total_cost_usd) == (0, 0.3)


def test_a_billed_cost_that_two_sources_tell_of_is_warned_of_once(caplog):
    with Run(prices={"m": {"multiplier": 0}}) as run, run.iteration() as iteration:
        iteration.record(Host(reply("m", usage={"cost": 2})).send(CHAT, ask(model="m")).json())
    assert run.result.spend_usd == 2 and "was billed $2.00 " in caplog.text


CLAUDE = [
    {"type": "system", "subtype": "init", "model": "eu", "session_id": "s"},
    {
        "type": "assistant",
        "session_id": "s",
        "message": {"id": "m1", "model": SONNET, "usage": {"input_tokens": 10**5}},
    },
    {"type": "result", "total_cost_usd": 0.5, "modelUsage": {"eu": {"inputTokens": 10**5}}},
]
PI = {
    "role": "assistant",
    "stopReason": "stop",
    "model": "eu",
    "responseModel": SONNET,
    "usage": {"input": 10**5},
}


@pytest.mark.parametrize(
    ("runtime", "output"),
    [("claude", CLAUDE[:2]), ("claude", CLAUDE), ("pi", [{"type": "message_end", "message": PI}])],
)
def test_an_agents_output_is_priced_by_the_name_that_it_asked_for(runtime, output):
    result = read(output, runtime=runtime, prices={"eu": {"multiplier": 2}})
    assert result.spend_usd == pytest.approx(0.6)


RECORD = """
from fullsend_otel import Run
with Run("inner", output_dir=False, prices=%r) as run, run.iteration() as iteration:
    iteration.record(model="gpt-5.5", input_tokens=100_000)
"""


@pytest.mark.parametrize(("own", "usd"), [(None, 0.25), ({"*": {"multiplier": 2}}, 1)])
def test_a_run_in_another_process_has_the_outer_prices_unless_it_has_its_own(own, usd):
    Path("prices.yaml").write_text('"*": {multiplier: 0.5}')
    assert (
        cli("run", "--no-proxy", "--prices", "prices.yaml", *python(RECORD % own)).returncode == 0
    )
    assert metrics()["spend_usd"] == pytest.approx(usd)


def test_prices_that_have_been_used_can_go_to_a_worker():
    prices = read_prices({"*": {"multiplier": 0.5}})
    assert prices.find("gpt-5.5").base == pickle.loads(pickle.dumps(prices)).find("gpt-5.5").base


def test_a_resumed_run_and_the_report_have_the_same_prices():
    Path("prices.yaml").write_text(f"ours: {{like: {SONNET}, multiplier: 2}}")
    result = {"type": "result", "total_cost_usd": 9, "modelUsage": {"ours": {"inputTokens": 10**5}}}
    flags = "--soft-cap --no-proxy --max-cost-usd 0.5 --max-iterations 9 --validate false"
    cli("run", *flags.split(), "--prices", "prices.yaml", "echo", json.dumps(result))
    cli("resume", "--usd", 0.5)
    assert [metrics(each)["spend_usd"] for each in run_dirs()] == pytest.approx([0.6, 0.6])
    report = json.loads(cli("report", "--format=json").stdout)
    assert report["totals"]["spend_usd"] == pytest.approx(1.2)


@pytest.mark.proxy
def test_a_hosts_price_applies_through_the_proxy():
    agent = f"""
from urllib.request import Request, urlopen
url, body = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", {json.dumps(ask()).encode()!r}
urlopen(Request(url, body, {{"x-case": "whole", "content-type": "application/json"}})).read()
"""
    with scripted_host() as host:
        url = f"http://127.0.0.1:{host.server_port}"
        Path("prices.yaml").write_text(f"{url}: {{multiplier: 3}}")
        cli("run", "--prices", "prices.yaml", *python(agent), env={"ANTHROPIC_BASE_URL": url})
    assert metrics()["spend_usd"] == pytest.approx(3 * REPLY_USD)


@pytest.mark.parametrize(
    ("flags", "said"),
    [([], "through a local proxy"), (["--no-proxy"], "price of http://localhost:1 is not used")],
)
def test_a_hosts_price_needs_the_proxy(flags, said):
    Path("prices.yaml").write_text("http://localhost:1: {multiplier: 0}")
    agent = [stand_in("codex", "true"), "exec", "--json", "go"]
    assert said in cli("run", *flags, "--prices", "prices.yaml", "--", *agent).stderr


@pytest.mark.parametrize(
    ("line", "model", "flag"),
    [
        ('"*": {multiplier: 0.5}', "sonnet", " --max-budget-usd 2"),
        (f"{SONNET}: {{multiplier: 2}}", SONNET, " --max-budget-usd 0.5"),
        (f"{SONNET}: {{multiplier: 0.5}}", "opus", " --max-budget-usd 1"),
        ('"*": {multiplier: 0.5}', "unlisted", " --max-budget-usd 1"),
        ("ours: {input: 0, output: 0}", "ours", ""),
    ],
)
def test_claudes_own_budget_is_given_in_list_prices(line, model, flag):
    Path("prices.yaml").write_text(line)
    flags = "--max-cost-usd 1 --no-proxy --prices prices.yaml --"
    cli("run", *flags.split(), stand_in("claude", "true"), "--model", model)
    assert Path("argv").read_text() == f"--model {model}{flag}\n"


@pytest.mark.parametrize("model", ["acme-1", "@cf/acme: large", "acme[1m]"])
def test_the_warning_gives_a_line_that_works(model, caplog):
    sent(None, model, reply(model))
    line = re.search("the line `(.*?)`", caplog.text)[1]
    Path("prices.yaml").write_text(line.replace(": N", ": 1"))
    assert sent("prices.yaml", model, reply(model)) == pytest.approx(0.11)


@pytest.mark.parametrize(("days", "is_old"), [(25, False), (35, True)])
def test_the_warning_says_to_upgrade_an_old_list(days, is_old, caplog, monkeypatch):
    then = datetime.fromisoformat(_day_of_list()) + timedelta(days=days)
    monkeypatch.setattr(time, "time", then.timestamp)
    sent(None, "acme-1", reply("acme-1"))
    assert ("upgrade genai-prices" in caplog.text) == is_old

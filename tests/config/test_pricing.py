import json
import random
from pathlib import Path

import pytest
from genai_prices import Usage, calc_price

from fullsend_otel import ConfigError, Run

from support import RECORDINGS, cli, events, metrics, spans


def price(model, prices=None, **tokens):
    with Run("test", prices=prices, output_dir=False) as run, run.iteration() as iteration:
        iteration.record(model=model, **tokens)
    return None if run.result.cost_source == "unknown" else run.result.spend_usd


@pytest.mark.parametrize(
    "model",
    [
        "claude-sonnet-4-5",
        "claude-haiku-5-5",
        "gpt-5.5",
        "gpt-4o",
        "gemini-3.1-pro-preview",
    ],
)
def test_our_arithmetic_equals_the_price_lists_own(model):
    rng = random.Random(3)
    for _ in range(50):
        uncached, output, read, short, long = (rng.choice([0, 1, 999, 100_000]) for _ in range(5))
        usage = Usage(
            input_tokens=uncached + read + short + long,
            output_tokens=output + 1,
            cache_read_tokens=read,
            cache_write_tokens=short + long,
            cache_write_1h_tokens=long,
        )
        ours = price(
            model,
            input_tokens=uncached,
            output_tokens=output + 1,
            cache_read_tokens=read,
            cache_write_tokens=short + long,
            cache_write_1h_tokens=long,
        )
        assert ours == pytest.approx(float(calc_price(usage, model).total_price))


def test_requests_are_priced_apart_and_a_sum_pays_no_long_context_rate():
    with Run("test") as run, run.iteration() as iteration:
        for _ in range(3):
            iteration.record(model="gpt-5.5", input_tokens=100_000)
    assert run.result.spend_usd == price("gpt-5.5", input_tokens=300_000, turns=3) == 1.5
    assert price("gpt-5.5", input_tokens=300_000) == 3


@pytest.mark.parametrize(
    "model",
    [
        "anthropic/claude-sonnet-4-6",
        "gateway/claude-sonnet-4-6",
        "global.anthropic.claude-sonnet-4-6",
    ],
)
def test_a_providers_spelling_of_a_model(model):
    assert price(model, input_tokens=10**5) == pytest.approx(0.3)


def test_own_prices_add_and_override():
    Path("prices.yaml").write_bytes(
        b"\xef\xbb\xbfmy-local-model: {input: 0, output: 0}\r\n\r\n"
        b"claude-haiku-4-5: {input: 5e-1, output: 2, cache_read: 0.25}\r\n"
    )
    tokens = {"input_tokens": 10**6, "cache_read_tokens": 10**6, "cache_write_tokens": 10**6}
    assert price("claude-haiku-4-5-20251001", "prices.yaml", **tokens) == 0.5 + 0.25 + 0.625
    assert price("my-local-model", **tokens) is None
    assert price("my-local-model", "prices.yaml", **tokens) == 0
    assert price("new", {"new": {"input": 1, "output": 2}}, output_tokens=10**6) == 2


def test_a_quoted_number_is_a_number():
    Path("prices.yaml").write_text("""m: {input: "2.5", output: '010', multiplier: "2"}""")
    for prices in ("prices.yaml", {"m": {"input": "2.5", "output": "10", "multiplier": "2"}}):
        assert price("m", prices, input_tokens=10**6, output_tokens=10**6) == 25


@pytest.mark.parametrize(
    "content", ['{\n\t"*": {\n\t\t"multiplier": 2\n\t}\n}', "\u201c*\u201d: {multiplier: 2}"]
)
def test_a_price_file_as_an_editor_saves_it(content):
    Path("prices").write_text(content, encoding="utf-8-sig")
    assert price("gpt-5.5", "prices", input_tokens=10**5) == pytest.approx(1)


def test_prices_per_token_are_warned_of(caplog):
    Run("test", prices={"m": {"input": 4e-6, "output": 24e-6}})
    assert "m looks priced per token" in caplog.text


def test_own_prices_may_name_a_provider():
    prices = {"cheap/m": {"input": 1, "output": 1}, "dear/m": {"input": 3, "output": 3}}
    found = [price(model, prices, input_tokens=10**6) for model in ("cheap/m", "m", "other/m")]
    assert found == [1, 3, None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("m: {input: 1}", "m needs input and output"),
        ("m: {input: -1, output: 1}", "m.input must be finite and not negative"),
        ("m: {input: $1, output: 1}", "m.input must be a plain number"),
        ("m: {input: 1, output: 1, cache_reed: 1}", "did you mean cache_read"),
        ('m: {input: "1,5", output: 1}', "m.input must be a plain number"),
        ("m: {input: 2,5, output: 1}", "with a point and no comma"),
        ("m: {input: 1, output: 1, cached_input: 1}", "did you mean cache_read"),
        ("m: {input: 1, output: 1, cache_creation: 1}", "did you mean cache_write[?]"),
        ("m: {discount: 0.2}", "did you mean multiplier"),
        ("m: {like: gpt-4o, input: 1}", "m needs input and output"),
        ("m: {}", "m needs input and output"),
        ("m: {multiplier: -1}", "m.multiplier must be finite and not negative"),
        ("m: {like: }", "m.like must be the name of a model"),
        ("m: {like: acme-1}", "m is like acme-1, which has no known price"),
        ("a: {like: b}\nb: {like: a}", "a is like b, which has no known price"),
        ("m: {multiplier: 1}\nM: {multiplier: 2}", "M is given twice"),
        ("*: {multiplier: 0.8}", "in quotes"),
        ("localhost:11434: {multiplier: 0}", "looks like a host"),
        ("http://me:SECRET@host:port: {multiplier: 0}", ": http://host:port is no URL"),
        ("m: {input:1, output:2}", "put a space after the colon"),
        ("m: 5", "m must be a mapping"),
        ("", "names no model"),
    ],
)
def test_a_bad_price_file_is_an_error(content, cause):
    Path("prices.yaml").write_text(content)
    with pytest.raises(ConfigError, match=f"prices.yaml.*{cause}"):
        Run("test", prices="prices.yaml")


@pytest.mark.parametrize(("cost", "fires"), [(3.67, True), (0.08, False), (0.001, False)])
def test_an_over_reporting_runtime_is_noticed(cost, fires):
    counts = {
        "inputTokens": 18,
        "outputTokens": 2435,
        "cacheCreationInputTokens": 13_560,
        "cacheReadInputTokens": 69_460,
    }
    result = {"type": "result", "total_cost_usd": cost, "modelUsage": {"claude-haiku-4-5": counts}}
    cli("run", "echo", json.dumps(result))
    assert (events() == ["fullsend.cost_mismatch"]) == fires
    assert metrics()["spend_usd"] == cost


@pytest.mark.parametrize(
    ("ours", "agents", "model"),
    [
        ([], ["-m", "gpt-5.5"], "gpt-5.5"),
        (["--model", "gpt-4o"], ["--model=gpt-5.5"], "gpt-5.5"),
        (["--model", "gpt-4o"], ["python3", "-m", "agent"], "gpt-4o"),
        (["--model", "gpt-4o"], ["docker", "run", "-m", "4g"], "gpt-4o"),
    ],
)
def test_where_the_model_comes_from(ours, agents, model):
    cli("run", *ours, "sh", "-c", 'cat "$0"', RECORDINGS / "codex/success.jsonl", *agents)
    assert metrics()["model"] == model
    assert metrics()["cost_source"] == "estimated"
    assert "fullsend.cost_usd" not in spans(name="agent")[0]["attributes"]


def recorded(response, **arguments):
    with Run("test", output_dir=False) as run, run.iteration() as iteration:
        iteration.record(response, **arguments)
    return run.result


def chat(model, **more):
    usage = {"prompt_tokens": 100_000, "completion_tokens": 10_000, **more.pop("usage", {})}
    return {"model": model, "usage": usage, **more}


def message(model="claude-sonnet-4-6", **usage):
    return {"model": model, "usage": {"input_tokens": 100_000, "output_tokens": 10_000, **usage}}


@pytest.mark.parametrize(
    ("response", "usd"),
    [
        (chat("gpt-5.5", service_tier="default"), 0.8),
        (chat("gpt-5.5", service_tier="priority"), 2.0),
        (chat("gpt-5.5", service_tier="flex"), 0.4),
        (message(service_tier="standard"), 0.45),
        (message(service_tier="batch"), 0.225),
        (message(server_tool_use={"web_search_requests": 3}), 0.48),
    ],
)
def test_the_tier_and_hosted_tools_change_the_price(response, usd, caplog):
    assert recorded(response).spend_usd == pytest.approx(usd)
    assert not caplog.text


def test_a_tier_that_the_list_lacks_gets_the_standard_price_and_a_warning(caplog):
    assert recorded(chat("gpt-5.5", service_tier="express")).spend_usd == pytest.approx(0.8)
    assert "no price is known for gpt-5.5 at the express tier" in caplog.text


@pytest.mark.parametrize(
    ("model", "listed_as", "provider"),
    [
        ("us.anthropic.claude-sonnet-4-6", "us.anthropic.claude-sonnet-4-6", "aws"),
        ("us.amazon.nova-pro-v1:0", "us.amazon.nova-pro-v1:0", "aws"),
        ("claude-sonnet-4-5@20250929", "claude-sonnet-4-5@20250929", "google"),
        ("azure/gpt-4o", "gpt-4o", "azure"),
        ("anthropic/claude-opus-4.6-fast", "anthropic/claude-opus-4.6-fast", "openrouter"),
        ("openrouter/deepseek/deepseek-chat", "deepseek/deepseek-chat", "openrouter"),
    ],
)
def test_a_providers_name_for_a_model_gets_that_providers_price(model, listed_as, provider):
    listed = calc_price(Usage(input_tokens=10**5), listed_as, provider_id=provider)
    assert price(model, input_tokens=10**5) == pytest.approx(float(listed.total_price))


def test_work_that_anthropic_lists_only_under_iterations_counts():
    parts = [
        {"type": "compaction", "input_tokens": 180_000, "output_tokens": 2000},
        {"type": "advisor_message", "model": "claude-haiku-4-5", "input_tokens": 50_000},
        {"type": "message", "input_tokens": 100_000, "output_tokens": 10_000},
    ]
    result = recorded(message(iterations=parts))
    assert result.spend_usd == pytest.approx(0.45 + 0.57 + 0.05)
    assert result.spent["turns"] == 1


@pytest.mark.parametrize(
    "usage",
    [
        {"cache_creation_input_tokens": 40_000},
        {"prompt_tokens_details": {"cache_write_tokens": 40_000}},
        {"prompt_tokens_details": {"cache_creation_tokens": 40_000}},
    ],
)
def test_a_gateways_name_for_cache_writes(usage):
    result = recorded(chat("claude-sonnet-4-6", usage=usage))
    assert result.spend_usd == pytest.approx(0.18 + 0.15 + 0.15)


@pytest.mark.parametrize(
    ("usage", "usd"),
    [
        ({"cost": 0.5, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0.02, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.4}}, 0.42),
        ({"cost": 0.02, "is_byok": True}, 0.45),
    ],
)
def test_openrouters_cost_includes_the_upstreams_bill(usage, usd):
    result = recorded(chat("anthropic/claude-sonnet-4.6", usage=usage))
    assert result.spend_usd == pytest.approx(usd)


def test_a_cost_that_claude_code_guessed_does_not_outrank_own_prices():
    used = {"inputTokens": 10**6, "costUSD": 5, "costBasis": "unknown"}
    with Run(prices={"ours": {"input": 1, "output": 1}}) as run, run.iteration() as iteration:
        iteration.feed({"type": "result", "total_cost_usd": 5, "modelUsage": {"ours": used}})
    assert run.result.spend_usd == pytest.approx(1)
    assert run.result.total_cost_usd == 5


@pytest.mark.parametrize(("rate", "spend"), [(2.4, 0.24), (3.6, 0.36)])
@pytest.mark.parametrize("source", ["output", "record"])
def test_own_prices_set_the_spend_and_leave_the_agents_word(source, rate, spend):
    model, used = "claude-sonnet-4-6", {"inputTokens": 10**5, "costUSD": 0.3}
    with Run(prices={model: {"input": rate, "output": 1}}) as run, run.iteration() as iteration:
        if source == "record":
            iteration.record(cost_usd=0.3, model=model, input_tokens=10**5)
        else:
            iteration.feed({"type": "result", "total_cost_usd": 0.3, "modelUsage": {model: used}})
    assert (run.result.spend_usd, run.result.total_cost_usd) == pytest.approx((spend, 0.3))
    report = json.loads(cli("report", "--by=model", "--format=json").stdout)
    for total in (report["totals"], *report["spend_by"]["model"]):
        assert total["spend_usd"] == pytest.approx(spend)


def test_an_own_price_that_is_far_from_the_reported_cost_is_warned_of():
    with Run(prices={"m": {"input": 0.3, "output": 1}}) as run, run.iteration() as iteration:
        iteration.record(cost_usd=3, model="m", input_tokens=10**6)
    assert run.result.spend_usd == pytest.approx(0.3)
    assert "fullsend.cost_mismatch" in events()

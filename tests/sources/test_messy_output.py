"""Output that is repeated, quoted, torn or mixed with other text."""

import json
import random
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import cli, metrics, python, wait_for
from support.agents import read, recorded, stand_in

AGENTS = ["claude", "codex", "pi", "opencode", "gemini"]
CLAUDE = recorded("claude/success.jsonl")
DATA = {"customer": "acme", "total_cost_usd": 412.5}


def figures(*outputs):
    result = read(*outputs, model="gpt-5.5")
    return {"spend": round(result.spend_usd, 9), "source": result.cost_source, **result.spent}


def comparable(found):
    return {name: found[name] for name in ("spend", "source", "tokens", "turns", "tool_calls")}


@pytest.mark.parametrize("agent", AGENTS)
def test_any_event_that_is_printed_twice_counts_once(agent):
    lines = recorded(f"{agent}/success.jsonl")
    once = comparable(figures(lines))
    for index, line in enumerate(lines):
        assert comparable(figures(lines[: index + 1], lines[index:])) == once, line[:200]


@pytest.mark.parametrize("agent", ["claude", "opencode", "gemini"])
def test_a_whole_output_that_is_printed_again_counts_once(agent):
    lines = recorded(f"{agent}/success.jsonl")
    assert comparable(figures(lines, lines)) == comparable(figures(lines))


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(
    "form",
    [
        "Working... {}",
        "Still running the tests: {} done",
        "\x1b[2K\r\x1b]0;title\x07{}\x1b[0m",
        "2026-01-01T10:00:00Z [agent] | {}",
        '{{"type":"log","text":"torn off{}',
    ],
    ids=["progress", "words", "escapes", "timestamp", "torn line"],
)
def test_an_event_behind_a_prefix_is_read(agent, form):
    lines = recorded(f"{agent}/success.jsonl")
    assert comparable(figures(map(form.format, lines))) == comparable(figures(lines))


def test_events_with_no_line_feed_between_them_are_read():
    assert read("".join(recorded("opencode/success.jsonl"))).spend_usd == pytest.approx(0.053925)


@pytest.mark.parametrize(
    "answer",
    [
        f"I wrote this fixture:\n```json\n{json.dumps(DATA, indent=2)}\n```",
        '```\n{"total_cost_usd": 412.5}\n```',
        '~~~json\n{"type": "result", "is_error": false, "total_cost_usd": 412.5}\n~~~',
        'Here: ```json title="a.json"\n{"total_cost_usd": 412.5}\n```',
        '> {"total_cost_usd": 412.5}',
        'fixture.json:3:{"total_cost_usd": 412.5}',
        json.dumps(DATA | {"type": "result"}),
        json.dumps(DATA),
        json.dumps([DATA], indent=2),
        'The script prints {"total_cost_usd": 412.5}',
        'It gave `{"type": "result", "total_cost_usd": 412.5}` at the end.',
    ],
)
def test_json_that_an_answer_quotes_is_no_cost(answer):
    result = read(CLAUDE, answer)
    assert result.spend_usd == 0.053925
    assert result.cost_source == "reported"


def test_the_answer_of_an_agent_that_prints_only_text_is_no_cost():
    Path("answer").write_text('The file holds this.\n{"total_cost_usd": 412.5}\n')
    cli("run", stand_in("claude", "cat answer"), "-p", "task")
    assert metrics()["spend_usd"] == 0
    assert metrics()["cost_source"] == "unknown"


def test_a_programs_own_total_counts_behind_words_and_between_rules():
    assert read("~" * 9, 'Running the tests {"total_cost_usd": 2}', "~" * 9).spend_usd == 2


def test_a_result_that_comes_again_with_a_new_id_and_rounding_noise_counts_once():
    again = json.loads(CLAUDE[-1]) | {"uuid": "new", "total_cost_usd": 0.053925 - 1e-12}
    assert read(CLAUDE, again).spend_usd == 0.053925


def test_a_total_that_is_left_out_as_data_is_warned_of(caplog):
    read(CLAUDE, DATA)
    assert "looks like quoted data" in caplog.text


def test_a_fence_that_never_closes_hides_nothing():
    assert read("```python", CLAUDE).spend_usd == 0.053925
    with Run("test") as run, run.iteration() as iteration:
        iteration.feed(["```", {"total_cost_usd": 2}])
        wait_for(lambda: run.result.spend_usd == 2)


@pytest.mark.parametrize(
    ("totals", "spend"),
    [
        ([0.1 + 0.2, 0.3, 0.4], 0.4),
        ([1.2345, 1.23], 1.2345),
        ([0.5, 0.2], 0.7),
        ([0.012, 0.004], 0.016),
        ([0.5, 0, 0.5], 1),
    ],
)
def test_rounding_in_a_running_total_is_no_restart(totals, spend, caplog):
    assert read({"total_cost_usd": total} for total in totals).spend_usd == pytest.approx(spend)
    assert ("went down" in caplog.text) == (spend > max(totals))


@pytest.mark.parametrize("seed", range(20))
def test_a_torn_line_never_loses_spend_silently(seed, caplog):
    rng = random.Random(seed)
    lines = recorded(rng.choice(["opencode/success.jsonl", "pi/success.jsonl"]))
    index = rng.choice([n for n, line in enumerate(lines) if '"cost"' in line])
    cut = rng.randrange(1, len(lines[index]))
    lines[index : index + 1] = lines[index][:cut], lines[index][cut:]
    result = read(lines)
    assert result.cost_source == "unknown"
    assert len(caplog.records) == 1


def test_plain_text_that_speaks_of_usage_is_no_torn_line(caplog):
    assert read('a test printed "usage": {', {"total_cost_usd": 1}).cost_source == "reported"
    assert caplog.text == ""


def test_a_large_write_just_before_exit_is_not_cut():
    agent = """
        text = json.dumps({"type": "result", "result": "x" * 900_000, "total_cost_usd": 0.5})
        os.set_blocking(1, False)
        os.write(1, text.encode())
    """
    assert len(json.loads(cli("run", *python(agent)).stdout)["result"]) == 900_000
    assert metrics()["total_cost_usd"] == 0.5


def test_a_python_agent_need_not_flush_its_costs():
    agent = """
        for number in range(1, 100):
            print(json.dumps({"total_cost_usd": number / 2}))
            open("paid", "w").write(str(number / 2))
            time.sleep(0.5)
    """
    argv = ["run", "--hard-cap", "--max-cost-usd", 1, *python(agent)]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONUNBUFFERED", raising=False)
        assert cli(*argv).returncode == 124
    assert float(Path("paid").read_text()) < 10

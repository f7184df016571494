"""The meter alone: no clock, no files and no sockets."""

import random

import pytest

from fullsend_otel import Run
from fullsend_otel._config.prices import Prices
from fullsend_otel._core.counter import Allowance, CostEstimate, Hold, UsageCounter
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.usage import (
    HTTP,
    OUTPUT,
    PROXY,
    RECORD,
    Counts,
    DoubtfulTotal,
    Metered,
    MissingUsage,
    Price,
    Rates,
    Request,
    RunningTotal,
    Sent,
    SessionTotals,
    Tokens,
    Usage,
)

from support import RECORDINGS

SPANS, OTHER_SPANS = "spans of a", "spans of b"
# A dollar for a thousand tokens.
PRICE = Price(Rates(*[1000.0] * 5))


def new_counter(**limits):
    return UsageCounter(lambda model, billing: PRICE if model == "m" else None, Limits(**limits))


def request(usd, id="", **more):
    return Request("m", Tokens(output=round(usd * 1000)), id=id, **more)


def counted(*iterations):
    """Each iteration is a list of (source, event). Returns the meter and the last tally."""
    counter = new_counter()
    for told in iterations:
        tally = counter.open("m", 0)
        for source, event in told:
            counter.add(tally, source, [event], 0)
        counter.close(tally)
    return counter, tally


def spend(*iterations):
    return pytest.approx(counted(*iterations)[0].usage.spend_usd)


def test_a_total_covers_only_its_own_sources_events():
    assert spend([(RECORD, Request(cost_usd=1)), (OUTPUT, RunningTotal(2))]) == 3
    assert spend([(RECORD, request(3)), (OUTPUT, RunningTotal(0.01))]) == 3.01
    assert spend([(OUTPUT, request(1)), (OUTPUT, RunningTotal(1.2))]) == 1.2


def test_a_total_too_small_to_include_the_agent_adds_to_it():
    agent = (OUTPUT, SessionTotals(0.5))
    assert spend([agent, (OUTPUT, RunningTotal(0.1)), (OUTPUT, RunningTotal(0.7))]) == 1.2
    assert spend([agent, (OUTPUT, RunningTotal(0.5))]) == 0.5


def test_a_total_that_may_or_may_not_include_the_agent_gives_a_warning():
    counter = new_counter()
    (warning,) = counter.add(
        counter.open("m", 0), OUTPUT, [SessionTotals(0.5), RunningTotal(0.9)], 0
    )
    assert "taken to include" in warning


@pytest.mark.parametrize("first", [RECORD, SPANS, HTTP, PROXY, OUTPUT])
@pytest.mark.parametrize("second", [RECORD, SPANS])
def test_a_request_counts_once_over_the_whole_run(first, second):
    assert spend([(first, request(2, "a"))], [], [(second, request(2, "a"))]) == 2


def test_output_that_shows_a_request_recorded_earlier_counts_it_once():
    assert spend([(RECORD, request(2, "a"))], [(OUTPUT, request(2, "a"))]) == 2


@pytest.mark.parametrize("source", [HTTP, PROXY, OUTPUT])
def test_a_request_that_was_sent_again_is_paid_for_again(source):
    told = [(source, request(1, "same"))] * 2
    assert spend(told, told) == 4


def test_one_id_with_other_tokens_is_another_request():
    assert spend([(RECORD, request(1, "same")), (RECORD, request(2, "same"))]) == 3


def test_a_call_without_an_id_is_known_on_the_wire_by_its_size():
    wire = [(HTTP, request(1, "a")), (HTTP, request(1, "b"))]
    assert spend([*wire, *[(RECORD, request(1))] * 2, (SPANS, request(1, "rewritten"))]) == 2
    assert spend([*wire, *[(RECORD, request(1))] * 3]) == 3


def test_the_wire_is_the_account_and_the_output_gives_the_reported_cost():
    for reported in (1.5, 9):
        _, tally = counted(
            [(PROXY, request(2)), (OUTPUT, SessionTotals(reported)), (OUTPUT, MissingUsage())]
        )
        assert (tally.usage.spend_usd, tally.usage.reported_usd) == (2, reported)
        assert tally.cost_source == "estimated"
    assert spend([(PROXY, request(2)), (OUTPUT, RunningTotal(9))]) == 2


def test_tokens_that_only_the_output_shows_are_added():
    _, tally = counted([(PROXY, request(2)), (OUTPUT, request(3)), (RECORD, request(1))])
    assert tally.usage.spend_usd == 4
    assert tally.missed_by_proxy["m"].tokens.total == 1000


def test_a_request_whose_id_the_wire_lacks_is_added_though_the_wire_has_more_tokens():
    wire = [(PROXY, request(1, "a")), (PROXY, request(5, "a-tools-own"))]
    assert spend([*wire, (OUTPUT, request(1, "a")), (OUTPUT, request(2, "b"))]) == 8
    made_up = request(2, "b", id_is_made_up=True)
    assert spend([*wire, (OUTPUT, request(1, "a")), (OUTPUT, made_up)]) == 6
    assert spend([(PROXY, request(1)), (OUTPUT, request(1, "a"))]) == 1


def test_another_name_for_the_model_adds_nothing():
    report = SessionTotals(9, {"alias": (Tokens(output=2000), 9)})
    counter, _ = counted([(PROXY, request(2)), (OUTPUT, report)])
    assert counter.usage.spend_usd == 2


def test_the_total_of_an_earlier_conversation_adds_only_where_the_output_is_the_account():
    total = [
        (OUTPUT, DoubtfulTotal("")),
        (OUTPUT, SessionTotals(9, {"m": (Tokens(output=9000), 9)})),
    ]
    assert spend([(PROXY, request(2)), *total]) == 2
    assert spend([(PROXY, Metered()), *total]) == 0
    assert spend(total) == 9


def test_what_was_printed_before_the_first_request_stays():
    assert spend([(OUTPUT, RunningTotal(3)), (PROXY, Metered()), (PROXY, request(2))]) == 5


def test_a_total_that_grows_while_the_wire_is_idle_counts_up_to_that_total():
    start = [(PROXY, Metered()), (PROXY, request(1)), (OUTPUT, RunningTotal(1))]
    assert spend([*start, (OUTPUT, RunningTotal(4))]) == 4
    assert spend([*start, (PROXY, request(1)), (OUTPUT, RunningTotal(4))]) == 2
    printed_late = [*start[:2], (PROXY, request(1)), start[2], (OUTPUT, RunningTotal(2))]
    assert spend(printed_late) == 2


@pytest.mark.parametrize(("asked", "total"), [("claude-haiku-4-5", 0.9), ("claude-opus-4-6", 0.15)])
def test_another_models_tokens_hide_nothing_unless_it_answered_in_its_place(asked, total):
    counter, tokens = UsageCounter(Prices().find, Limits()), Tokens(output=30_000)
    sent = Sent("chat", "model.test", 443, asked)
    counter.add(
        tally := counter.open("", 0), PROXY, [Request("claude-haiku-4-5", tokens, sent=sent)], 0
    )
    counter.add(tally, OUTPUT, [SessionTotals(0.75, {"claude-opus-4-6": (tokens, 0.75)})], 0)
    assert counter.usage.spend_usd == pytest.approx(total)


def test_a_request_in_flight_is_not_taken_for_one_that_the_wire_missed():
    counter = new_counter()
    counter.add(tally := counter.open("m", 0), PROXY, [Metered()], 0)
    counter.holds.add(Hold())
    counter.add(tally, OUTPUT, [request(2, "a", provisional=True)], 0)
    assert counter.usage.spend_usd == 0 and not tally.missed_by_proxy


def test_with_no_dollar_limit_no_price_is_made_up():
    unlisted = (PROXY, Request("unlisted", Tokens(output=1000)))
    _, tally = counted([unlisted])
    assert (tally.usage.spend_usd, tally.cost_source) == (0, "unknown")
    _, tally = counted([unlisted, (OUTPUT, RunningTotal(0.01))])
    assert (tally.usage.spend_usd, tally.cost_source) == (0.01, "reported")


def test_unseen_spend_makes_a_lower_bound():
    _, tally = counted([(PROXY, request(2)), (PROXY, MissingUsage("it was dropped"))])
    assert tally.cost_source == "unknown"
    assert tally.missing_usage == "it was dropped"


def test_sources_that_only_watch_tool_calls_do_not_add_up():
    told = [(source, Counts(tool_calls=2)) for source in (RECORD, OUTPUT, SPANS, HTTP)]
    assert counted(told)[0].usage.tool_calls == 4


def estimate(least, most=0, **more):
    """For a request with no input, whose output costs a dollar for a thousand tokens."""
    return CostEstimate(Usage(), 0.001, 1, least, most or least, most or least, **more)


def take(counter, estimate):
    output = counter.allow(estimate).output
    counter.holds.add(Hold(estimate.usage(output)))
    return output


def test_holds_wait_for_each_other_and_are_refused_only_by_spend():
    counter = new_counter(max_cost_usd=1, hard_cap=True)
    take(counter, estimate(600))
    assert counter.allow(estimate(600)) is None
    counter.holds.clear()
    counter.add(counter.open("m", 0), PROXY, [request(0.5)], 0)
    assert counter.remaining().usd == 0.5
    assert counter.allow(estimate(600)).reason == "max_cost_usd"
    assert counter.allow(estimate(500)) == Allowance(500)
    assert counter.allow(estimate(100, 900)).if_cut.reason == "max_cost_usd"


def test_only_a_hard_cap_or_a_shared_budget_refuses_a_request():
    assert new_counter(max_cost_usd=1, max_tokens=9).allow(estimate(5000)) == Allowance(5000)
    assert new_counter(shared_budget=1).allow(estimate(5000)).reason == "shared_budget"
    assert new_counter(max_tokens=9, hard_cap=True).allow(estimate(5000)).reason == "max_tokens"


def test_requests_with_no_limit_get_shares_and_then_wait():
    counter = new_counter(max_cost_usd=100, hard_cap=True)
    open_ended = estimate(100, 128_000, least_share=4096, open_ended=True)
    assert counter.allow(open_ended).if_cut is None
    assert [take(counter, open_ended) for _ in range(4)] == [50_000, 25_000, 12_500, 10_000]
    assert counter.allow(open_ended) is None


def test_nobody_waits_for_an_abandoned_request_who_can_do_with_less():
    counter, greedy = (
        new_counter(max_cost_usd=100, hard_cap=True),
        estimate(100, 60_000, least_share=4096),
    )
    take(counter, greedy)
    assert counter.allow(greedy) is None and counter.remaining_usd() == 100
    next(iter(counter.holds)).abandoned = True
    assert counter.allow(greedy) == Allowance(20_000) and counter.remaining_usd() == 40


def test_what_is_kept_counts_against_the_limits_but_is_no_spend():
    counter = new_counter(max_cost_usd=1, hard_cap=True)
    take(counter, estimate(750))
    counter.leave_holds_unconfirmed()
    assert counter.usage.spend_usd == 0 and counter.remaining_usd() == 0.25
    assert "$0.75 stays reserved" in counter.allow(estimate(300)).detail


def random_sources(rng):
    """Each source's events in its own order, for requests that several of them may have seen."""
    sources = {name: [] for name in (OUTPUT, PROXY, HTTP, RECORD, SPANS, OTHER_SPANS)}
    for number in range(rng.randint(1, 12)):
        usd = rng.randint(1, 99) + number / 100
        sent_by = rng.choice([(OUTPUT, PROXY), (HTTP,)])
        for name in (*sent_by, RECORD, SPANS, OTHER_SPANS):
            if rng.random() < 0.5:
                cost = rng.choice([None, usd, usd * 1.1]) if name == RECORD else None
                provisional = name == OUTPUT and rng.random() < 0.5
                event = request(usd, f"r{number}", cost_usd=cost, provisional=provisional)
                sources[name].append(event)
        if rng.random() < 0.2:
            sources[OUTPUT].append(
                rng.choice([SessionTotals(usd, batches=[""]), RunningTotal(usd)])
            )
        if rng.random() < 0.2:
            sources[RECORD].append(Request(cost_usd=usd))
    return sources


def interleaved(rng, sources):
    order = [name for name, events in sources.items() for _ in events]
    rng.shuffle(order)
    remaining = {name: iter(events) for name, events in sources.items()}
    return [(name, next(remaining[name])) for name in order]


@pytest.mark.parametrize("seed", range(4))
def test_the_order_in_which_sources_report_changes_no_total(seed):
    rng = random.Random(seed)
    for _ in range(100):
        sources = random_sources(rng)
        one, other = (counted(interleaved(rng, sources))[0].usage for _ in range(2))
        assert one.spend_usd == pytest.approx(other.spend_usd)
        assert one.reported_usd == pytest.approx(other.reported_usd)
        assert one.tokens == other.tokens


@pytest.mark.parametrize("seed", range(4))
def test_no_source_lowers_what_another_counted(seed):
    rng = random.Random(seed)
    for _ in range(100):
        told = interleaved(rng, random_sources(rng))
        so_far = told[: rng.randint(0, len(told))]
        counter, tally = counted(so_far)
        assert sum(share.spend_usd for share in tally.models.values()) == spend(so_far)
        # Beside the wire, a higher price in the output adds nothing.
        for source in {name for name, _ in so_far} - ({OUTPUT} if tally.is_proxied else set()):
            alone = counted([pair for pair in so_far if pair[0] == source])[0]
            assert counter.usage.spend_usd >= alone.usage.spend_usd - 1e-9


@pytest.mark.parametrize(
    "later",
    ['{"total_cost_usd": 0.', (RECORDINGS / "claude/sigkill.jsonl").read_text()],
    ids=["torn", "killed"],
)
def test_a_running_total_does_not_hide_spend_that_is_missed_after_it(later):
    with Run() as run, run.iteration() as iteration:
        iteration.feed('{"total_cost_usd": 0.2}')
        iteration.feed(later)
    assert run.result.cost_source == "unknown"

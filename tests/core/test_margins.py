"""Each of the meter's margins, from both sides. The figures are written out on purpose."""

import pytest

from fullsend_otel import Run
from fullsend_otel._core.counter import CostEstimate, Hold, UsageCounter
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.usage import (
    INNER_RUN,
    OUTPUT,
    PROXY,
    InnerUsage,
    Metered,
    Price,
    Rates,
    Request,
    RunningTotal,
    SessionTotals,
    Tokens,
    Usage,
)

# A dollar for a thousand tokens.
PRICE = Price(Rates(*[1000.0] * 5))
# Three ways to hear of three dollars.
ESTIMATED = OUTPUT, Request("m", Tokens(output=3000))
REPORTED = OUTPUT, SessionTotals(3)
INNER = INNER_RUN, InnerUsage({"m": Usage(reported_usd=3)}, may_be_in_a_total=True)


def new_counter(**limits):
    return UsageCounter(
        lambda model, _: PRICE if model == "m" else None, Limits(hard_cap=True, **limits)
    )


def counted(*told):
    """The spend and the warnings, after each (source, event)."""
    counter = new_counter(max_cost_usd=1000)
    tally = counter.open("m", 0)
    warnings = [text for source, event in told for text in counter.add(tally, source, [event], 0)]
    return counter.usage.spend_usd, warnings


def spend(*told):
    return pytest.approx(counted(*told)[0])


def total(usd):
    return OUTPUT, RunningTotal(usd)


@pytest.mark.parametrize(("printed", "usd"), [(1.001, 1.001), (0.999, 3.999)])
def test_a_total_covers_an_estimate_if_it_is_a_third_of_it(printed, usd):
    assert spend(ESTIMATED, total(printed)) == usd


@pytest.mark.parametrize("cost", [REPORTED, INNER], ids=["the agent's", "an inner run's"])
@pytest.mark.parametrize(("printed", "usd"), [(2.9951, 3), (2.9949, 5.9949)])
def test_a_total_covers_a_reported_cost_if_it_is_at_most_half_a_cent_short(cost, printed, usd):
    assert spend(cost, total(printed)) == usd


@pytest.mark.parametrize("cost", [REPORTED, INNER], ids=["the agent's", "an inner run's"])
@pytest.mark.parametrize(("printed", "warns"), [(3.0049, False), (3.0051, True)])
def test_a_total_more_than_half_a_cent_above_a_reported_cost_is_in_doubt(cost, printed, warns):
    _, warnings = counted(cost, total(printed))
    assert any("taken to include" in text for text in warnings) == warns


@pytest.mark.parametrize(("printed", "usd"), [(3.0049, 3), (3.0051, 3.0051)])
def test_a_total_that_grows_by_over_half_a_cent_on_an_idle_wire_shows_missed_spend(printed, usd):
    wire = (PROXY, Metered()), (PROXY, Request("m", Tokens(output=3000)))
    assert spend(*wire, total(3), total(printed)) == usd


@pytest.mark.parametrize(("requests", "usd"), [(32, 32), (33, 34)])
def test_the_last_32_requests_of_the_output_can_be_revised(requests, usd):
    dollar = Tokens(output=1000)
    told = [(OUTPUT, Request("m", dollar, id=f"r{n}", provisional=True)) for n in range(requests)]
    assert spend(*told, told[0]) == usd


@pytest.mark.parametrize("limit", [{"max_cost_usd": 100}, {"max_tokens": 100_000}], ids=str)
@pytest.mark.parametrize(
    ("held", "share"),
    [
        pytest.param(0, 50_000, id="half of all"),
        pytest.param(60_000, 20_000, id="half of what is free"),
        pytest.param(85_000, 10_000, id="a tenth of what is left"),
    ],
)
def test_a_share_is_half_of_what_is_free_and_at_least_a_tenth_of_what_is_left(limit, held, share):
    counter = new_counter(**limit)
    estimate = CostEstimate(Usage(), 0.001, 1, 1, 128_000, 128_000, least_share=1, open_ended=True)
    counter.holds.add(Hold(estimate.usage(held)))
    assert counter.allow(estimate).output == share


@pytest.mark.parametrize(("short_by", "hit"), [(0.95e-9, ["max_cost_usd"]), (1.05e-9, [])])
def test_a_cap_is_reached_within_a_billionth_of_it(short_by, hit):
    with Run(max_cost_usd=100) as run, run.iteration() as iteration:
        iteration.record(cost_usd=100 * (1 - short_by))
    assert run.result.limits_hit == hit


@pytest.mark.parametrize(("rest", "kept"), [(0.95e-12, 0), (1.05e-12, 1.05e-12)])
def test_less_than_a_trillionth_of_a_dollar_does_not_stay_unconfirmed(rest, kept):
    counter = new_counter(max_cost_usd=1)
    counter.add_unconfirmed(Usage(estimated_usd=rest))
    assert counter.unconfirmed.spend_usd == kept


@pytest.mark.parametrize(
    ("tokens", "usd"),
    [
        (Tokens(input=10**6), 10),
        (Tokens(output=10**6), 50),
        (Tokens(cache_read=10**6), 1),
        (Tokens(cache_write=10**6), 12.5),
        (Tokens(cache_write=10**6, cache_write_1h=10**6), 20),
    ],
)
def test_a_model_with_no_price_is_charged_at_cautious_rates(tokens, usd):
    assert spend((PROXY, Request("unlisted", tokens))) == usd


def test_a_search_by_a_model_with_no_price_is_charged_a_cent():
    assert spend((PROXY, Request("unlisted", details={"web_searches": 1}))) == 0.01


@pytest.mark.parametrize(
    ("unit", "usd"),
    [
        ("input_audio_tokens", 40e-6),
        ("output_audio_tokens", 80e-6),
        ("output_image_tokens", 120e-6),
        ("output_video_tokens", 120e-6),
        ("cache_write_12h_tokens", 12.5e-6),
        ("image_generations", 0.25),
        ("any_other_fee", 0.03),
    ],
)
def test_a_unit_with_no_price_has_an_allowance(unit, usd):
    assert Price(Rates(*[0.0] * 5)).allowed_for(unit) == pytest.approx(usd)

"""The HTML report in headless Chromium, offline."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from fullsend_otel import Run

from support import cli

pytestmark = pytest.mark.browser

HOSTILE = "</script><img src=x onerror=alert(1)>\"'><!--<script>{{7*7}}"
NO_NETWORK = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install chromium, or give its path in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=NO_NETWORK)


@pytest.fixture
def open_report(browser):
    faults, requests = [], []

    def opened(*args, **settings):
        assert cli("report", "-o", "spend.html", *args).returncode == 0
        page = browser.new_page(offline=True, **settings)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("spend.html").resolve().as_uri())
        return page

    yield opened
    assert not faults
    assert {url.rpartition("/")[2] for url in requests} == {"spend.html"}


def make(name, *costs, model=None, **arguments):
    with Run(name, max_iterations=len(costs), **arguments) as run:
        for iteration in run:
            if cost := costs[iteration.number - 1]:
                iteration.record(cost_usd=cost, model=model, input_tokens=10)
    return run.result


@pytest.fixture
def capped():
    make("review", 9, labels={"team": "core"})
    make("triage", None)
    return make("code", 4, 8, 1, max_cost_usd=10)


def column(page, number):
    return page.locator(f".run td:nth-child({number})").all_inner_texts()


def test_the_table_sorts_by_amount_and_filters(capped, open_report):
    page = open_report()
    assert column(page, 2) == ["code", "triage", "review"]
    page.get_by_role("button", name="Spend").click()
    assert column(page, 8) == ["$12.00", "$9.00", "unknown"]
    page.get_by_role("button", name="Spend").click()
    assert column(page, 8) == ["unknown", "$9.00", "$12.00"]
    page.get_by_label("Needs attention").check()
    assert column(page, 2) == ["triage", "code"]
    page.get_by_label("Outcome").select_option("degraded")
    assert column(page, 2) == ["code"]
    page.get_by_label("Outcome").select_option("")
    page.get_by_label("Needs attention").uncheck()
    page.get_by_label("Filter").fill("TEAM=core")
    assert column(page, 2) == ["review"]


def test_spend_climbs_past_the_cap_above_the_waterfall(capped, open_report):
    page = open_report()
    page.get_by_role("link", name=capped.run_id).click()
    steps = page.locator(".step:has(.lane)")
    assert steps.locator("> :last-child").all_inner_texts() == [
        f"${amount}.00" for amount in (12, 4, 4, 8, 8)
    ]
    spend, cap = (page.locator(name).bounding_box() for name in (".climb .area", ".cap"))
    cap_height = spend["y"] + spend["height"] - cap["y"] - cap["height"]
    assert spend["height"] / cap_height == pytest.approx(12 / 10, abs=0.03)
    page.locator(".run button").press("Enter")
    expect(steps).to_have_count(0)


def test_long_lists_are_cut_and_say_so(open_report):
    for _ in range(50):
        make("short", 0.01)
    make("long", *[0.01] * 300)
    page = open_report()
    page.locator(".run").first.click()
    expect(page.locator(".detail")).to_contain_text("101 cheaper steps are left out")
    expect(page.locator(".run")).to_have_count(50)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".run")).to_have_count(51)


def test_totals_and_charts_need_no_script(capped, open_report):
    page = open_report(java_script_enabled=False)
    assert page.inner_text("#spend") == "at least $21.00"
    bars = page.locator(".breakdowns .card").first.locator(".reported").all()
    code, review = (bar.bounding_box()["width"] for bar in bars)
    assert code / review == pytest.approx(12 / 9, abs=0.02)
    assert page.locator(".chart .reported").first.bounding_box()["height"] > 10


def test_light_and_dark_follow_the_reader_and_a_phone_needs_no_scrolling(capped, open_report):
    page = open_report(viewport={"width": 380, "height": 700})
    for scheme, is_dark in (("light", False), ("dark", True)):
        page.emulate_media(color_scheme=scheme)
        red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (int(red) < 128) is is_dark
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_names_stay_text(open_report):
    names = {"model": HOSTILE, "work_item_id": HOSTILE, "labels": {HOSTILE: HOSTILE}}
    make(HOSTILE, 2, max_cost_usd=1, **names)
    page = open_report("--by", f"label:{HOSTILE}")
    page.locator(".run").click()
    assert page.locator(".breakdowns th").all_inner_texts() == [HOSTILE] * 4 + ["failed"]
    assert column(page, 2) == [HOSTILE]
    expect(page.locator(".detail")).to_contain_text(f"chat {HOSTILE}")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)

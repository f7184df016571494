"""The HTML report in headless Chromium, offline."""

import io
import json
import os
import shutil
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from pypdf import PdfReader

from fullsend_otel import Run

from support import cli, metrics
from support.conversation import Conversation
from support.fleet import Fleet, resumed_job
from support.gate import Host, ask
from support.plans import claude_headers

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


def column(page, name):
    return page.locator(f".run .{name}").all_inner_texts()


def shown(page):
    """All that a link has to bring back."""
    return {
        "text": page.inner_text("main"),
        "search": page.input_value("#search"),
        "sort": page.inner_text("[aria-sort]"),
    }


def change_address(page, fragment):
    """As if it were typed into the open tab. The page's own listener is called before this one."""
    page.evaluate(
        "hash => new Promise(done => { onhashchange = () => done(); location.hash = hash })",
        fragment,
    )


def past_the_right_edge(page):
    return page.evaluate(
        """[...document.querySelectorAll("main *")]
            .filter(each => each.getBoundingClientRect().right > innerWidth
                || (each.matches("td, th") && each.scrollWidth > each.clientWidth + 1))
            .map(each => each.textContent)"""
    )


def test_the_table_sorts_by_amount_and_filters(capped, open_report):
    page = open_report()
    assert column(page, "agent") == ["code", "triage", "review"]
    page.get_by_role("button", name="Spend").click()
    assert column(page, "spend") == ["$12.00", "$9.00", "unknown"]
    page.get_by_role("button", name="Spend").click()
    assert column(page, "spend") == ["unknown", "$9.00", "$12.00"]
    page.get_by_label("Needs attention").check()
    assert column(page, "agent") == ["triage", "code"]
    page.get_by_label("Outcome").select_option("degraded")
    assert column(page, "agent") == ["code"]
    page.get_by_label("Outcome").select_option("")
    page.get_by_label("Needs attention").uncheck()
    page.get_by_label("Filter", exact=True).fill("TEAM=core")
    assert column(page, "agent") == ["review"]


def test_spend_climbs_past_the_cap_above_the_waterfall(capped, open_report):
    page = open_report()
    page.get_by_role("link", name=capped.run_id).first.click()
    steps = page.locator(".step:has(.lane)")
    assert steps.locator("> :last-child").all_text_contents() == [
        f"${amount}.00" for amount in (12, 4, 4, 8, 8)
    ]
    spend, cap = (page.locator(name).bounding_box() for name in (".climb .area", ".cap-line"))
    cap_height = spend["y"] + spend["height"] - cap["y"] - cap["height"]
    assert spend["height"] / cap_height == pytest.approx(12 / 10, abs=0.03)
    page.locator(".run [aria-expanded=true]").press("Enter")
    expect(steps).to_have_count(0)


def test_unconfirmed_money_is_shown_apart_from_spend(capped, open_report):
    more = {"unconfirmed_usd": 1.5, "cost_source": "unknown"}
    (capped.run_dir / "metrics.json").write_text(json.dumps(metrics(capped.run_dir) | more))
    page = open_report()
    assert page.inner_text("#spend") == "at least $21.00"
    page.get_by_role("link", name=capped.run_id).first.click()
    assert "up to $1.50 is unconfirmed" in page.inner_text("main")
    assert "at least $12.00, and up to $1.50 more, of a $10.00 cap" in page.inner_text(".detail")


def test_long_lists_are_cut_and_say_so(open_report):
    for _ in range(50):
        make("short", 0.01)
    make("long", *[0.01] * 300)
    page = open_report()
    page.locator(".run").first.click()
    expect(page.locator(".detail")).to_contain_text("101 steps left out")
    expect(page.locator(".run")).to_have_count(50)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".run")).to_have_count(51)


def test_totals_and_savings_need_no_script(capped, open_report):
    page = open_report(java_script_enabled=False)
    assert page.inner_text("#spend") == "at least $21.00"
    expect(page.get_by_role("row", name="review 1 $9.00")).to_be_visible()
    expect(page.get_by_text("Last 7 days: at least $21.00")).to_be_visible()
    expect(page.get_by_role("row", name="code retries $8.00")).to_be_visible()


def test_a_link_a_reload_and_back_all_show_the_same(capped, open_report):
    page = open_report()
    seen = [shown(page)]
    for act in (
        lambda: page.locator("#search").press_sequentially("max_"),
        lambda: page.get_by_role("button", name="Spend").click(),
        lambda: page.locator(".run").last.click(),
        lambda: page.locator(".run", has_text="code").click(),
        lambda: page.get_by_role("link", name="Stopped by a budget 1 run").click(),
    ):
        act()
        seen.append(shown(page))
        assert seen[-1] != seen[-2]
        page.reload()
        assert shown(page) == seen[-1]
    for earlier in reversed(seen[:-1]):
        page.go_back()
        assert shown(page) == earlier


def test_the_address_names_the_open_run_and_can_be_changed(capped, open_report):
    page = open_report()
    page.get_by_role("link", name=capped.run_id).first.click()
    other = page.locator(".run", has_text="review")
    other.click()
    assert page.url.endswith(f"#run={other.get_attribute('data-id')}")
    expect(page.locator(".detail")).to_contain_text("team=core")

    change_address(page, capped.run_id)
    expect(page.locator(".detail")).to_contain_text(capped.run_id)
    change_address(page, f"agent=review&run={capped.run_id}")
    expect(page.get_by_role("alert")).to_contain_text("does not match the filters")
    change_address(page, "run=fs-non-000&sort=constructor&rows=x&toString=%")
    expect(page.get_by_role("alert")).to_contain_text("no run with the id fs-non-000.")
    expect(page.locator(".run")).to_have_count(3)


def test_figures_follow_the_filters_and_a_click_filters(capped, open_report):
    page = open_report()
    bars = page.locator(".breakdowns .card").first.locator(".reported").all()
    code, review = (bar.bounding_box()["width"] for bar in bars)
    assert code / review == pytest.approx(12 / 9, abs=0.02)

    page.locator(".breakdowns tr", has_text="core").locator(".figure").last.click()
    assert page.inner_text("#spend") == "$9.00"
    assert page.inner_text("#count") == "1 of 3, $9.00"
    assert "code" not in page.inner_text("#breakdowns")
    page.get_by_text("Amounts by hour").click()
    expect(page.locator("#chart .groups td").last).to_have_text("$9.00")

    page.get_by_role("link", name="label team: core").click()
    page.get_by_role("link", name="Stopped by a budget 1 run").click()
    assert column(page, "outcome") == [
        "degraded (max_cost_usd)\nover budget: the cap suppressed a retry"
    ]
    page.get_by_role("link", name="Unknown cost 0 runs").click()
    expect(page.get_by_role("alert")).to_have_text("No run matches the filters.")
    page.get_by_role("link", name="Clear all").click()
    assert page.inner_text("#spend") == "at least $21.00"


def test_every_work_item_has_a_total_and_is_found_exactly(open_report):
    for number in (2, *range(20, 29)):
        make("code", number, work_item_id=f"https://github.com/acme/api/pull/{number}")
    make("code", 1, work_item_id="acme/api#2")
    page = open_report()
    page.get_by_role("link", name="Show 5 others").click()
    expect(page.get_by_role("row", name="acme/api#20 1 run $20.00")).to_be_visible()
    page.fill("#search", "acme/api#2")
    assert column(page, "work-item") == ["acme/api#2", "acme/api/pull/2"]
    assert page.inner_text("#spend") == "$3.00"
    page.fill("#search", "raise")  # a word of the advice in each run's details
    expect(page.locator(".run")).to_have_count(0)


def test_a_run_is_listed_by_its_costliest_model_and_found_by_any(open_report):
    with Run("code") as run, run.iteration() as iteration:
        iteration.record(cost_usd=5, model="big", input_tokens=10, cache_read_tokens=30)
        iteration.record(cost_usd=1, model="small", input_tokens=10)
    make("review", 2, model="other")
    page = open_report()
    expect(page.get_by_role("row", name="code, big 40 tokens 75%")).to_be_visible()
    page.get_by_role("link", name="small", exact=True).click()
    assert page.inner_text("#spend") == "$1.00"
    assert column(page, "spend") == ["$1.00\nof $6.00"]
    assert "$6.00" not in page.inner_text("#breakdowns") + page.inner_text("#chart")
    page.get_by_role("link", name="Clear all").click()
    assert column(page, "model") == ["other", "big\xa0+1"]


@pytest.mark.parametrize(
    ("width", "media"), [(390, "screen"), (800, "screen"), (1024, "screen"), (700, "print")]
)
def test_nothing_is_cut_off_or_overprinted(open_report, width, media):
    item = "https://tracker.example/" + "long-path/" * 9 + "TICKET-7"
    for hour in range(10, 24):
        names = {"model": "claude-sonnet-4-6-20260101", "work_item_id": item}
        result = make("dependency-upgrader", 1234, None, 900, 1, max_cost_usd=2000, **names)
        started = {"started_at": f"2026-03-01T{hour}:00:00Z"}
        (result.run_dir / "metrics.json").write_text(json.dumps(metrics(result.run_dir) | started))
    page = open_report(viewport={"width": width, "height": 800})
    page.locator(".run").first.click()
    page.emulate_media(media=media)
    assert past_the_right_edge(page) == []
    for text in ("at least $2,134.00", "degraded (max_cost_usd)", "TICKET-7"):
        expect(page.locator(".run").first.get_by_text(text)).to_be_visible()
    iteration = page.locator(".step", has_text="iteration 3")
    for text in ("$900.00", "cap reached"):
        expect(iteration.get_by_text(text)).to_be_visible()
    dates = [date.bounding_box() for date in page.locator(".bar span:visible").all()]
    assert len(dates) > 1
    assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(dates))


def test_each_printed_page_of_runs_has_the_headings(open_report):
    for _ in range(100):
        make("code", 1)
    page = open_report()
    change_address(page, "rows=100")
    texts = [each.extract_text() for each in PdfReader(io.BytesIO(page.pdf())).pages]
    of_runs = [text for text in texts if "▸" in text]
    assert len(of_runs) > 1 and all("Iterations" in text for text in of_runs)


def test_light_and_dark_follow_the_reader(capped, open_report):
    page = open_report()
    for scheme, is_dark in (("light", False), ("dark", True)):
        page.emulate_media(color_scheme=scheme)
        red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (int(red) < 128) is is_dark


def test_names_stay_text(open_report):
    names = {"model": HOSTILE, "work_item_id": HOSTILE, "labels": {HOSTILE: HOSTILE}}
    make(HOSTILE, 2, max_cost_usd=1, **names)
    page = open_report("--by", f"label:{HOSTILE}")
    page.locator(".run").click()
    assert page.locator(".breakdowns th").all_inner_texts() == [
        *[HOSTILE] * 4,
        "failed",
        f"{HOSTILE}, {HOSTILE}",
    ]
    assert column(page, "agent") == [HOSTILE]
    expect(page.locator(".detail")).to_contain_text(f"chat {HOSTILE}")
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)
    page.locator(".breakdowns a").first.click()
    page.reload()
    assert page.inner_text("#count") == "1 of 1, $2.00"


def test_the_estimated_tile_shows_only_the_estimated_money(open_report):
    with Run("code") as run, run.iteration() as iteration:
        iteration.record(cost_usd=5, model="big", input_tokens=10)
        iteration.record(model="claude-sonnet-4-6", input_tokens=10**5)
    page = open_report()
    page.get_by_role("link", name="Estimated $0.30").click()
    assert page.inner_text("#spend") == "$0.30"
    assert "big" not in page.inner_text("#breakdowns")


def test_a_number_finds_a_work_item_and_no_model(open_report):
    for item in ("acme/api#4", "acme/api4#14", None):
        make("code", 2.675, model="claude-sonnet-4-6", work_item_id=item)
    page = open_report()
    assert column(page, "work-item")[0] == "(none)"
    page.fill("#search", "4")
    assert column(page, "work-item") == ["acme/api#4"]
    page.locator(".run").click()
    assert "$2.68" in page.inner_text("main") and "$2.67" not in page.inner_text("main")


@pytest.mark.parametrize("width", [650, 800, 1100])
def test_a_total_stays_on_one_line(open_report, width):
    make("code", 4370.34)
    page = open_report(viewport={"width": width, "height": 800})
    lines = page.locator(".tiles b").evaluate_all("all => all.map(b => b.getClientRects().length)")
    assert set(lines) == {1}


def test_a_tap_on_a_phone_keeps_its_row_in_place_and_shows_the_filter(open_report):
    for number in range(8):
        make(f"agent{number}", 2, model=f"model{number}", labels={"team": f"team{number % 2}"})
    page = open_report(viewport={"width": 390, "height": 800})
    row = page.locator(".breakdowns").get_by_role("link", name="team1")
    row.evaluate("row => row.scrollIntoView({block: 'center'})")
    before = row.bounding_box()["y"]
    row.click()
    assert row.bounding_box()["y"] == pytest.approx(before, abs=2)
    expect(page.get_by_role("link", name="label team: team1")).to_be_in_viewport()


def test_the_keyboard_goes_to_the_new_rows_and_never_under_the_filters(open_report):
    for number in range(60):
        make("code", 60 - number, work_item_id=f"api#{number}", labels=dict.fromkeys("abcde", "x"))
    page = open_report()
    focused = page.locator(":focus")
    page.get_by_role("link", name="Show 54 others").press("Enter")
    expect(focused).to_have_text("api#6")
    page.get_by_role("link", name="Show 1 more label").press("Enter")
    expect(page.locator(".card:has(:focus) h2")).to_have_text("By label e")
    page.get_by_role("button", name="Show more").press("Enter")
    expect(page.locator(".run").nth(50).locator("a")).to_be_focused()
    filters = page.locator(".filters").bounding_box()
    for _ in range(30):
        page.keyboard.press("Shift+Tab")
        assert focused.bounding_box()["y"] >= filters["y"] + filters["height"]


def test_the_costliest_run_is_listed_and_its_costliest_iteration_is_open(capped, open_report):
    page = open_report()
    expect(page.get_by_role("link", name="Not completed $21.00")).to_be_visible()
    page.locator("#costliest a").first.click()
    expect(page.locator(".why")).to_contain_text("$8.00retries")
    assert page.locator(".step:visible", has_text="chat").count() == 1
    expect(page.locator(".detail [open] summary")).to_contain_text("iteration 2")
    page.get_by_text("iteration 1").click()
    assert page.locator(".step:visible", has_text="chat").count() == 2


def test_a_run_opens_with_why_and_a_picture_of_its_context(open_report):
    with Run("code") as run, run.iteration():
        conversation = Conversation()
        conversation.ask(0, 20_000)
        conversation.ask(20_000, 10_000)
        conversation.ask(0, 40_000, system="Changed")
    page = open_report()
    page.locator(".run").click()
    expect(page.locator(".why tr").first).to_have_text(
        "$0.1035cache miss at request 3, beyond a hit: a changed system prompt"
    )
    bars = page.locator(".context .bar").all()
    heights = [
        sum(part.bounding_box()["height"] for part in bar.locator("i").all()) for bar in bars
    ]
    assert [height / heights[-1] for height in heights] == pytest.approx([0.5, 0.75, 1], abs=0.02)
    expect(bars[-1].locator(".missed")).to_be_visible()


def test_days_are_in_order_of_time(open_report):
    for day, usd in ((1, 2), (2, 9), (3, 4)):
        result, started = make("code", usd), {"started_at": f"2026-03-0{day}T10:00:00Z"}
        (result.run_dir / "metrics.json").write_text(json.dumps(metrics(result.run_dir) | started))
    days = open_report("--by=day").locator(".breakdowns .card").first.locator("th")
    assert days.all_inner_texts() == ["2026-03-01", "2026-03-02", "2026-03-03"]


def test_what_a_subscription_pays_for_is_given_apart(open_report):
    make("billed", 2)
    usage = {"usage": {"input_tokens": 0, "output_tokens": 10_000}, "stop_reason": "end_turn"}
    with Run("planned") as run, run.iteration():
        reply = httpx.Response(200, json=usage, headers=claude_headers(0.1))
        Host(lambda _: reply).send("/v1/messages", ask())
    page = open_report()
    expect(page.locator("#spend")).to_have_text("$2.15")
    expect(page.locator(".card", has=page.locator("#spend"))).to_contain_text(
        "$0.15 is paid by a subscription"
    )


def outlook(page):
    return page.locator("#outlook b").all_inner_texts()


@pytest.mark.parametrize("until", [[], ["--until=3d"]])
def test_the_outlook_follows_the_filters_and_agrees_with_the_report(open_report, until):
    fleet, now = Fleet(), datetime.now(UTC)
    for step in range(100):
        started = now - timedelta(hours=1 + 11 * step)
        fleet.add(started, 1 + step % 9, labels={"team": "web"})
    flags = "--timezone=Pacific/Auckland", *until
    web = json.loads(cli("report", "--format=json", *flags).stdout)["outlook"]
    for step in range(40):
        fleet.add(now - timedelta(step), 100, labels={"team": "core"})
    page = open_report(*flags)
    whole = outlook(page)
    change_address(page, "team=web")
    expect(page.get_by_role("link", name="label team: web")).to_be_visible()
    amounts = [float(text.lstrip("$")) for text in outlook(page)]
    expected = web["last_7_days"]["spend_usd"], web["month"]["spend_usd"], web["forecast_usd"]
    assert amounts == pytest.approx(expected, abs=0.05)
    assert f"against ${web['previous_7_days']['spend_usd']:.2f}" in page.inner_text("#outlook")
    assert whole != outlook(page)
    change_address(page, "agent=code")
    assert outlook(page) == whole


def test_a_range_of_dates_and_weeks_are_in_the_zone(open_report):
    fleet = Fleet()
    for day in range(1, 21):
        fleet.add(f"2026-03-{day:02}T16:00:00Z", day)
    page = open_report("--timezone=Asia/Tokyo", "--by=week")
    expect(page.get_by_role("row", name="2026-W10 7 runs $28.00")).to_be_visible()
    page.get_by_label("From", exact=True).fill("2026-03-14")
    page.get_by_label("To", exact=True).fill("2026-03-15")
    assert column(page, "started") == ["2026-03-15 01:00", "2026-03-14 01:00"]
    assert page.inner_text("#spend") == "$27.00"
    assert "up 175%, against $28.00" in page.inner_text("#outlook")
    assert outlook(page)[:2] == ["$77.00", "$105.00"]


def test_a_filtered_outlook_gives_no_figure_that_lacks_runs(open_report):
    fleet = Fleet()
    for days in range(20):
        fleet.add(datetime.now(UTC) - timedelta(days, minutes=1), 1)
    page = open_report("--since=8d")
    assert "against $7.00" in page.inner_text("#outlook")
    change_address(page, "agent=code")
    assert "against" not in page.inner_text("#outlook")
    assert outlook(page)[::2] == ["$7.00", "-"]


def test_a_saving_leads_to_its_runs(capped, open_report):
    page = open_report()
    rows = page.locator("#savings tr")
    expect(rows.first).to_contain_text("code: runs that never completed")
    retries = rows.filter(has_text="code: retries")
    expect(retries).to_contain_text("Overlaps runs that never completed $8.00")
    retries.get_by_role("link", name="1 run").click()
    assert column(page, "agent") == ["code"]
    expect(page.locator(".run a")).to_be_focused()
    expect(page.locator(".run")).to_be_in_viewport()
    assert "review" not in page.inner_text("#savings")


def test_a_resumed_job_is_listed_and_asks_for_nothing_more(open_report):
    first, second = resumed_job()
    make("other", 1)
    page = open_report()
    job = page.locator("#advice tr", has_text=second)
    expect(job.get_by_text("$1.00")).to_be_visible()
    expect(page.locator("#attention")).to_be_hidden()
    change_address(page, f"agent=fix&run={first}")
    expect(job).to_be_visible()
    expect(page.get_by_role("link", name="Not completed - in 0 runs")).to_be_visible()
    detail = page.locator(".detail")
    expect(detail).to_contain_text(f"$1.00 in all, up to {second}: verified")
    assert "Attention" not in detail.inner_text() and "Next" not in detail.inner_text()
    detail.get_by_role("link", name=second).click()
    assert page.url.endswith(f"run={second}")
    change_address(page, "agent=other")
    expect(page.get_by_text("Resumed jobs")).to_be_hidden()


def test_a_models_part_of_a_listed_run_is_given_with_the_whole(open_report):
    with Run("code", max_cost_usd=1.5) as run, run.iteration() as iteration:
        iteration.record(cost_usd=0.04, model="small", input_tokens=10)
        iteration.record(cost_usd=1.67, model="big", input_tokens=10)
    page = open_report()
    change_address(page, "model=small")
    for card in ("#costliest", "#attention"):
        assert page.inner_text(f"{card} .figure").split() == ["$0.04", "of", "$1.71"]


def test_unchecked_runs_are_told_from_verified_ones(open_report):
    fleet = Fleet()
    fleet.add("2026-03-01T10:00:00Z", 1, verified=True)
    fleet.add("2026-03-02T10:00:00Z", 2, verified=False)
    page = open_report()
    assert column(page, "outcome") == ["complete, not checked", "complete, verified"]
    page.get_by_label("Check of the work").select_option("not checked")
    assert column(page, "spend") == ["$2.00"]


def test_the_context_chart_is_read_without_a_mouse(open_report):
    with Run("code") as run, run.iteration():
        conversation = Conversation()
        conversation.ask(0, 20_000)
        conversation.ask(20_000, 20_000)
    page = open_report(has_touch=True)
    page.locator(".run").click()
    assert page.locator(".context span:visible").all_inner_texts() == ["20K", "40K", "1", "2"]
    page.locator(".context .bar").last.tap()
    expect(page.get_by_text("Request 2: 40,000 tokens, 20,000 from the cache")).to_be_visible()
    page.keyboard.press("ArrowLeft")
    expect(page.get_by_text("Request 1: 20,000 tokens")).to_be_visible()


@pytest.mark.parametrize(("width", "media"), [(320, "screen"), (700, "print")])
def test_numbers_and_ids_stay_whole_in_little_room(open_report, width, media):
    make("dependency-upgrader", 1234, None, work_item_id="acme/shop#11")
    long_item = "https://tracker.example/" + "x" * 200
    Fleet().add("2026-03-01T10:00:00Z", 1, resumes="fs-old-0", work_item_id=long_item)
    page = open_report(viewport={"width": width, "height": 800})
    page.emulate_media(media=media)
    assert past_the_right_edge(page) == []
    numbers = page.get_by_text("#11", exact=True)
    assert set(numbers.evaluate_all("all => all.map(each => each.getClientRects().length)")) == {1}
    name, amount = (
        page.locator(f"#costliest {each}").first.bounding_box() for each in ("a", ".figure")
    )
    is_beside = name["x"] + name["width"] <= amount["x"]
    assert is_beside or name["y"] + name["height"] <= amount["y"]


def test_the_keyboard_skips_to_the_costliest_run_and_is_never_dropped(capped, open_report):
    page = open_report(viewport={"width": 390, "height": 800})
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#costliest a").first).to_be_focused()
    expect(page.locator(":focus")).to_be_in_viewport()
    change_address(page, "agent=code")
    page.get_by_role("link", name="Clear all").press("Enter")
    expect(page.locator("#search")).to_be_focused()


def test_an_unknown_filter_is_pointed_out(capped, open_report):
    page = open_report()
    change_address(page, "squad=web&to=soon")
    for setting in ("squad=web", "to=soon"):
        expect(page.get_by_role("alert")).to_contain_text(f"“{setting}” is not a filter")


def test_a_search_finds_concerns_and_providers(capped, open_report):
    make("chat", 1, model="claude-sonnet-4-6")
    page = open_report()
    for words, agent in (("over budget", "code"), ("anthropic", "chat")):
        page.fill("#search", words)
        assert column(page, "agent") == [agent]

"""A run whose requests are gated draws from its shared budgets as it goes."""

import asyncio
import json
import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import Context
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest

from fullsend_otel import Run, instrument_http

from support import cli, costing, faulty_api, metrics, run_dirs, wait_for
from support.budgets import accounts, define, has, running, select, spend, started
from support.faulty_api import PRICES, ask, gated, request_for

# A request that costs a cent, and a little for its prompt.
CENT = {"max_tokens": 1000, "tokens": 1000}


@pytest.fixture
def api():
    with faulty_api.faulty_api() as server:
        yield server


@pytest.fixture
def clock(monkeypatch):
    """Sets the wall clock, which then runs on."""
    real = time.time

    def set_to(moment):
        shift = datetime.fromisoformat(moment).timestamp() - real()
        monkeypatch.setattr(time, "time", lambda: real() + shift)

    return set_to


def spent_at(moment):
    return accounts("--at", moment)[0]["spent_usd"]


@contextmanager
def beside(api, **arguments):
    """A run that is not inside the caller's. Gives it, and a function that sends its requests."""
    context, manager = Context(), gated("hook", api.url, **arguments)
    run, client = context.run(manager.__enter__)
    try:
        yield run, lambda **plan: context.run(ask, client, api.url, **plan)
    finally:
        context.run(manager.__exit__, None, None, None)


async def serve_one(client, url, **plan):
    async with Run(max_cost_usd=0.25, prices=PRICES, output_dir=False) as run:
        async for iteration in run:
            (await client.post(url, **request_for(plan))).raise_for_status()
            iteration.succeed()
    return run.result.outcome


def test_fifty_runs_at_once_fit_a_budget_that_is_less_than_their_caps(store, api):
    define("{name: all, max_cost_usd: 5}")

    async def main():
        async with httpx.AsyncClient() as client:
            tasks = [serve_one(client, api.url, **CENT, server="waits") for _ in range(50)]
            all_done = asyncio.gather(*tasks)
            await asyncio.to_thread(wait_for, lambda: len(api.log) == 50)
            if store:
                query = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
                assert len(select(store, query)) <= 4
            api.go.set()
            return await all_done

    with instrument_http():
        assert asyncio.run(main()) == ["complete"] * 50
    assert accounts()[0]["spent_usd"] == pytest.approx(api.served())
    assert has(reserved_usd=0, runs=50)


@pytest.mark.parametrize("way", ["hook", pytest.param("proxy", marks=pytest.mark.proxy)])
@pytest.mark.parametrize(("settings", "usd"), [("", 0.2), ("default_run_usd: '0.05'", 0.05)])
def test_a_run_with_no_cap_may_use_all_that_is_left(api, way, settings, usd):
    define("{name: all, max_cost_usd: '0.2', window: Month}", settings=settings)
    with gated(way, api.url) as (run, client):
        while ask(client, api.url, **CENT) == 200:
            pass
    assert usd - 0.011 < api.served() <= usd and run.result.stop_reason == "shared_budget"
    assert settings or "grant all --usd" in run.result.next_step


def test_two_runs_whose_caps_are_the_whole_budget_share_it(store, api):
    define("{name: all, max_cost_usd: 0.2}")
    with beside(api, max_cost_usd=0.2) as (_, first), beside(api, max_cost_usd=0.2) as (_, second):
        assert [first(**CENT), second(**CENT), first(**CENT)] == [200] * 3
        # This needs what the first has drawn ahead, which comes back once that is idle.
        assert second(max_tokens=16_500, tokens=16_500) == 200
    assert api.limits[-1] == 16_500 and api.served() <= 0.2


def test_a_request_that_could_use_all_that_is_left_is_not_starved_by_a_busy_run(api):
    define("{name: all, max_cost_usd: 1}")
    with beside(api) as (_, busy), beside(api) as (run, large), ThreadPoolExecutor() as pool:
        in_flight = pool.submit(busy, max_tokens=10_000, server="waits")
        wait_for(lambda: api.log)
        assert large(max_tokens=200_000) == 200
        api.go.set()
        assert in_flight.result() == 200
    assert 30_000 < api.limits[-1] < 50_000 and run.result.outcome == "complete"


def test_a_request_does_not_wait_for_the_store_while_money_is_drawn(api):
    define("{name: all, max_cost_usd: 50}", settings="store: sqlite:///store")
    with (
        gated("hook", api.url) as (_, client),
        closing(sqlite3.connect("store", isolation_level=None)) as writer,
    ):
        writer.execute("BEGIN IMMEDIATE")
        assert ask(client, api.url, **CENT) == 200
        assert writer.execute("SELECT spent_nanos FROM fullsend_accounts").fetchall() == [(0,)]


def test_a_grant_reaches_a_live_run(store, api):
    define("{name: all, max_cost_usd: 0.02}")
    with gated("hook", api.url) as (run, client):
        assert ask(client, api.url, **CENT) == 200
        assert cli("grant", "all", "--usd", 1, "--reason", "more").returncode == 0
        time.sleep(0.5)  # Figures that are newer than this are not asked for again.
        assert ask(client, api.url, max_tokens=50_000, tokens=50_000) == 200
    assert api.limits[-1] == 50_000 and run.result.outcome == "complete"


def test_a_grant_reaches_a_run_that_reserved_less_than_its_cap():
    define("{name: all, max_cost_usd: 1}")
    with Run(max_cost_usd=3, max_iterations=9) as run:
        for iteration in run:
            iteration.record(cost_usd=1)
            if iteration.number == 1:
                cli("grant", "all", "--usd", 5, "--reason", "more")
    assert (run.result.spend_usd, run.result.stop_reason) == (3, "max_cost_usd")


def test_an_idle_run_gives_back_what_it_has_drawn(api):
    define("{name: all, max_cost_usd: 5}")
    with gated("hook", api.url, max_cost_usd=5):
        assert 0 < accounts()[0]["reserved_usd"] <= 0.25
        wait_for(lambda: has(reserved_usd=0))


@pytest.mark.proxy
def test_a_run_that_sent_no_request_cost_a_known_nothing():
    define("{name: all, max_cost_usd: 5}", settings="if_cost_unknown: keep")
    assert cli("run", "--max-cost-usd", 5, "true").returncode == 0
    assert has(left_usd=5, unknown_cost_runs=0) and metrics()["cost_source"] == "reported"


def test_spend_that_no_gate_saw_makes_a_run_reserve_its_cap():
    define("{name: all, max_cost_usd: 5}")
    with instrument_http(), Run(max_cost_usd=3) as run, run.iteration() as iteration:
        iteration.record(cost_usd=1)
        wait_for(lambda: has(spent_usd=1, reserved_usd=2))


@pytest.mark.proxy
def test_a_proxied_program_that_only_prints_its_cost_is_warned_of():
    define("{name: all, max_cost_usd: 5}")
    assert "give it --no-proxy" in cli("run", "--max-cost-usd", 2, *costing(1)).stderr


@pytest.mark.proxy
@pytest.mark.parametrize("command", ["./docker run agent", "timeout 60 ./ssh box.test agent"])
def test_an_agent_that_works_elsewhere_has_its_cap_reserved_and_costs_no_known_nothing(command):
    define("{name: all, max_cost_usd: 5}")
    for name in ("docker", "ssh"):
        Path(name).write_text("#!/bin/sh\n")
        Path(name).chmod(0o755)
    cli("run", "--max-cost-usd", 2, "--", *command.split())
    assert has(kept_usd=2, unknown_cost_runs=1)


def test_a_child_that_passes_no_gate_has_its_cap_reserved_before_it_starts():
    define("{name: all, max_cost_usd: 5}")
    with instrument_http(), Run(max_cost_usd=3) as run, run.iteration() as iteration:
        assert iteration.env["FULLSEND_REMAINING_USD"] == "3" and has(reserved_usd=3)
    assert has(kept_usd=3)


def test_runs_that_are_cancelled_together_are_all_booked(store, caplog):
    define("{name: all, max_cost_usd: 500}")

    async def request(all_started):
        async with Run(max_cost_usd=1, output_dir=False) as run, run.iteration() as iteration:
            iteration.record(cost_usd=0.25)
            await all_started.wait()
            await asyncio.Event().wait()

    async def main():
        all_started = asyncio.Barrier(41)
        tasks = [asyncio.create_task(request(all_started)) for _ in range(40)]
        await all_started.wait()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(main())
    assert has(spent_usd=10, reserved_usd=0) and "not booked" not in caplog.text


def test_a_process_that_lives_on_books_a_run_once_the_store_is_back(caplog):
    define("{name: all, max_cost_usd: 5}", settings="store: sqlite:///folder/store")
    with Run(max_cost_usd=2, output_dir=False) as run, run.iteration() as iteration:
        Path("folder").rename("away")
        Path("folder").touch()
        iteration.record(cost_usd=1)
    assert "not booked" in caplog.text
    Path("folder").unlink()
    Path("away").rename("folder")
    wait_for(lambda: has(spent_usd=1, reserved_usd=0))


@pytest.mark.parametrize("flags", [[], ["--budgets", "budgets.yaml"]], ids=["here", "by the store"])
def test_a_waiting_run_is_listed_and_stopped(flags):
    define("{name: all, max_cost_usd: 2}", settings="wait_seconds: 600\nstore: sqlite:///store")
    env = {"FULLSEND_OTEL_BUDGETS": ""}
    if flags:
        env |= {"XDG_STATE_HOME": str(Path("other").absolute()), "FULLSEND_OTEL_DIR": "none"}
    with running("--max-cost-usd", 2), started("run", "--name=waiter", "touch", "ran") as waiter:
        wait_for(lambda: "waiter" in cli("ps", *flags, env=env).stdout)
        assert cli("stop", "--label=agent=waiter", "--reason=no", *flags, env=env).returncode == 0
        assert waiter.wait() == 124
    assert "stopped" in [metrics(d)["stop_reason"] for d in run_dirs() if "wai" in d.name]
    assert not Path("ran").exists() and has(runs=1)


def test_a_changed_file_is_noticed_by_the_next_run():
    for limit in (1, 3):
        define(f"{{name: all, max_cost_usd: {limit}}}")
        spend(1, max_cost_usd=9)
        assert has(spent_usd=limit)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_book_on_connections_of_their_own(store):
    define("{name: all, max_cost_usd: 50}")
    children = []
    for _ in range(4):
        spend(1, max_cost_usd=1)
        if not (pid := os.fork()):
            try:
                spend(2, max_cost_usd=2)
            finally:
                os._exit(0)
        children.append(pid)
    for pid in children:
        os.waitpid(pid, 0)
    assert has(spent_usd=12, runs=8, reserved_usd=0)


def test_a_request_counts_in_the_window_that_admitted_it(store, api, clock):
    define("{name: daily, window: day, max_cost_usd: 0.1}")
    clock("2026-03-01T23:59:00Z")
    api.on_request = lambda: clock("2026-03-02T00:00:01Z")
    with gated("hook", api.url) as (_, client):
        assert ask(client, api.url, max_tokens=8000, tokens=8000, delay=0.5) == 200
        while ask(client, api.url, **CENT) == 200:
            pass
    assert spent_at("2026-03-01") == pytest.approx(api.log[0]["usd"])
    assert spent_at("2026-03-02") == pytest.approx(api.served() - api.log[0]["usd"])
    assert 0.09 < spent_at("2026-03-02") <= 0.1 and has(runs=0)


def test_a_reserved_run_that_is_open_over_midnight_shares_the_new_day(clock):
    define("{name: daily, window: day, max_cost_usd: 20}")
    clock("2026-03-01T23:59:00Z")
    with Run(max_cost_usd=20, max_iterations=99) as run:
        for iteration in run:
            iteration.record(cost_usd=1)
            if iteration.number == 3:
                clock("2026-03-02T00:00:01Z")
    assert spend(1, max_cost_usd=20).spend_usd == 3
    assert (spent_at("2026-03-01"), spent_at("2026-03-02")) == (3, 20)


@pytest.mark.parametrize(
    ("zone", "window", "now", "resets_at"),
    [
        ("Europe/Berlin", "day", "2026-03-28T23:30Z", "2026-03-30T00:00:00+02:00"),
        ("America/New_York", "month", "2026-11-01T03:00Z", "2026-11-01T00:00:00-04:00"),
        ("America/New_York", "week", "2026-10-28T12:00Z", "2026-11-02T00:00:00-05:00"),
        ("America/New_York", "hour", "2026-11-01T05:30Z", "2026-11-01T01:00:00-05:00"),
        ("Asia/Kolkata", "hour", "2026-03-01T10:10Z", "2026-03-01T16:00:00+05:30"),
        ("UTC", "day", "2026-03-01T10:10Z", "2026-03-02T00:00:00Z"),
    ],
)
def test_windows_go_by_the_files_time_zone(clock, zone, window, now, resets_at):
    define(f"{{name: all, window: {window}, max_cost_usd: 1}}", settings=f"timezone: {zone}")
    end = datetime.fromisoformat(resets_at).timestamp()
    for moment, spent in ((datetime.fromisoformat(now).timestamp(), 1), (end - 20, 0), (end, 1)):
        clock(datetime.fromtimestamp(moment, UTC).isoformat())
        assert spend(1, max_cost_usd=1).spend_usd == spent
        assert (accounts()[0]["resets_at"] == resets_at) == (moment < end)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles"])
@pytest.mark.parametrize("now", ["2026-03-02T02:00Z", "2026-03-02T12:00Z", "2026-03-02T20:00Z"])
def test_a_new_time_zone_gives_nobody_a_fresh_budget(clock, zone, now):
    budget = "{name: daily, per: [agent], window: day, max_cost_usd: 5}"
    clock(now)
    define(budget)
    spend(1, max_cost_usd=3)
    define(budget, settings=f"timezone: {zone}")
    assert has(spent_usd=3, per={"agent": "test"})
    assert spend(1, max_cost_usd=5).spend_usd == 2
    clock("2026-03-03T12:00Z" if "20:00" not in now else "2026-03-03T20:00Z")
    assert spend(1, max_cost_usd=5).spend_usd == 5


def test_budgets_shows_local_times():
    define("{name: all, window: day, max_cost_usd: 1}", settings="timezone: Asia/Tokyo")
    assert "Resets (Asia/Tokyo)" in cli("budgets").stdout
    (account,) = json.loads(cli("budgets", "--at=2026-03-01T23:00", "--format=json").stdout)[
        "budgets"
    ]
    assert account["resets_at"] == "2026-03-02T00:00:00+09:00"

"""Which runs a shared budget admits, and what it holds them to."""

import os
import signal
import socket
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from fullsend_otel import ConfigError, Run
from fullsend_otel._budgets.database import database_at
from fullsend_otel._core.shared_budget import Account, Budget

from support import (
    COMMAND,
    cli,
    costing,
    forked_command,
    metrics,
    root_span,
    run_dir,
    run_dirs,
    wait_for,
)
from support.budgets import accounts, define, has, spend
from support.postgres import PASSWORD

PER_TEAM = "{name: a, max_runs: 1, per: [team], overrides: [%s]}"


def test_the_flag_outranks_the_variable():
    define("{name: roomy, max_runs: 100}")
    Path("other.yaml").write_text("budgets: [{name: once, max_runs: 1}]")
    assert [cli("run", "--budgets", "other.yaml", "true").returncode for _ in "12"] == [0, 124]
    assert has(runs=0)


def test_a_run_is_held_to_what_is_left_and_the_next_is_refused(store):
    define("{name: daily, window: day, max_cost_usd: 1}")
    first, second = spend(0.25, max_cost_usd=0.75), spend(0.125, max_cost_usd=0.75)
    assert first.spend_usd == 0.75 and first.stop_reason == "max_cost_usd" and first.over_budget
    assert second.spend_usd == 0.25 and second.stop_reason == "shared_budget"
    assert not second.over_budget

    done = cli("run", "--output-dir", "third", "touch", "ran")
    assert done.returncode == 124 and not Path("ran").exists()
    assert (
        "daily has nothing left: $1.00 spent and $0.00 reserved of $1.00; it resets at"
        in done.stderr
    )
    attributes = root_span(run_dir("third"))["attributes"]
    assert attributes["fullsend.outcome"] == "degraded"
    assert attributes["fullsend.stop_reason"] == "shared_budget"
    assert attributes["fullsend.shared_budget"] == "daily"

    define("{name: daily, window: day, max_cost_usd: 1.5}")
    assert has(spent_usd=1, left_usd=0.5, runs=2)


def test_spend_is_booked_as_it_goes_and_the_rest_is_released(store):
    define("{name: all, max_cost_usd: 10}")
    with Run("test", max_cost_usd=4) as run, run.iteration() as iteration:
        iteration.record(model="claude-sonnet-4-6", input_tokens=500_000)
        wait_for(lambda: has(spent_usd=1.5, reserved_usd=2.5, left_usd=6))
    assert has(spent_usd=1.5, reserved_usd=0, left_usd=8.5, resets_at=None)
    assert not (run_dir() / "booking.json").exists()


def test_scopes_are_apart_and_a_refusal_takes_nothing_from_other_budgets(store):
    define(
        "{name: repo, per: [repo], max_cost_usd: 50}", "{name: pr, per: [work_item], max_runs: 2}"
    )
    odd = "a'; DROP TABLE fullsend_holds; --\x00[red]"
    results = [
        spend(1, max_cost_usd=1, work_item_id=item, labels={"repo": odd}).stop_reason
        for item in (1, 1, 1, 2)
    ]
    assert results == ["max_cost_usd", "max_cost_usd", "shared_budget", "max_cost_usd"]
    assert [{key: each[key] for key in ("per", "spent_usd", "runs")} for each in accounts()] == [
        {"per": {"repo": odd}, "spent_usd": 3, "runs": 3},
        {"per": {"work_item": "1"}, "spent_usd": 2, "runs": 2},
        {"per": {"work_item": "2"}, "spent_usd": 1, "runs": 1},
    ]
    table = cli("budgets").stdout
    assert "\\x00[red]" in table and "2 of 2" in table and "$47.00" in table


@pytest.mark.parametrize(("settings", "held_to"), [("", 5), ("default_run_usd: 7", 7)])
def test_a_run_with_no_cap_reserves_a_share(store, settings, held_to):
    define("{name: a, max_cost_usd: 50}", "{name: b, max_cost_usd: 900}", settings=settings)
    result = spend(1)
    assert result.spend_usd == held_to and result.stop_reason == "shared_budget"
    assert "shared budget a" in result.reason


def test_a_live_run_renews_its_lease_and_a_killed_one_loses_it(store):
    define("{name: all, max_cost_usd: 10}", settings="lease_seconds: 4")
    agent = ["sh", "-c", '"$@"; sleep 5; touch outlived; sleep 100', "sh", *costing(1)]
    argv = [*COMMAND, "run", "--max-cost-usd", "4", *agent]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as process:
        wait_for(Path("outlived").exists)
        wait_for(lambda: has(spent_usd=1, reserved_usd=3))
        process.kill()
    wait_for(lambda: has(spent_usd=1, reserved_usd=0))
    cli("send")
    assert has(spent_usd=1, runs=1)


def test_spend_of_unknown_cost_is_shown_as_a_lower_bound(store):
    define("{name: all, max_cost_usd: 10}")
    spend(1, max_cost_usd=1)
    cli("run", "--no-proxy", "true")
    assert has(spent_usd=1, unknown_cost_runs=1)
    assert "at least $1.00" in cli("budgets").stdout


def test_a_run_that_passes_its_reservation_is_told_of_and_booked_whole():
    define("{name: all, max_cost_usd: 1}")
    assert (
        "spent $3.00, but had reserved only $1.00"
        in cli("run", "--max-cost-usd", 5, *costing(3)).stderr
    )
    assert has(spent_usd=3)
    assert "passed the $1.00 that it had reserved" in cli("report").stdout


@pytest.mark.postgres
def test_send_books_in_no_other_store_than_the_runs(postgres, monkeypatch):
    define("{name: all, max_cost_usd: 10}", settings="if_unreachable: run")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://u@127.0.0.1:{closed.getsockname()[1]}/d"
        cli("run", *costing(1), env={"FULLSEND_OTEL_STORE": url})
        monkeypatch.setenv("FULLSEND_OTEL_STORE", postgres.new_database())
        assert cli("send").returncode == 1
    assert has(runs=0) and (run_dir() / "booking.json").exists()


@pytest.mark.parametrize(
    ("url", "warns"), [("sqlite:///tmp/b", True), ("sqlite:///b", False), ("sqlite:///~/b", False)]
)
def test_a_store_path_that_is_relative_by_mistake_is_warned_of(url, warns, monkeypatch, caplog):
    monkeypatch.setenv("HOME", os.getcwd())
    define("{name: all, max_runs: 9}", settings=f"store: {url}")
    spend(1, max_cost_usd=1)
    assert ("four slashes" in caplog.text) == warns
    assert Path("b").exists() != warns


@pytest.mark.parametrize(
    ("window", "inside", "reset"),
    [
        ("hour", "2028-02-29T23:00", "2028-03-01T00:00"),
        ("day", "2028-02-29T00:00", "2028-03-01T00:00"),
        ("week", "2026-12-28T00:00", "2027-01-04T00:00"),
        ("month", "2026-12-01T00:00", "2027-01-01T00:00"),
    ],
)
def test_windows_follow_the_utc_calendar(window, inside, reset):
    start, end = (datetime.fromisoformat(text).replace(tzinfo=UTC) for text in (inside, reset))
    moments = start.timestamp() - 1, start.timestamp(), end.timestamp() - 1, end.timestamp()
    before, first, last, after = (Account.of(Budget("b", (), window), {}, now) for now in moments)
    assert before.id != first.id == last.id != after.id
    assert first.resets_at == end


@pytest.mark.parametrize(
    ("budget", "settings", "cause"),
    [
        ("{name: a, max_cost_usd: -1}", "", r"budgets\[0\].max_cost_usd"),
        ("{name: a, max_cost_usd: '5 dollars'}", "", "plain number"),
        ("{name: a, max_runs: 1}", "timezone: Berlin", "IANA name"),
        ("{name: a, max_runs: 1}", "reserve: all", "reserve must be one of cap"),
        ("{name: a, max_cost_usd: .nan}", "", "finite"),
        ("{name: a, max_cost_usd: , max_runs: 3}", "", "max_cost_usd is empty"),
        ("{name: a, max_cost: 5}", "", "did you mean max_cost_usd"),
        ("{name: a}", "", "needs max_cost_usd or max_runs"),
        ("{max_runs: 1}", "", "name is missing"),
        ("{name: a, max_runs: 1.5}", "", "whole number"),
        ("{name: a, max_runs: 1, window: daily}", "", "window must be one of"),
        ("{name: a, max_runs: 1, per: repo}", "", "per must be a list"),
        ("{name: a, max_runs: 1, per: [repo]}", "", "--label repo=VALUE"),
        ("{name: a, max_runs: 1, per: [work_item]}", "", "--work-item-id"),
        ("{name: a, max_runs: 1}, {name: a, max_runs: 2}", "", "one name"),
        ("", "", "at least one"),
        ("{name: a, max_runs: 1, warn_at: 80}", "", "warn_at is a share"),
        ("{name: a, max_runs: 1, optional: maybe}", "", "optional must be one of"),
        ("{name: a, max_runs: 1, overrides: [{max_runs: 2}]}", "", "overrides needs per"),
        (PER_TEAM % "{taem: x, max_runs: 2}", "", "did you mean team"),
        (PER_TEAM % "{max_runs: 2}", "", "needs a value for team"),
        (PER_TEAM % "{team: x}", "", "needs one of max_cost_usd"),
        (PER_TEAM % "{team: x, max_cost_usd: }", "", "max_cost_usd is empty"),
        (PER_TEAM % "{team: x, max_runs: 2}, {team: x, max_runs: 3}", "", "same values"),
        ("{name: a, max_runs: 1}", "wait_seconds: -1", "wait_seconds"),
        ("{name: a, max_runs: 1}", "if_cost_unknown: hold", "release, keep"),
        ("{name: a, max_runs: 1}", "stor: x", "did you mean store"),
        ("{name: a, max_runs: 1}", f"store: mysql://u:{PASSWORD}@127.0.0.1/d", "store must be"),
        (
            "{name: a, max_runs: 1}",
            f"store: postgresql://u:x@{PASSWORD}@127.0.0.1/d",
            "store must be",
        ),
    ],
)
def test_a_bad_file_is_an_error(budget, settings, cause):
    define(budget, settings=settings)
    with pytest.raises(ConfigError, match=rf"budgets\.yaml.*{cause}") as caught:
        Run("test")
    assert PASSWORD not in str(caught.value)


def test_an_empty_value_is_warned_of(caplog):
    define("{name: a, max_runs: 1, window: }", settings="store:")
    Run("test")
    assert "budgets[0].window is empty" in caplog.text and "store is empty" in caplog.text


@pytest.mark.parametrize("listening", [False, True], ids=["closed", "silent"])
def test_an_unreachable_store_refuses_the_run(listening):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        if listening:
            nobody.listen()
        url = f"postgresql://u:{PASSWORD}@127.0.0.1:{nobody.getsockname()[1]}/d?password={PASSWORD}"
        define("{name: all, max_cost_usd: 10}", settings=f"store: {url}")
        done, listing = cli("run", "touch", "ran"), cli("budgets")
    assert done.returncode == 124 and not Path("ran").exists()
    assert listing.returncode == 1
    assert "make the budget store reachable" in done.stderr
    assert PASSWORD not in done.stderr + listing.stderr + str(metrics())


def test_spend_that_could_not_be_booked_is_booked_by_send(store, request, collector):
    define("{name: all, max_cost_usd: 10}", settings="if_unreachable: run")
    blocker = Path(os.environ["XDG_STATE_HOME"])
    request.getfixturevalue("postgres").crash() if store else blocker.write_text("")
    try:
        done = cli("run", "--max-cost-usd", 3, *costing(2))
        assert done.returncode == 0 and "fullsend-otel send" in done.stderr
        assert PASSWORD not in (run_dir() / "booking.json").read_text()
        assert cli("send", env=collector.env).returncode == 1
    finally:
        request.getfixturevalue("postgres").start() if store else blocker.unlink()
    for _ in range(2):
        assert cli("send", env=collector.env).returncode == 0
        assert has(spent_usd=2, reserved_usd=0, runs=1)


def start_24(script):
    agent = ["sh", "-c", f"echo $PPID >> admitted; {script}", "sh", *costing(0.25)]
    argv = [
        *forked_command(),
        "run",
        "--no-proxy",
        "--soft-cap",
        "--max-cost-usd=0.25",
        "-q",
        *agent,
    ]
    return [subprocess.Popen(argv, stdin=subprocess.DEVNULL) for _ in range(24)]


def refused_for_money():
    finished = [each for each in run_dirs() if (each / "metrics.json").exists()]
    return sum("has nothing left" in metrics(each)["reason"] for each in finished)


def test_of_24_runs_at_once_exactly_8_fit(store):
    define("{name: all, max_cost_usd: 2}")
    if store:  # The strictest default that a database can have.
        name, level = store.rpartition("/")[2], "default_transaction_isolation = serializable"
        database_at(store).transact(
            lambda db: db.exec_driver_sql(f"ALTER DATABASE {name} SET {level}")
        )
    processes = start_24('"$@"')
    assert sorted(process.wait() for process in processes) == [0] * 8 + [124] * 16
    assert refused_for_money() == 16
    assert has(spent_usd=2, reserved_usd=0, runs=8)


def test_nothing_is_lost_or_booked_twice_through_kills_and_a_restart(store, request, collector):
    define("{name: all, max_cost_usd: 2}")
    wait = "until [ -f {} ]; do sleep 0.1; done".format
    processes = start_24(f'{wait("spend")}; "$@"; {wait("end")}')
    try:
        wait_for(lambda: refused_for_money() == 16, 120)
        wait_for(lambda: len(Path("admitted").read_text().split()) == 8)
        if store:
            request.getfixturevalue("postgres").crash()
        Path("spend").touch()
        outputs = Path("runs").glob
        wait_for(lambda: sum(bool(f.read_text()) for f in outputs("*/*/output.jsonl")) == 8)
        for pid in Path("admitted").read_text().split()[:3]:
            os.kill(int(pid), signal.SIGKILL)
        if store:
            request.getfixturevalue("postgres").start()
    finally:
        Path("spend").touch()
        Path("end").touch()
    assert sorted(process.wait() for process in processes) == [0] * 5 + [124] * 16 + [137] * 3
    for _ in range(2):
        assert cli("send", env=collector.env).returncode == 0
        assert has(spent_usd=2, reserved_usd=0, runs=8)
    assert sum(metrics(each)["spend_usd"] for each in run_dirs()) == 2

"""What a shared budget keeps of a run whose cost is not known in full."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import cli, faulty_api, metrics, python, wait_for
from support.budgets import accounts, define, has, running, select, spend
from support.faulty_api import ask, gated


@pytest.fixture
def api():
    with faulty_api.faulty_api() as server:
        yield server


def start(api, arguments, *plans):
    argv = [sys.executable, "-P", faulty_api.__file__, "hook", api.url]
    return subprocess.Popen([*argv, json.dumps(arguments), json.dumps([plans])])


@pytest.mark.parametrize(
    ("setting", "silent", "half_known"), [("", 2, 0), ("keep", 2, 1.5), ("release", 0, 0)]
)
def test_the_reservation_of_a_run_that_showed_no_usage_is_kept(store, setting, silent, half_known):
    define("{name: all, max_cost_usd: 9}", settings=setting and f"if_cost_unknown: {setting}")
    with Run(max_cost_usd=2):
        pass
    assert has(kept_usd=0), "no agent ran"
    cli("run", "--no-proxy", "--max-cost-usd", 2, "true")
    assert has(kept_usd=silent, unconfirmed_usd=0, left_usd=9 - silent)
    with Run(max_cost_usd=2, max_iterations=2) as run:
        for iteration in run:
            if iteration.number == 1:
                iteration.record(cost_usd=0.5)
    assert has(kept_usd=silent + half_known)


@pytest.mark.parametrize(("before", "kept"), [(0, 2), (0.5, 0)], ids=["silent", "with a cost"])
def test_a_killed_run_keeps_its_reservation_only_if_it_showed_no_usage(before, kept):
    define("{name: all, max_cost_usd: 9}", settings="lease_seconds: 1")
    with running("--max-cost-usd", 2, before=before):
        booked = [{"booked_nanos": before * 10**9, "keeps_all": int(not before)}]
        wait_for(lambda: select("", "SELECT booked_nanos, keeps_all FROM fullsend_holds") == booked)
    wait_for(lambda: has(kept_usd=kept, reserved_usd=kept))
    cli("send")
    assert has(kept_usd=kept, spent_usd=before)


@pytest.mark.proxy
@pytest.mark.parametrize(("setting", "kept"), [("", 0.3), ("if_cost_unknown: release", 0)])
def test_unconfirmed_money_is_kept_unless_the_file_releases_it(api, setting, kept):
    define("{name: all, max_cost_usd: 1}", settings=setting)
    with gated("hook", api.url, max_cost_usd=1) as (run, client):
        ask(client, api.url, max_tokens=30_000, server="drops")
    (account,) = accounts()
    assert account["unconfirmed_usd"] == account["kept_usd"] == pytest.approx(kept, abs=0.001)
    assert account["left_usd"] == pytest.approx(1 - kept, abs=0.001)
    assert ("is unconfirmed" in cli("budgets").stdout) == bool(kept)
    (row,) = select("", "SELECT unconfirmed_usd FROM fullsend_runs")
    assert row["unconfirmed_usd"] == run.result.unconfirmed_usd


@pytest.mark.proxy
def test_the_store_keeps_what_a_killed_run_had_in_flight_without_send(api):
    define("{name: all, max_cost_usd: 1}", settings="lease_seconds: 1")
    with start(api, {"max_cost_usd": 1}, {"max_tokens": 30_000, "server": "waits"}) as process:
        wait_for(lambda: api.limits)
        wait_for(lambda: select("", "SELECT 1 FROM fullsend_holds WHERE unconfirmed_nanos > 0"))
        process.kill()
    wait_for(lambda: accounts()[0]["unconfirmed_usd"] == pytest.approx(0.3, abs=0.001))
    # It may also have spent what it had drawn ahead, which only its run directory can rule out.
    assert 0.5 < accounts()[0]["left_usd"] < 0.7
    cli("send")
    assert accounts()[0]["left_usd"] == pytest.approx(0.7, abs=0.001)


@pytest.mark.proxy
def test_errors_keep_nothing(api):
    define("{name: all, max_cost_usd: 1}", settings="if_cost_unknown: keep")
    with gated("proxy", api.url, max_cost_usd=1) as (_, client):
        assert ask(client, api.url, server="errs") == 529
    assert has(left_usd=1, unknown_cost_runs=0)


@pytest.mark.proxy
def test_no_request_is_admitted_on_a_lapsed_reservation(api):
    define("{name: all, max_cost_usd: 1}", settings="lease_seconds: 2")
    first, second = {"max_tokens": 300, "server": "waits"}, {"max_tokens": 90_000, "tokens": 90_000}
    with start(api, {"max_cost_usd": 1}, first, second) as process:
        wait_for(lambda: api.limits)
        wait_for(lambda: select("", "SELECT 1 FROM fullsend_holds WHERE unconfirmed_nanos > 0"))
        process.send_signal(signal.SIGSTOP)
        try:
            api.go.set()
            wait_for(lambda: accounts()[0]["kept_usd"])
            spend(0.9, max_cost_usd=0.9, output_dir="other")
        finally:
            process.send_signal(signal.SIGCONT)
    assert 0.09 < api.served() <= 0.1 and metrics()["stop_reason"] == "shared_budget"


@pytest.mark.proxy
@pytest.mark.parametrize(("setting", "status"), [("refuse", 402), ("run", 200)])
def test_a_reservation_that_cannot_be_renewed_ends_the_requests(api, setting, status, caplog):
    settings = f"lease_seconds: 1\nif_unreachable: {setting}\nstore: sqlite:///folder/store"
    define("{name: all, max_cost_usd: 1}", settings=settings)
    with gated("hook", api.url, max_cost_usd=1) as (_, client):
        Path("folder").rename("gone")
        Path("folder").touch()
        wait_for(lambda: "cannot be used" in caplog.text)
        statuses = [ask(client, api.url, delay=0.4) for _ in range(4)]
    assert statuses[-1] == status
    assert ("reservation has lapsed" in caplog.text) == (status == 402)


def test_no_iteration_of_an_inner_block_starts_on_a_lapsed_reservation():
    define("{name: all, max_cost_usd: 1}", settings="lease_seconds: 1")
    program = python("""
        from fullsend_otel import Run
        with Run(max_cost_usd=1, budgets="budgets.yaml") as outer, outer.iteration():
            with Run(max_iterations=9) as inner:
                for iteration in inner:
                    iteration.record(cost_usd=0.1)
                    while not os.path.exists("go"): time.sleep(0.02)
    """)
    with subprocess.Popen(program) as process:
        wait_for(lambda: [each["spent_usd"] for each in accounts()] == [0.1])
        process.send_signal(signal.SIGSTOP)
        try:
            Path("go").touch()
            wait_for(lambda: not accounts()[0]["reserved_usd"])
            spend(0.9, max_cost_usd=0.9)
        finally:
            process.send_signal(signal.SIGCONT)
    assert has(spent_usd=1)

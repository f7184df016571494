"""The ledger neither loses nor invents money."""

import shutil
import signal
import socket
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from fullsend_otel import Run
from fullsend_otel._budgets.database import Database, StoreError, database_at
from fullsend_otel._budgets.ledger import Claim, Step, answer_claims
from fullsend_otel._core.shared_budget import NANO, Account, Budget, Share

from support import cli, costing, events, metrics, wait_for
from support.budgets import accounts, define, has, spend, started
from support.postgres import PASSWORD, pgbouncer

SHORT_LEASE = "if_cost_unknown: release\nlease_seconds: 2\nstore: sqlite:///store"


ACCOUNT = Account.of(Budget("all", max_nanos=5 * NANO, max_runs=2), {}, 0)


def claim(run_id, step, cap=0, spent=0, drawn=None, held=0, **more):
    """A claim, in dollars, on a budget of $5 and 2 runs."""
    drawn = cap if drawn is None else drawn
    share = Share(ACCOUNT, spent=spent * NANO, held=held * NANO, drawn=drawn * NANO)
    more.setdefault("ahead", (cap - spent) * NANO)
    return Claim(step, run_id, run_id, [share], lease_seconds=60, **more)


@pytest.fixture
def ledger(store):
    """Answers claims at a given time, in one transaction. Gives the last one's answer."""
    return lambda now, *claims: database_at(store).transact(
        lambda db: answer_claims(db, claims, now)[-1]
    )


def drawn(answer):
    return answer.shares[ACCOUNT.id][0] / NANO


def test_reserving_and_booking_are_safe_to_repeat(ledger):
    for _ in range(2):
        assert drawn(ledger(1, claim("r", Step.ADMIT, 5, drawn=0))) == 5
    for _ in range(2):
        ledger(2, claim("r", Step.RENEW, 5, spent=4))
    for _ in range(2):
        (balance,) = ledger(3, claim("r", Step.SETTLE, 5, spent=3)).balances
    assert balance.spent == 3 * NANO and balance.reserved == 0 and balance.runs == 1


def test_claims_in_one_transaction_do_not_get_the_same_money(ledger):
    first, second, third = (claim(name, Step.ADMIT, 3, drawn=0) for name in "abc")
    assert drawn(ledger(1, first, second)) == 2
    assert ledger(2, third).refusing


def test_a_draw_gets_all_that_it_needs_or_nothing_more(ledger):
    def draw(name, step, needed, **more):
        return claim(name, step, draws=True, needed=needed * NANO, **more)

    assert drawn(ledger(1, draw("a", Step.ADMIT, 3))) == 3
    short = ledger(2, draw("b", Step.ADMIT, 3))
    assert short.shares[ACCOUNT.id] == (0, 5 * NANO) and short.available == 2 * NANO
    gives_back = draw("a", Step.RENEW, 0, spent=1, drawn=1, ahead=0)
    assert ledger(3, draw("b", Step.RENEW, 3)).shares[ACCOUNT.id] == (0, 5 * NANO)
    assert ledger(4, gives_back, draw("b", Step.RENEW, 3)).shares[ACCOUNT.id] == (
        3 * NANO,
        4 * NANO,
    )


def test_a_run_whose_clock_is_behind_learns_that_its_lease_lapsed(ledger):
    ledger(1, claim("slow", Step.ADMIT, 5, drawn=0))
    assert drawn(ledger(100, claim("fast", Step.ADMIT, 3, drawn=0))) == 3
    for _ in range(2):
        assert drawn(ledger(30, claim("slow", Step.RENEW, 5, spent=1))) == 2


def test_a_run_that_started_without_the_store_gets_only_what_is_left(ledger):
    ledger(1, claim("other", Step.ADMIT, 4, drawn=0))
    assert drawn(ledger(2, claim("late", Step.RENEW, 5))) == 1


def test_an_admission_that_no_run_took_up_gives_its_slot_back(ledger):
    for run_id in ("started", "vanished"):
        ledger(1, claim(run_id, Step.ADMIT, 1, drawn=0))
    ledger(2, claim("started", Step.RENEW, 1))
    assert ledger(30, claim("early", Step.ADMIT, 1, drawn=0)).refusing
    assert not ledger(100, claim("later", Step.ADMIT, 1, drawn=0)).refusing
    assert ledger(101, claim("last", Step.ADMIT, 1, drawn=0)).refusing


def test_work_that_was_given_up_on_is_not_committed(store):
    database = database_at(store)
    database.transact(lambda db: db.exec_driver_sql("CREATE TABLE late (n INTEGER)"))

    def slow(db):
        db.exec_driver_sql("INSERT INTO late VALUES (1)")
        wait_for(Path("given up").exists)

    with pytest.raises(StoreError, match="did not answer in time"):
        database.transact(slow, busy_seconds=0.5)
    Path("given up").touch()
    if store:
        database.transact(lambda db: db.exec_driver_sql("LOCK TABLE late"))
    assert database.transact(lambda db: db.exec_driver_sql("SELECT * FROM late").all()) == []


def test_a_run_that_was_refused_while_its_commit_waited_is_withdrawn(monkeypatch):
    define("{name: all, max_cost_usd: 50, max_runs: 2}", settings="store: sqlite:///store")
    spend(1, max_cost_usd=1)
    with closing(sqlite3.connect("store", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM fullsend_accounts").fetchall()  # This holds up any commit.
        with monkeypatch.context() as patch:
            patch.setattr(Database.transact, "__defaults__", (3, 3))
            assert "did not answer in time" in spend(1, max_cost_usd=5).reason
    wait_for(lambda: has(runs=1, reserved_usd=0))
    assert spend(1, max_cost_usd=1).spend_usd == 1


def pause_past_lease(process, store):
    """Stop the run between two transactions, since within one it would keep the store locked."""

    def stopped_outside_a_transaction():
        process.send_signal(signal.SIGCONT)
        time.sleep(0.05)
        process.send_signal(signal.SIGSTOP)
        if store:  # The server ends the transaction of a client that is silent.
            return True
        with closing(sqlite3.connect("store", timeout=0.1)) as db, suppress(sqlite3.Error):
            return db.execute("BEGIN EXCLUSIVE")
        return False

    wait_for(Path("started").exists)
    wait_for(stopped_outside_a_transaction)
    Path("go").touch()
    wait_for(lambda: has(reserved_usd=0))


@pytest.mark.parametrize(("taken", "spent"), [(5, 0), (3, 2), (0, 5)])
def test_a_run_that_outlives_its_lease_gets_only_what_is_left(store, taken, spent):
    define("{name: all, max_cost_usd: 5}", settings=SHORT_LEASE)
    agent = """
        test -e started && exec echo '{"total_cost_usd": 1}'
        touch started; until [ -e go ]; do sleep 0.1; done; echo '{"total_cost_usd": 0}'
    """
    flags = "--no-proxy", "--max-cost-usd", 5, "--max-iterations", 9, "--validate", "false"
    with started("run", *flags, "--", "sh", "-c", agent) as process:
        pause_past_lease(process, store)
        cli("run", "--output-dir", "other", "--max-cost-usd", 5, *costing(taken))
        process.send_signal(signal.SIGCONT)
        said = process.communicate()[1]
    assert metrics()["spend_usd"] == spent and has(spent_usd=5)
    assert metrics()["stop_reason"] == ("shared_budget" if taken else "max_cost_usd")
    assert ("reservation had lapsed" in said) == bool(taken)
    assert ("fullsend.shared_budget_reduced" in events()) == bool(taken)


def test_a_hard_cap_interrupts_a_run_whose_reservation_is_gone(store):
    define("{name: all, max_cost_usd: 5}", settings=SHORT_LEASE)
    agent = "touch started; sleep 600"
    with started("run", "--no-proxy", "--max-cost-usd", 5, "--", "sh", "-c", agent) as process:
        pause_past_lease(process, store)
        cli("run", "--output-dir", "other", "--max-cost-usd", 5, *costing(5))
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 124
    assert metrics()["stop_reason"] == "shared_budget" and has(spent_usd=5)


@pytest.mark.parametrize("ending", ["finished", "killed"])
def test_an_old_copy_of_a_run_lowers_nothing(store, ending):
    define("{name: all, max_cost_usd: 10}")
    with Run("test", max_cost_usd=5) as run, run.iteration() as iteration:
        iteration.record(cost_usd=1)
        for copy in ("during", "after"):
            shutil.copytree("runs", copy)
        iteration.record(cost_usd=2)
        wait_for(lambda: has(spent_usd=3))
        if ending == "killed":
            assert "booked 1" in cli("send", "during").stderr
            assert has(spent_usd=3, runs=1)
            iteration.record(cost_usd=1)
            wait_for(lambda: has(spent_usd=4, reserved_usd=1))
    assert "booked 1" in cli("send", "after").stderr
    assert has(spent_usd=run.result.spend_usd, reserved_usd=0, runs=1, unknown_cost_runs=0)


@pytest.mark.parametrize("variable", ["GITHUB_REPOSITORY", "CI_PROJECT_PATH"])
def test_the_same_number_in_two_repositories_has_two_accounts(variable):
    define("{name: pr, per: [work_item], max_runs: 1}")
    statuses = [
        cli("run", "true", env={"PR_NUMBER": "7", variable: repository}).returncode
        for repository in ("acme/api", "acme/web", "acme/api")
    ]
    assert statuses == [0, 0, 124]


@pytest.mark.postgres
def test_many_budgets_work_behind_pgbouncer(postgres, monkeypatch):
    define(*(f"{{name: b{number}, max_cost_usd: 10}}" for number in range(8)))
    with pgbouncer(postgres, postgres.new_database()) as url:
        monkeypatch.setenv("FULLSEND_OTEL_STORE", url)
        assert [spend(1, max_cost_usd=2).spend_usd for _ in range(3)] == [2, 2, 2]
        assert cli("grant", "b0", "--usd", 1, "--reason", "r").returncode == 0
        assert [each["spent_usd"] for each in accounts()] == [6] * 8


@pytest.mark.postgres
def test_a_database_in_the_sql_ascii_encoding_works(postgres, monkeypatch):
    define("{name: é, max_cost_usd: 10}")
    url = postgres.new_database("-E", "SQL_ASCII", "-l", "C", "-T", "template0")
    monkeypatch.setenv("FULLSEND_OTEL_STORE", url)
    spend(1, max_cost_usd=1)
    assert has(spent_usd=1)


def test_any_error_names_its_cause_but_no_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"u:{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(StoreError, match="Connection refused"):
            database_at(f"postgresql://{address}/d").transact(print, connect_seconds=1)
    with pytest.raises(StoreError, match=r"TypeError: .*'NoneType'"):
        database_at("").transact(lambda db: len(None))

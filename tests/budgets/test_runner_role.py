"""The PostgreSQL role of docs/guides/daily-budget.md."""

import json

import psycopg
import pytest

from fullsend_otel._budgets.database import database_at
from fullsend_otel._budgets.orders import claim_resume

from support import cli, costing, example
from support.budgets import define
from support.postgres import PASSWORD

pytestmark = pytest.mark.postgres


def test_runs_work_under_the_role_and_only_the_owner_can_grant(postgres):
    define(
        "{name: daily, per: [user], window: day, max_cost_usd: 1}",
        "{name: pr, per: [work_item], max_cost_usd: 9, optional: true}",
    )
    url = postgres.new_database()
    lead = {"FULLSEND_OTEL_STORE": url}
    person = {"FULLSEND_OTEL_STORE": url.replace(f"test:{PASSWORD}", "fullsend_runner:choose-one")}
    assert cli("budgets", env=lead).returncode == 0
    with psycopg.connect(url) as db:
        db.execute(example("guides/daily-budget.md", "sql"))

    def run(*flags):
        return cli("run", "--no-proxy", "--label=user=ann", *flags, *costing(0.9), env=person)

    first = run("--max-cost-usd=1", "--work-item-id=acme/api#7")
    assert first.returncode == 0 and "store" not in first.stderr, first.stderr
    assert "90% used" in first.stderr
    grant = "grant daily user=ann --usd 5 --reason x"
    for command in (grant, "freeze daily user=ann --reason x"):
        refused = cli(*command.split(), env=person)
        assert refused.returncode == 1 and "permission denied" in refused.stderr
    assert cli(*grant.split(), env=lead).returncode == 0
    assert run("--max-cost-usd=1").returncode == 0
    status = json.loads(cli("status", "--label=user=ann", "--format=json", env=person).stdout)
    assert (status["spend_usd"], status["remaining_usd"]) == (1.8, 4.2)
    assert claim_resume(database_at(person["FULLSEND_OTEL_STORE"]), "stopped", "new") == "new"

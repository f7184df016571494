"""A run that burns money is seen, alerted on and stopped from another home directory."""

import json
from pathlib import Path

import pytest

from stack import real_runs
from stack.grafana_queries import ask
from stack.watched import eventually
from support import cli

pytestmark = pytest.mark.stack

BURN = """for usd in $(seq 200); do echo "{\\"total_cost_usd\\": $usd}"; sleep 1; done"""


def test_a_burning_run_is_seen_alerted_on_and_stopped(stack):
    store = Path("budgets.sqlite").absolute()
    Path("budgets.yaml").write_text(
        f"{{store: 'sqlite:///{store}', budgets: [{{name: all, max_cost_usd: 5000}}]}}"
    )
    home = {"HOME": str(Path("on-call").absolute()), "XDG_STATE_HOME": "", "FULLSEND_OTEL_DIR": ""}
    fleet = "--budgets", "budgets.yaml"
    process = real_runs.start(stack, "burner", BURN, *fleet, "--label=team=web", "--soft-cap")
    try:
        assert "burner spent the most" in stack.description("FullsendSpendRateHigh")
        assert stack.spend()["burner"] > 10
        assert [each["metric"]["agent"] for each in ask(stack, "Live runs")] == ["burner"]
        assert cli("ps", env=home).stdout == ""
        (seen,) = json.loads(cli("ps", *fleet, "--format=json", env=home).stdout)
        assert seen["usd_per_minute"] > 10
        assert cli("stop", "--label=team=web", "--reason=burn", *fleet, env=home).returncode == 0
        assert process.wait() == 124
    finally:
        process.kill()

    run = real_runs.metrics("burner")
    assert (run["run_id"], run["stop_reason"]) == (seen["run_id"], "stopped")
    assert stack.spend() == {"burner": run["spend_usd"]}
    sent = "sum by (fullsend_label_team) (fullsend_spend_total)"
    eventually(lambda: stack.values(sent, by="fullsend_label_team") == {"web": run["spend_usd"]})
    assert ask(stack, "Live runs") == []
    assert stack.firing() == [("FullsendSpendRateHigh", "")]

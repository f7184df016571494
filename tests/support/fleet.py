"""Runs with chosen times and figures, for reports."""

import json
from itertools import count
from pathlib import Path

from support import cli, metrics, python, run_dirs


class Fleet:
    """Writes runs that have only a metrics.json, and are verified by default."""

    def __init__(self):
        self._numbers = count()

    def add(self, started, usd, **keys):
        run_id = f"fs-fle-{next(self._numbers):012x}"
        run = {"run_id": run_id, "agent": "code", "started_at": str(started), "iterations": 1}
        run |= {"format_version": 1, "outcome": "complete", "cost_source": "reported"}
        run |= {"total_cost_usd": usd, "spend_usd": usd}
        (folder := Path("runs", run_id)).mkdir(parents=True)
        (folder / "metrics.json").write_text(json.dumps(run | keys))
        return run_id


def resumed_job():
    """Return the ids of a run that its cap stopped at $0.50, and of its second try."""
    flags = "--name=fix", "--max-cost-usd=0.5", "--soft-cap", "--max-iterations=3"
    second_try = "--validate=test -e tried || ! touch tried"
    assert cli("run", *flags, second_try, "--", *python("cost(0.5)")).returncode == 124
    assert cli("resume", "--usd", 1).returncode == 0
    runs = sorted(map(metrics, run_dirs()), key=lambda run: run["started_at"])
    return [run["run_id"] for run in runs]

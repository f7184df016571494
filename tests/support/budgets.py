"""What the tests of shared budgets share."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

from fullsend_otel import Run
from fullsend_otel._budgets.database import database_at
from fullsend_otel._budgets.history import history_id
from fullsend_otel._budgets.migrations import migrate
from fullsend_otel._budgets.shared import SharedBudgets
from fullsend_otel._cli.commands import budgets

from support import COMMAND, cli, python, wait_for


def define(*budgets, settings=""):
    Path("budgets.yaml").write_text(f"{settings}\nbudgets: [{', '.join(budgets)}]")


def accounts(*flags, env=None):
    """What `budgets` shows. Without flags or an environment, that needs no new process."""
    if not (flags or env):
        balances = SharedBudgets(Path("budgets.yaml")).balances(time.time())
        return list(map(budgets.account_row, balances))
    done = cli("budgets", "--format", "json", *flags, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["budgets"]


def has(*flags, env=None, **expected):
    """Whether the only account has these figures. A test that fails shows what it had."""
    (account,) = accounts(*flags, env=env)
    print(account)
    return {key: account[key] for key in expected} == expected


def spend(each, **arguments):
    with Run("test", **{"max_iterations": 100, **arguments}) as run:
        for iteration in run:
            iteration.record(cost_usd=each)
    return run.result


def overspend_lately(budget):
    """Gives the default store days so costly that even a window's last minute passes its limit."""
    days = [(date.today() - timedelta(back)).isoformat() for back in range(1, 11)]
    rows = [(history_id(budget, {}), day, 10**17) for day in days]
    database = database_at("")
    database.transact(migrate)
    adding = "INSERT INTO fullsend_daily_spend VALUES (?, ?, ?)"
    database.transact(lambda db: db.exec_driver_sql(adding, rows))


def select(store, query):
    return database_at(store).transact(
        lambda db: [row._asdict() for row in db.exec_driver_sql(query)]
    )


@contextmanager
def started(*arguments, env=None):
    """The command in the background. It is killed when the block ends."""
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    argv = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(argv, env=os.environ | (env or {}), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def running(*flags, before=0, after=0, env=None):
    """A run that has spent `before`, and that takes its total to `after` once `go` exists.

    It only prints its cost, so it reserves its cap.
    """
    agent = python(f"""
        if {before}: cost({before})
        open("started", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
        cost({after or before})
    """)
    with started("run", "-q", "--no-proxy", *flags, "--", *agent, env=env) as process:
        wait_for(Path("started").exists)
        yield process

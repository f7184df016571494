from __future__ import annotations

import os

from fullsend_otel._run.environment import run_variables
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun

_OURS = ("FULLSEND_RUN_DIR", "FULLSEND_REMAINING_USD")
# This run books all that its children spend, and the store's URL holds a password.
_SHARED_BUDGETS = ("FULLSEND_OTEL_BUDGETS", "FULLSEND_OTEL_STORE")


def child_environment(run: LiveRun, iteration: LiveIteration) -> dict[str, str]:
    """The variables of an agent or a validation."""
    withheld = (*_OURS, *_SHARED_BUDGETS) if run.options.budgets else _OURS
    inherited = {name: value for name, value in os.environ.items() if name not in withheld}
    return {**inherited, **run_variables(run, iteration)}

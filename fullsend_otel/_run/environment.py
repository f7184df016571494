"""The variables that a run's children get."""

from __future__ import annotations

from decimal import Decimal

from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun


def run_variables(run: LiveRun, iteration: LiveIteration) -> dict[str, str]:
    env = {
        "TRACEPARENT": run.tracing.traceparent(iteration.state.span_id),
        "FULLSEND_ITERATION": str(iteration.state.number),
    }
    if run.recorder.path:
        env["FULLSEND_RUN_DIR"] = str(run.recorder.path)
    if (remaining := run.remaining_usd()) is not None:
        env["FULLSEND_REMAINING_USD"] = f"{Decimal(f'{remaining:.12g}'):f}"
    for observer in run.observers:
        env |= observer.environment()
    return env

"""Says in words why a run stopped and what to do next."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from fullsend_otel._core.limits import DOLLAR_LIMITS, PLAN_LIMIT, Limits, Remaining
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.text import dollars, plural
from fullsend_otel._core.usage import CAUTIOUS, PlanWindow, Usage

PRICES_FLAG = "--prices (prices= in Python)"
GIVE_A_PRICE = f"give the model's price with {PRICES_FLAG}, then run again"
# Records from before the field `unchecked` are known by this end of their reason.
UNCHECKED = ", and nothing checked its work"
# Asks an agent for its last answer.
NOTE = (
    "[fullsend-otel] The budget for this run is spent. Call no more tools. "
    "Give your last answer now, and keep it short: say what is done and what remains."
)
LEAVE_AND_RESUME = "To go on, leave the session and run: fullsend-otel resume"


_REASONS = {
    "verified": "the work was verified",
    "unverified": "the loop was left with no verified result",
    "error": "an error ended the run",
    "cancelled": "the run was cancelled",
    "killed": "the process died before the run ended",
}
_NEXT_STEPS = {
    "verified": "",
    "max_iterations": "find out why the last iteration failed, then fix the task or raise "
    "max_iterations",
    "unverified": "check the work, and call succeed() on an iteration once it is verified",
    "error": "fix the error and run again",
    "cancelled": "check what the agent left half done, then run again",
    "killed": "check what the agent left half done, then run again",
    "stuck": "read the agent's last answer for what it lacks, change the task, then run again",
    "stopped": "ask the person who stopped it, and check what the agent left half done",
    PLAN_LIMIT: "wait for the window to reset or raise max_plan_percent, then go on",
    "timeout": "narrow the task or raise timeout_minutes, then run again",
    "shared_budget": "ask the budget's owner for a grant, or wait if it resets",
}


def limits_reached(limits: Limits, usage: Usage, unconfirmed_usd: float) -> str:
    """Say which limits are reached, with their figures, or return "" if none is.

    `usage` includes what is unconfirmed.
    """
    hit = limits.hit(usage)
    reached = []
    for name, used, limit in limits.usage_by_limit(usage):
        if name not in hit:
            continue
        if name in DOLLAR_LIMITS:
            reached.append(f"{name} reached ({dollars(used)} of {dollars(limit)})")
        else:
            reached.append(f"{name} reached ({used:,} of {limit:,})")
    if not reached:
        return ""
    return ", ".join(reached) + _still_reserved(unconfirmed_usd)


def refusal(limit: str, most: Usage, remaining: Remaining, unconfirmed_usd: float) -> str:
    """Say why a request was not sent: the `most` that it could use, and what was left."""
    if limit == "max_tokens":
        need = f"could use {most.tokens.total:,} tokens, and {remaining.tokens:,.0f} were"
    elif limit in DOLLAR_LIMITS:
        need = f"could cost {dollars(most.spend_usd)}, and {dollars(remaining.usd)} was"
    else:
        return f"the next request was not sent, as {limit} was reached"
    text = f"the next request was not sent: it {need} left of {limit}"
    return text + _still_reserved(unconfirmed_usd)


def cut(limit: str, unconfirmed_usd: float) -> str:
    """Say that a reply was cut short at a limit."""
    text = f"a reply was cut short, as it had used what was left of {limit}"
    return text + _still_reserved(unconfirmed_usd)


def too_little_left(limit: str) -> str:
    """Say that a limit leaves only enough for last answers."""
    return f"too little was left of {limit} for more work"


def wrapped_up(limit: str) -> str:
    """Say that the agent was asked to wrap up because of a limit."""
    return f"{too_little_left(limit)}, so the agent was asked to wrap up"


def plan_used_up(limits: Limits, windows: Iterable[PlanWindow]) -> str:
    """Say which window of a plan has reached the limit. Of several, it is the last to reset."""
    window = max(limits.full_windows(windows), key=lambda each: each.resets_at, default=None)
    if not window:
        return ""
    text = (
        f"{PLAN_LIMIT} ({limits.max_plan_percent:g}) reached: the plan's {window.name} window is "
        f"{window.percent:g}% used"
    )
    if not window.resets_at:
        return text
    return (
        f"{text}, and resets at {datetime.fromtimestamp(window.resets_at, UTC):%Y-%m-%d %H:%M} UTC"
    )


def _still_reserved(usd: float) -> str:
    """Return a clause about unconfirmed dollars, or "" if there are none."""
    return f"; {dollars(usd)} stays reserved for requests whose end was not seen" if usd else ""


def unpriced(models: Mapping[str, Usage]) -> str:
    """Say which of the models have no price, and how to give one."""
    names = [model for model, usage in models.items() if usage.unpriced_tokens]
    if not any(names):
        return f"the model is not known; name it with --model, or price it with {PRICES_FLAG}"
    names = [name for name in names if name]
    return f"{', '.join(names)} has no known price; give one with {_line_to_add(names[0])}"


def _line_to_add(model: str) -> str:
    """Name the flag for prices, and the line that its file needs for this model."""
    is_plain = re.fullmatch(r"[a-zA-Z][\w./:@-]*\w", model)
    key = model if is_plain else json.dumps(model or "*", ensure_ascii=False)
    return (
        f"{PRICES_FLAG}, in a file with the line `{key}: {{input: N, output: N}}` in dollars per "
        f"million tokens, or `{key}: {{like: MODEL}}`"
    )


def unpriced_units(model: str, units: list[str]) -> str:
    """Say which of a model's fees or kinds of token have no price."""
    names = " and ".join(unit.replace("_", " ") for unit in units)
    return f"no price is known for the {names} of {model or 'the model'}"


def uncountable_iteration(number: int, models: Mapping[str, Usage]) -> str:
    """Say that the cap cannot count iteration `number`, as a model has no price."""
    return f"the cap cannot count iteration {number}: {unpriced(models)}"


def cautious_rate(model: str) -> str:
    """Say that a model with no price is charged at the cautious rate, and what that rate is."""
    rates = CAUTIOUS.base
    return (
        f"{model or 'the model'} has no known price, so it is charged at ${rates.input:g} for a "
        f"million input tokens and ${rates.output:g} for output; "
        f"give its price with {_line_to_add(model)}"
    )


def lower_bound(cause: str) -> str:
    """Say that the cost shown is a lower bound, and why."""
    return f"the real cost may be higher than the one shown: {cause}"


def reason(start: RunStart, state: RunState) -> str:
    """Say why a run stopped."""
    if state.stop_reason == PLAN_LIMIT and (why := plan_used_up(start.limits, state.plan_windows)):
        return why
    if state.detail:
        return state.detail
    if state.stop_reason == "max_iterations":
        return f"no verified result after {plural(state.iterations, 'iteration')}"
    if state.stop_reason == "timeout":
        minutes = start.limits.timeout_minutes
        return f"iteration {state.iterations} ran past timeout_minutes ({minutes:g})"
    if start.limits.hit(state.usage) == [state.stop_reason] == ["shared_budget"]:
        spent = dollars(state.usage.spend_usd)
        held = dollars(start.limits.shared_budget or 0)
        budget = f"shared budget {state.shared_budget}".rstrip()
        return f"{spent} has used up the {held} that this run reserved of {budget}"
    return (
        _REASONS.get(state.stop_reason)
        or limits_reached(start.limits, state.counted, state.unconfirmed_usd)
        or f"{state.stop_reason} interrupted iteration {state.iterations}"
    )


def next_step(start: RunStart, state: RunState) -> str:
    """Say what to do after a run has stopped, or return "" if there is nothing to do."""
    hit = state.limits_hit(start.limits)
    advice = _NEXT_STEPS.get(state.stop_reason)
    if advice is None:
        advice = (
            f"narrow the task or raise {' and '.join(hit or [state.stop_reason])}, then run again"
        )
    if state.advice:
        advice = state.advice
    elif state.stop_reason == "unverified" and start.imported:
        advice = "see the job's log for whether the work was verified"
    elif state.stop_reason == "shared_budget" and not (state.shared_budget or hit):
        advice = "make the budget store reachable, then run again"
    elif state.stop_reason == "shared_budget" and hit and not start.limits.max_cost_usd:
        advice = f"give the run a max_cost_usd to reserve more; if nothing is left, {advice}"
    if advice and start.steps and (left := len(start.steps) - state.steps_done):
        advice += f" (the new run needs only the {plural(left, 'remaining step')})"
    return advice

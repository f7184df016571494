"""Makes a run's status, and the text that tells a person why a request was refused."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fullsend_otel._core import explain
from fullsend_otel._core.counter import UsageCounter
from fullsend_otel._core.limits import DOLLAR_LIMITS, PLAN_LIMIT, reached
from fullsend_otel._core.loop import Loop
from fullsend_otel._core.status import Status
from fullsend_otel._core.stop import Stop
from fullsend_otel._core.text import dollars

if TYPE_CHECKING:
    from fullsend_otel._budgets.reservation import Reservation


def status_of(loop: Loop, counter: UsageCounter, reservation: Reservation | None) -> Status:
    """Return a run's status. The caller holds the run's lock."""
    state, limits = loop.snapshot(0), counter.limits
    status = Status()
    if reservation and (balance := reservation.tightest):
        from fullsend_otel._budgets.messages import budget_status

        status = budget_status(balance)
    spend_usd, cap = state.usage.spend_usd, limits.max_cost_usd
    if reservation and not (cap or reservation.is_short):
        cap = limits.dollar_cap  # its default share
    warning = status.warning
    if cap and reached(spend_usd, cap * limits.warn_at):
        warning = f"{spend_usd / cap:.0%} of the cap is used"
    if reservation and reservation.store_is_failing:
        warning = "the budget store does not answer"
    return status._replace(
        spend_usd=spend_usd,
        # Before its first request a run has spent nothing, and that is known.
        cost_source=state.cost_source if spend_usd or not loop.start.proxy else "reported",
        unconfirmed_usd=counter.unconfirmed.spend_usd,
        remaining_usd=counter.remaining_usd(),
        max_cost_usd=cap or None,
        warning=warning,
        stopped_by=None if loop.may_go_on else state.refused_by or None,
    )


def refusal_text(
    stop: Stop, loop: Loop, counter: UsageCounter, reservation: Reservation | None
) -> str:
    """Say which limit refused a request, how much of it is used, and how to raise it."""
    limits, name = counter.limits, stop.reason
    if stop.levels_up:
        return f"the run around this one has too little left of {name}"
    if name == "shared_budget" and reservation:
        if cause := reservation.lost:
            return f"{cause}; try again once it is back"
        if loop.may_go_on:
            return "a shared budget had too little left, and has just been raised; try again"
        if reservation.is_short and (balance := reservation.tightest):
            from fullsend_otel._budgets.messages import spent_budget_text

            return spent_budget_text(balance, reservation.grant_for(balance, stop.restart_usd))
    if name == PLAN_LIMIT and (used_up := explain.plan_used_up(limits, counter.plan_windows)):
        return f"{used_up}. {explain.LEAVE_AND_RESUME} --usd N --max-plan-percent N"
    for each, used, limit in limits.usage_by_limit(counter.counted):
        if each == name in DOLLAR_LIMITS:
            cap = "cap" if name == "max_cost_usd" else "share of the budget (default_run_usd)"
            spent = f"{dollars(used)} of this run's {dollars(limit)} {cap} is spent"
            why = "the most that this request can cost does not fit in what is left"
            if stop.detail in (explain.too_little_left(name), explain.wrapped_up(name)):
                why = "what is left is not enough for more work"
            return f"{spent}, and {why}. {explain.LEAVE_AND_RESUME} --usd N"
        if each == name:
            used_up = f"{used:,} of this run's {name} of {limit:,} is used"
            return f"{used_up}. Start again with a higher --{name.replace('_', '-')}"
    return explain.too_little_left(name)

"""The record of why a run stops, how much it ends, and which of two stops counts.

To add a way to stop, make a `Stop` and give it to `LiveRun.stop`. The usual words for its reason
are in `explain.py`.
"""

from __future__ import annotations

from datetime import datetime
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core.limits import LIMITS

# The reason of a stop that a person has asked for.
STOPPED = "stopped"


class Rank(IntEnum):
    """How stops outrank each other. A run ends with its highest, and of equals with the first."""

    # It will bar the next iteration, unless the contract finds a reason that comes first.
    PENDING = 1
    # The same, but a person asked for it.
    REQUESTED = 2
    # It has barred an iteration.
    BARRED = 3
    # The work is done.
    VERIFIED = 4
    # Nothing changes it, as with an error or a cancellation.
    FINAL = 5


class Scope(IntEnum):
    """How much a stop ends. Each scope includes those before it."""

    # The open iteration goes on, and no other starts.
    NEXT_ITERATION = 1
    # The agent is asked for its last answer.
    WRAP_UP = 2
    # A request is refused, or its reply is cut short. A smaller request may still fit.
    REQUEST = 3
    # Every request is refused, and an unattended agent is ended.
    ALL_REQUESTS = 4
    # An agent at a person's terminal is ended too.
    AGENT = 5
    # The validation is ended too.
    RUN = 6


class Stop(Struct, frozen=True):
    """One cause for a run to stop."""

    # The run's `stop_reason`: a limit's name, or a word such as "stuck".
    reason: str
    # Why, and what to do next, where the usual words for `reason` do not fit.
    detail: str = ""
    advice: str = ""
    rank: Rank = Rank.PENDING
    scope: Scope = Scope.NEXT_ITERATION
    # The person who asked for it, if one did.
    by: str = ""
    # 0 if the cause is the run's own, 1 if it is its parent's, and so on.
    levels_up: int = 0
    # The least that a new run would need to go on with the conversation.
    restart_usd: float = 0.0
    # The agent has got the note that asks for its last answer.
    note_was_sent: bool = False
    # The work counts as done, though nothing has checked it.
    unchecked: bool = False


def refusal(reason: str, detail: str = "", *, levels_up: int = 0) -> Stop:
    """Make the stop that refuses a request. Only a limit leaves room for a smaller one."""
    if reason in LIMITS:
        scope = Scope.REQUEST
    elif reason == STOPPED:
        scope = Scope.RUN
    else:
        scope = Scope.ALL_REQUESTS
    return Stop(reason, detail, scope=scope, levels_up=levels_up)


def by_outer_run(stop: Stop) -> Stop:
    """Give a stop the words for a cause that lies in the run around this one."""
    if stop.reason not in LIMITS:
        advice = "see why the outer run was stopped"
        return replace(stop, detail="the outer run was stopped", advice=advice)
    raised = "max_cost_usd" if stop.reason == "shared_budget" else stop.reason
    return replace(
        stop,
        detail=stop.detail or f"the outer run has nothing left of {stop.reason}",
        advice=f"raise the outer run's {raised}, so that it is enough for both runs",
    )


class StopRequest(Struct, frozen=True):
    """A person's request to stop a run, or to freeze a shared budget, as it is stored."""

    person: str
    given_at: datetime
    reason: str
    # The budget or the account that it freezes, if it does.
    frozen: str = ""

    @property
    def stop(self) -> Stop:
        """The stop that it asks for. It outranks a limit, as the agent may still be running."""
        person = self.person[:200] or "somebody"
        return Stop(STOPPED, str(self), rank=Rank.REQUESTED, scope=Scope.RUN, by=person)

    def __str__(self) -> str:
        act = f"froze shared budget {self.frozen}" if self.frozen else "stopped the run"
        return f"{self.person[:200]} {act}: {self.reason[:500]}"

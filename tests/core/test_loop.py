"""The loop alone: no clock, no lock and no files."""

from datetime import UTC, datetime

import pytest

from fullsend_otel._core.counter import UsageCounter
from fullsend_otel._core.limits import Limits, Remaining
from fullsend_otel._core.loop import Loop
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.stop import Rank, Scope, Stop, StopRequest, refusal
from fullsend_otel._core.usage import RECORD, Request, Usage

BY_ANN = StopRequest("ann", datetime.now(UTC), "a typo in the task").stop


class Driver:
    def __init__(self, **limits):
        start = RunStart("run", "test", 0, limits=Limits(**limits))
        self.counter = UsageCounter(lambda model, billing: None, start.limits)
        self.loop = Loop(start, RunState(), self.counter)

    def begin(self, usd=0):
        self.iteration, self.tally = self.loop.begin("span", 1), self.counter.open("", 1)
        self.counter.add(self.tally, RECORD, [Request(cost_usd=usd)], 1)
        self.iteration.usage, self.iteration.cost_source = self.tally.usage, "reported"
        return self

    def end(self, verified=False, timed_out=False):
        self.loop.judge(self.iteration, verified)
        self.loop.end(self.iteration, timed_out, 2)
        self.counter.close(self.tally)
        return self.loop

    def finish(self, limit=""):
        self.loop.finish(limit, 3)
        return self.loop.state


@pytest.mark.parametrize(
    ("verified", "stops", "ending"),
    [
        (False, [], "unverified"),
        (False, [Stop("stuck"), Stop("error")], "stuck"),
        (False, [Stop("stuck"), Stop("shared_budget", rank=Rank.BARRED)], "shared_budget"),
        (True, [Stop("stuck"), Stop("shared_budget", rank=Rank.BARRED)], "verified"),
        (False, [Stop("stuck"), BY_ANN], "stopped"),
        (False, [BY_ANN, Stop("shared_budget", rank=Rank.BARRED)], "shared_budget"),
        (True, [BY_ANN], "verified"),
        (True, [Stop("cancelled", rank=Rank.FINAL), Stop("stuck")], "cancelled"),
    ],
)
def test_a_run_ends_with_its_highest_stop(verified, stops, ending):
    loop = (run := Driver()).begin().end(verified)
    for stop in stops:
        loop.stop(stop)
    assert run.finish().stop_reason == ending


@pytest.mark.parametrize(
    ("tries", "timed_out", "reason", "over_budget"),
    [
        (2, False, "max_cost_usd", True),
        (1, False, "max_iterations", False),
        (2, True, "timeout", False),
    ],
)
def test_over_budget_needs_an_iteration_that_was_due(tries, timed_out, reason, over_budget):
    loop = Driver(max_cost_usd=1, max_iterations=tries).begin(1).end(timed_out=timed_out)
    assert loop.begin("span", 2).reason == reason and loop.barred
    assert loop.state.over_budget == over_budget
    assert ("retry_suppressed" in [each.name for each in loop.events]) == over_budget


def test_a_refused_iteration_cannot_be_verified_while_it_is_open():
    run = Driver(max_cost_usd=1, hard_cap=True).begin()
    run.loop.stop(refusal("max_cost_usd", "too dear"), run.iteration)
    assert not run.end(verified=True).verified
    run.loop.judge(run.iteration, True)
    assert run.finish().stop_reason == "verified"


@pytest.mark.parametrize(
    ("scope", "beside"), [(Scope.REQUEST, ""), (Scope.WRAP_UP, ", plus a last answer,")]
)
def test_a_refusal_with_nothing_spent_names_the_requests_upper_bound(scope, beside):
    run = Driver(max_cost_usd=1, hard_cap=True).begin()
    run.loop.stop(Stop("max_cost_usd", scope=scope), run.iteration)
    assert run.loop.events[0].text == (
        f"spend is $0.00, but the most that the next request can cost{beside} does not fit in "
        "what is left of the $1.00 cap"
    )


def test_unconfirmed_money_bars_an_iteration_and_is_named():
    loop = (run := Driver(max_cost_usd=1, hard_cap=True)).begin(0.25).end()
    run.counter.add_unconfirmed(Usage(estimated_usd=0.75))
    assert loop.begin("span", 2).reason == "max_cost_usd"
    assert "$0.75 stays reserved" in loop.events[-1].text
    assert run.finish().unconfirmed_usd == 0.75


def test_an_outer_run_with_nothing_left_bars_an_iteration():
    run = Driver()
    run.counter.outer_remaining = Remaining(reached="max_turns")
    assert run.loop.begin("span", 1).detail == "the outer run has nothing left of max_turns"


def test_a_snapshot_counts_the_open_iteration_and_changes_nothing():
    (run := Driver()).begin(1).end()
    so_far = run.begin(2).loop.snapshot(5)
    assert so_far.iterations == 2 and so_far.usage.spend_usd == 3
    assert run.loop.state.iterations == 1 and run.loop.state.usage.spend_usd == 1


@pytest.mark.parametrize(
    ("scope", "flags", "refuses_all"),
    [
        (Scope.NEXT_ITERATION, (False, False, ""), False),
        (Scope.WRAP_UP, (True, False, "max_cost_usd"), False),
        (Scope.REQUEST, (False, True, "max_cost_usd"), False),
        (Scope.ALL_REQUESTS, (False, True, "max_cost_usd"), True),
        (Scope.AGENT, (False, True, "max_cost_usd"), True),
    ],
)
def test_the_stored_flags_follow_from_a_stops_scope(scope, flags, refuses_all):
    run = Driver(max_cost_usd=1, hard_cap=True).begin()
    run.loop.stop(Stop("max_cost_usd", scope=scope), run.iteration)
    assert (run.iteration.wrapped_up, run.iteration.refused, run.loop.state.refused_by) == flags
    assert bool(run.loop.remaining().reached) == refuses_all
    assert run.end().begin("span", 2).reason == "max_cost_usd"


def test_a_wider_stop_ends_more_but_the_first_of_a_rank_stays_the_reason():
    run = Driver(max_cost_usd=1, hard_cap=True).begin()
    run.loop.stop(refusal("max_cost_usd", "too dear"), run.iteration)
    run.loop.stop(refusal("stuck", "it loops"), run.iteration)
    assert run.loop.stop_reaching(Scope.ALL_REQUESTS).reason == "stuck"
    assert run.loop.stop_reaching(Scope.RUN) is None
    assert run.loop.ending().reason == "max_cost_usd"

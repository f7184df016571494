"""All that is known of a run. The journal stores these values, so fields may only be added."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core.limits import LIMITS, PLAN_LIMIT, Limits
from fullsend_otel._core.usage import (
    NO_USAGE,
    CostSource,
    PlanWindow,
    Usage,
    add_models,
    with_readings,
)

Outcome = Literal["complete", "degraded", "failed"]
Scalar = str | bool | int | float

_FAILURES = frozenset({"max_iterations", "unverified", "error", "cancelled", "killed"})


class Event(Struct, frozen=True):
    """A span event. `name` and the keys of `details` lack the `fullsend.` prefix."""

    name: str
    time_ns: int
    details: dict[str, Scalar] = {}


class Resumed(Struct, frozen=True):
    """The run that another goes on from."""

    run_id: str
    trace_id: str
    span_id: str
    # The spend of that run and of all that it went on from, and whether it is a lower bound.
    job_spend_usd: float
    job_spend_is_floor: bool


class RunStart(Struct, frozen=True, omit_defaults=True):
    """What is fixed once a run has started."""

    run_id: str
    name: str
    start_ns: int
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    # The parent came from TRACEPARENT.
    remote_parent: bool = False
    # None when telemetry is off.
    resource: dict[str, Scalar] | None = None
    work_item_id: str = "unknown"
    labels: dict[str, str] = {}
    limits: Limits = Limits()
    steps: list[Any] | None = None
    # Made from upstream fullsend's files.
    imported: bool = False
    # The run that this one is inside, whose spend includes this one's for as long as it lasts.
    outer_run_id: str = ""
    proxy: bool = False
    resumes: Resumed | None = None
    host: str = ""
    job_url: str = ""


class IterationState(Struct, omit_defaults=True):
    """What is known of one iteration: its times, its usage and how it ended."""

    number: int
    span_id: str
    start_ns: int
    end_ns: int = 0
    usage: Usage = NO_USAGE
    models: dict[str, Usage] = {}
    cost_source: CostSource = "unknown"
    model: str = ""
    provider: str = ""
    # By model.
    providers: dict[str, str] = {}
    runtime: str = ""
    exit_code: int | None = None
    error: str = ""
    stream_error: bool = False
    # The limit that cut it short, or "timeout".
    stopped_by: str = ""
    # A limit refused one of its requests, or cut a reply.
    refused: bool = False
    # The agent was asked for its last answer.
    wrapped_up: bool = False
    # The one before it failed.
    is_retry: bool = False
    # The index of the step that it works on.
    step: int = 0
    verified: bool = False
    plan_windows: tuple[PlanWindow, ...] = ()
    events: list[Event] = []

    @property
    def duration_seconds(self) -> float:
        """How long the iteration took. It is valid only once `end_ns` is set."""
        return (self.end_ns - self.start_ns) / 1e9

    @property
    def was_cut_short(self) -> bool:
        """Whether a limit ended the agent's work early, so that a clean exit is no success."""
        return self.refused or self.wrapped_up


class Acknowledged(Struct, frozen=True):
    """What an outer run had counted of a run inside it, by the time that the outer run ended."""

    models: dict[str, Usage]
    unconfirmed_usd: float


class RunState(Struct, omit_defaults=True):
    """The run's progress. Its totals are those of the iterations that have ended."""

    usage: Usage = NO_USAGE
    models: dict[str, Usage] = {}
    # The most that requests whose end was not seen can have cost, beyond what `usage` has of them.
    unconfirmed_usd: float = 0.0
    iterations: int = 0
    duration_seconds: float = 0.0
    zero_cost_iterations: int = 0
    unknown_cost_iterations: int = 0
    mismatch_iterations: int = 0
    model: str = ""
    runtime: str = ""
    exit_code: int = 0
    steps_done: int = 0
    near_cap: bool = False
    interrupted: bool = False
    over_budget: bool = False
    # The shared budget that refused the run, or that had the least left for it.
    shared_budget: str = ""
    stop_reason: str = ""
    # Why it stopped, where `stop_reason` and the figures do not say it all.
    detail: str = ""
    # What to do next, where the usual advice for `stop_reason` does not fit.
    advice: str = ""
    # It is complete, though nothing has checked its work.
    unchecked: bool = False
    # The limit that refused a request or cut a reply, though the spend may be below it.
    refused_by: str = ""
    # The least that a new run would need to go on from a refusal.
    restart_usd: float = 0.0
    providers: dict[str, str] = {}
    # The breakdown of its cost. All but `retry_usd` are set at its end.
    retry_usd: float = 0.0
    usd_by_token_kind: dict[str, float] = {}
    cache_misses: int = 0
    cache_miss_usd: float = 0.0
    tool_result_usd: float = 0.0
    followed_usd: float = 0.0
    largest_cause: str = ""
    # The last readings of a subscription's windows.
    plan_windows: tuple[PlanWindow, ...] = ()
    # The person who has asked it to stop.
    stopped_by: str = ""
    spend_a_minute_ago: float = 0.0
    # Its requests were read on the wire.
    metered: bool = False
    # fullsend's pre-script found nothing to do.
    skipped: bool = False
    # The run of fullsend's that this one wraps or imports: "<trace id>-<root span id>", or else
    # the name of its directory.
    upstream_run: str = ""
    # Set once the run has outlived its outer run.
    acknowledged: Acknowledged | None = None
    end_ns: int = 0
    events: list[Event] = []

    @property
    def outcome(self) -> Outcome:
        """The verdict on the run, which follows from its `stop_reason`."""
        if self.stop_reason == "verified":
            return "complete"
        return "failed" if self.stop_reason in _FAILURES else "degraded"

    @property
    def cost_source(self) -> CostSource:
        """How well the cost is known. It is "unknown" if any part is missing or unconfirmed."""
        if self.unknown_cost_iterations or self.usage.unpriced_tokens or self.unconfirmed_usd:
            return "unknown"
        return "estimated" if self.usage.is_estimated else "reported"

    @property
    def counted(self) -> Usage:
        """The usage that the limits count, which includes what is unconfirmed."""
        return self.usage + Usage(estimated_usd=self.unconfirmed_usd)

    def after_outer_run(self) -> RunState | None:
        """Return the part that no outer run has counted, or None unless this run outlived one."""
        if not (known := self.acknowledged):
            return None
        return replace(
            self,
            usage=self.usage - sum(known.models.values(), NO_USAGE),
            models={
                name: use - known.models.get(name, NO_USAGE) for name, use in self.models.items()
            },
            unconfirmed_usd=max(0.0, self.unconfirmed_usd - known.unconfirmed_usd),
        )

    def limits_hit(self, limits: Limits) -> list[str]:
        """Return the names of the limits reached, or else of the one that refused a request."""
        hit = limits.hit(self.counted)
        if limits.full_windows(self.plan_windows):
            hit.append(PLAN_LIMIT)
        return [self.refused_by] if self.refused_by in LIMITS and not hit else hit

    def add_late(self, late: IterationState, is_lower_bound: bool = False) -> None:
        """Count usage that came after its iteration had ended."""
        self.usage += late.usage
        add_models(self.models, late.models)
        if late.providers:
            self.providers = self.providers | late.providers
        if late.plan_windows:
            self.plan_windows = with_readings(self.plan_windows, late.plan_windows)
        if is_lower_bound and not self.unknown_cost_iterations:
            self.unknown_cost_iterations = 1

    def add(self, iteration: IterationState) -> None:
        """Count an iteration that has ended."""
        self.add_late(iteration)
        self.iterations = iteration.number
        if iteration.is_retry:
            self.retry_usd += iteration.usage.spend_usd
        self.duration_seconds += iteration.duration_seconds
        if iteration.cost_source == "unknown":
            self.unknown_cost_iterations += 1
        for event in iteration.events:
            if event.name == "zero_cost":
                self.zero_cost_iterations += 1
            elif event.name == "cost_mismatch":
                self.mismatch_iterations += 1
        self.model = iteration.model or self.model
        self.runtime = iteration.runtime or self.runtime
        self.exit_code = iteration.exit_code or 0


def snapshot(
    state: RunState, iteration: IterationState | None, held_usd: float, now_ns: int
) -> RunState:
    """Return a copy of `state` as if the run died now.

    An open iteration counts, and what is held becomes unconfirmed.
    """
    state = replace(state, models=dict(state.models), events=list(state.events))
    state.unconfirmed_usd += held_usd
    if iteration and iteration.number > state.iterations:
        state.add(replace(iteration, end_ns=iteration.end_ns or now_ns))
    return state

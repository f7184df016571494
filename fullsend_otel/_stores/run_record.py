"""A run's figures, as metrics.json and as database rows."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict, replace

from fullsend_otel._core import explain
from fullsend_otel._core.limits import LIMITS, reached
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.text import dollars, iso_time, plural
from fullsend_otel._core.usage import CostSource, Tokens, Usage

# --------------------------------------------------------------------------------------------------
# The one record of a run's figures: `metrics.json`, and what reports and the store read.

FORMAT_VERSION = 1
# Reports have these two outcomes beside a run's own three.
RUNNING, SKIPPED = "running", "skipped"
_Amount = Annotated[float, Meta(ge=0, le=1e300)]
_Count = Annotated[int, Meta(ge=0)]
_Name = Annotated[str, Meta(min_length=1)]
_Moment = Annotated[datetime, Meta(tz=True)]
_OMITTED_WHEN_EMPTY = (
    *("over_budget", "duration_seconds", "max_cost_usd", "shared_budget", "reserved_usd"),
    *("imported", "skipped", "upstream_run", "outer_run_id", "per_model_usage"),
    *("after_outer_run", "resumes", "job_spend_is_floor", "host", "job_url", "stopped_by"),
    *("usd_per_minute", "usd_by_token_kind", "cache_misses", "cache_miss_usd", "retry_usd"),
    *("largest_cause", "tool_result_usd", "followed_usd"),
)


class ModelUsage(Struct, frozen=True, gc=False):
    """One model's tokens and cost in a run: an entry of `per_model_usage`."""

    requests: _Count = 0
    input_tokens: _Count | _Amount = 0
    output_tokens: _Count = 0
    cache_creation_input_tokens: _Count | _Amount = 0
    cache_read_input_tokens: _Count | _Amount = 0
    cost_usd: _Amount = 0.0
    spend_usd: _Amount = 0.0
    unpriced_tokens: _Count = 0
    provider: str = ""
    plan_usd: _Amount = 0.0

    @property
    def reported_usd(self) -> float:
        """The part of the spend that was reported: none, if a lower price has replaced it."""
        return 0.0 if beyond(self.cost_usd, self.spend_usd) else self.cost_usd

    @property
    def prompt_tokens(self) -> float:
        """The input tokens, with those read from the cache and written to it."""
        return self.input_tokens + self.cache_creation_input_tokens + self.cache_read_input_tokens

    @classmethod
    def of(cls, usage: Usage, provider: str) -> ModelUsage:
        """Return one model's usage in its stored form."""
        tokens = usage.tokens
        return cls(
            requests=usage.requests,
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_creation_input_tokens=tokens.cache_write,
            cache_read_input_tokens=tokens.cache_read,
            # Taking back an estimate can leave a little less than nothing.
            cost_usd=max(0.0, usage.reported_usd),
            spend_usd=max(0.0, usage.spend_usd),
            unpriced_tokens=max(0, usage.unpriced_tokens),
            provider=provider,
            plan_usd=usage.plan_part_usd,
        )


class Spent(Struct, frozen=True, gc=False):
    """How much a run has used of each thing that can be limited."""

    usd: _Amount = 0.0
    tokens: _Count = 0
    turns: _Count = 0
    tool_calls: _Count = 0
    iterations: _Count = 0

    @classmethod
    def of(cls, state: RunState) -> Spent:
        """Return what the run has used so far."""
        used = state.usage
        return cls(
            usd=used.spend_usd,
            tokens=used.tokens.total,
            turns=used.turns,
            tool_calls=used.tool_calls,
            iterations=state.iterations,
        )


class TokenUsage(Struct, frozen=True, gc=False):
    """A run's tokens by kind, under upstream fullsend's names."""

    input: _Count = 0
    output: _Count = 0
    reasoning: _Count = 0
    cache_creation: _Count = 0
    cache_read: _Count = 0

    @property
    def tokens(self) -> Tokens:
        """The same counts as `Tokens`."""
        return Tokens(
            input=self.input,
            output=self.output,
            cache_read=self.cache_read,
            cache_write=self.cache_creation,
            reasoning=self.reasoning,
        )


class Share(Struct, frozen=True, gc=False):
    """A part of a run's spend, in fields that are named as those of `RunRecord`."""

    total_cost_usd: _Amount
    spend_usd: _Amount
    unconfirmed_usd: _Amount
    per_model_usage: dict[_Name, ModelUsage]
    plan_usd: _Amount = 0.0


class RunRecord(Struct, kw_only=True, gc=False):
    """A run's result and figures, as metrics.json holds them.

    It has upstream fullsend's keys, and ours. They are stored, so fields may only be added.
    """

    format_version: int = FORMAT_VERSION
    run_id: str
    trace_id: str = ""
    agent: str = ""
    work_item_id: str = "unknown"
    labels: dict[str, str] = {}
    started_at: _Moment
    ended_at: _Moment | None = None
    outcome: str
    stop_reason: str = ""
    reason: str = ""
    next_step: str = ""
    limits_hit: list[str] = []
    hard_cap: bool = False
    total_cost_usd: _Amount
    spend_usd: _Amount
    unconfirmed_usd: _Amount = 0.0
    # The part of `spend_usd` that a subscription has paid for.
    plan_usd: _Amount = 0.0
    cost_source: CostSource
    iterations: Annotated[int, Meta(ge=0, le=2**53)] = 0
    zero_cost_iterations: _Count = 0
    unknown_cost_iterations: _Count = 0
    mismatch_iterations: _Count = 0
    num_turns: _Count = 0
    tool_calls: _Count = 0
    spent: Spent = Spent()
    token_usage: TokenUsage = TokenUsage()
    model: str = ""
    runtime: str = ""
    over_budget: bool = False
    duration_seconds: _Amount = 0.0
    max_cost_usd: _Amount = 0.0
    shared_budget: str = ""
    reserved_usd: _Amount = 0.0
    imported: bool = False
    skipped: bool = False
    # A fullsend run that was wrapped and later imported has two ids, and this in common.
    upstream_run: str = ""
    outer_run_id: str = ""
    per_model_usage: dict[_Name, ModelUsage] = {}
    # What the run spent after its outer run had ended, and which that one therefore lacks.
    after_outer_run: Share | None = None
    # The run that this one goes on from, and the spend of all those runs with this one's.
    resumes: str = ""
    job_spend_usd: _Amount = 0.0
    job_spend_is_floor: bool = False
    # It is complete, and something checked its work. An older record lacks the key, which is then
    # filled in as the record is read, so this is always a bool.
    verified: bool | UnsetType = UNSET
    usd_by_token_kind: dict[str, _Amount] = {}
    cache_misses: _Count = 0
    cache_miss_usd: _Amount = 0.0
    retry_usd: _Amount = 0.0
    # What it cost to carry large tool results.
    tool_result_usd: _Amount = 0.0
    # The spend that was seen request by request, which alone can show misses and tool results.
    followed_usd: _Amount = 0.0
    largest_cause: str = ""
    host: str = ""
    job_url: str = ""
    # The person who asked it to stop.
    stopped_by: str = ""
    # What a run that is still going has spent in the last minute.
    usd_per_minute: _Amount = 0.0
    done: list[Any] | None = None
    remaining: list[Any] | None = None

    def __post_init__(self) -> None:
        self.started_at = self.started_at.astimezone(UTC)
        if self.verified is UNSET:
            is_checked = not (self.skipped or self.reason.endswith(explain.UNCHECKED))
            self.verified = self.outcome == "complete" and is_checked
        if not self.resumes:
            self.job_spend_usd = self.spend_usd

    @property
    def reported_usd(self) -> float:
        """The part of the spend that was reported."""
        replaced = 0.0
        for used in self.per_model_usage.values():
            if used.cost_usd > used.spend_usd:
                replaced += used.cost_usd - used.reported_usd
        return min(self.spend_usd, beyond(self.total_cost_usd, replaced))

    @property
    def estimated_usd(self) -> float:
        """The part of the spend that was estimated from tokens."""
        return beyond(self.spend_usd, self.reported_usd)

    @property
    def stopped_by_budget(self) -> bool:
        """Whether the cap, a shared budget or a limit on usage stopped the run."""
        return self.over_budget or self.stop_reason in LIMITS

    @property
    def reported_outcome(self) -> str:
        """The outcome that reports show, which is `skipped` for a run that had nothing to do."""
        return SKIPPED if self.skipped else self.outcome

    def own_part(self) -> RunRecord:
        """Return the run as reports count it.

        If it outlived its outer run, that is a run of its own with only the spend that the outer
        run lacks. Any other run is returned as it is.
        """
        if not (rest := self.after_outer_run):
            return self
        reserved = 0.0
        if self.reserved_usd:
            reserved = beyond(self.reserved_usd, self.spend_usd - rest.spend_usd)
        own = replace(self, outer_run_id="", reserved_usd=reserved, **asdict(rest))
        # The outer run has the causes of its part, and nothing tells which those are.
        own = replace(own, usd_by_token_kind={}, cache_misses=0, cache_miss_usd=0.0)
        return replace(own, tool_result_usd=0.0, followed_usd=0.0)

    def as_json(self) -> bytes:
        """Return the content of metrics.json, without the optional keys that are empty."""
        fields = asdict(self)
        fields["started_at"] = timestamp(self.started_at)
        fields["ended_at"] = timestamp(self.ended_at) if self.ended_at else None
        omitted = [key for key in _OMITTED_WHEN_EMPTY if not fields[key]]
        if self.done is None:
            omitted += ["done", "remaining"]
        for key in omitted:
            del fields[key]
        return msgspec.json.encode(fields)


def record_of(start: RunStart, state: RunState) -> RunRecord:
    """Return a run's record. If `state` has no `stop_reason`, the outcome is `running`."""
    usage, tokens = state.usage, state.usage.tokens
    ended = bool(state.stop_reason)
    steps = start.steps
    earlier = start.resumes
    is_lower_bound = state.cost_source == "unknown"
    after_outer_run = state.after_outer_run()
    return RunRecord(
        run_id=start.run_id,
        trace_id=start.trace_id,
        agent=start.name,
        work_item_id=start.work_item_id,
        labels=start.labels,
        started_at=datetime.fromtimestamp(start.start_ns / 1e9, UTC),
        ended_at=datetime.fromtimestamp(state.end_ns / 1e9, UTC) if ended else None,
        outcome=state.outcome if ended else RUNNING,
        stop_reason=state.stop_reason,
        reason=explain.reason(start, state) if ended else "",
        next_step=explain.next_step(start, state) if ended else "",
        limits_hit=state.limits_hit(start.limits),
        hard_cap=start.limits.hard_cap,
        total_cost_usd=usage.reported_usd,
        spend_usd=usage.spend_usd,
        unconfirmed_usd=state.unconfirmed_usd,
        plan_usd=usage.plan_part_usd,
        cost_source=state.cost_source,
        iterations=state.iterations,
        zero_cost_iterations=state.zero_cost_iterations,
        unknown_cost_iterations=state.unknown_cost_iterations,
        mismatch_iterations=state.mismatch_iterations,
        num_turns=usage.turns,
        tool_calls=usage.tool_calls,
        spent=Spent.of(state),
        token_usage=TokenUsage(
            input=tokens.input,
            output=tokens.output,
            reasoning=tokens.reasoning,
            cache_creation=tokens.cache_write,
            cache_read=tokens.cache_read,
        ),
        model=state.model,
        runtime=state.runtime,
        over_budget=state.over_budget,
        duration_seconds=state.duration_seconds,
        max_cost_usd=start.limits.max_cost_usd,
        shared_budget=state.shared_budget,
        reserved_usd=start.limits.shared_budget or 0.0,
        imported=start.imported,
        skipped=state.skipped,
        upstream_run=state.upstream_run,
        outer_run_id=start.outer_run_id,
        per_model_usage=_per_model(state),
        after_outer_run=_share(after_outer_run) if after_outer_run else None,
        resumes=earlier.run_id if earlier else "",
        job_spend_usd=usage.spend_usd + (earlier.job_spend_usd if earlier else 0),
        job_spend_is_floor=bool(earlier and (earlier.job_spend_is_floor or is_lower_bound)),
        verified=_is_verified(state),
        usd_by_token_kind=state.usd_by_token_kind,
        cache_misses=state.cache_misses,
        cache_miss_usd=state.cache_miss_usd,
        retry_usd=max(0.0, state.retry_usd),
        tool_result_usd=max(0.0, state.tool_result_usd),
        followed_usd=max(0.0, state.followed_usd),
        largest_cause=state.largest_cause,
        host=start.host,
        job_url=start.job_url,
        stopped_by=state.stopped_by,
        usd_per_minute=0.0 if ended else beyond(usage.spend_usd, state.spend_a_minute_ago),
        done=None if steps is None else steps[: state.steps_done],
        remaining=None if steps is None else steps[state.steps_done :],
    )


def _is_verified(state: RunState) -> bool:
    """Return whether the run is complete, and something checked its work."""
    is_checked = not (state.skipped or state.unchecked)
    return state.outcome == "complete" and is_checked


def _per_model(state: RunState) -> dict[str, ModelUsage]:
    return {
        model or "unknown": ModelUsage.of(share, state.providers.get(model, ""))
        for model, share in state.models.items()
        if share.tokens.total or (model and share.spend_usd)
    }


def _share(state: RunState) -> Share:
    return Share(
        total_cost_usd=beyond(state.usage.reported_usd, 0),
        spend_usd=beyond(state.usage.spend_usd, 0),
        unconfirmed_usd=state.unconfirmed_usd,
        per_model_usage=_per_model(state),
        plan_usd=state.usage.plan_part_usd,
    )


def checked(run: RunRecord) -> RunRecord:
    """Return a validated copy of `run`.

    Raises `msgspec.ValidationError` if it holds a figure that no reader would take.
    """
    return msgspec.convert(msgspec.to_builtins(run), RunRecord)


def timestamp(moment: datetime) -> str:
    """Return an ISO 8601 time in UTC, of fixed width so that it sorts as text."""
    return iso_time(moment, UTC, "microseconds")


def beyond(whole: float, part: float) -> float:
    """Return how far `whole` exceeds `part`, or 0 if it does not.

    A tiny difference is 0 too: it comes of adding floats in another order, and is not money.
    """
    rest = whole - part
    return rest if rest > 1e-10 and rest > 1e-10 * whole else 0.0


# --------------------------------------------------------------------------------------------------
# A run as rows that a database can add up. The budget store keeps them: only add fields.


class RunRow(NamedTuple):
    """A row of `fullsend_runs`. Flags are 0 or 1, so that every database can sum them."""

    run_id: str
    # As `timestamp` writes it, which sorts as text.
    started_at: str
    agent: str
    work_item_id: str
    outcome: str
    stop_reason: str
    # The run whose spend includes this one's, or empty.
    outer_run_id: str
    iterations: int
    over_budget: int
    needs_attention: int
    reported_usd: float
    estimated_usd: float
    unknown_cost: int
    # Cached tokens are included.
    input_tokens: float
    cache_read_tokens: float
    # Its `RunRecord` as JSON, without the steps, which are the user's text.
    summary: str
    unconfirmed_usd: float
    output_tokens: float
    cache_write_tokens: float
    verified: int
    stopped_by_budget: int
    cache_misses: int
    cache_miss_usd: float
    # The spend by kind of token, as far as that is known.
    input_usd: float
    cache_read_usd: float
    cache_write_usd: float
    output_usd: float
    reasoning_usd: float
    fees_usd: float
    plan_usd: float


class ModelRow(NamedTuple):
    """A row of `fullsend_run_models`. A run's rows add up to its `RunRow`."""

    run_id: str
    # Empty for spend that no model was named for.
    model: str
    reported_usd: float
    estimated_usd: float
    unknown_cost: int
    input_tokens: float
    cache_read_tokens: float
    # If the run used several models, all of it is in the row that names none.
    unconfirmed_usd: float = 0.0
    output_tokens: float = 0.0
    cache_write_tokens: float = 0.0
    provider: str = ""
    plan_usd: float = 0.0


class LabelRow(NamedTuple):
    """A row of `fullsend_run_labels`."""

    run_id: str
    label: str
    value: str


def rows_of(run: RunRecord) -> tuple[RunRow, list[ModelRow], list[LabelRow]]:
    """Return a run's rows for the three tables: of runs, of models and of labels."""
    models = model_rows(run)
    usd_by_kind = run.usd_by_token_kind
    row = RunRow(
        run_id=run.run_id,
        started_at=timestamp(run.started_at),
        agent=run.agent,
        work_item_id=run.work_item_id,
        outcome=run.reported_outcome,
        stop_reason=run.stop_reason,
        outer_run_id=run.outer_run_id,
        iterations=run.iterations,
        over_budget=int(run.over_budget),
        needs_attention=int(bool(concerns(run))),
        reported_usd=run.reported_usd,
        estimated_usd=run.estimated_usd,
        unknown_cost=int(run.cost_source == "unknown"),
        input_tokens=sum(model.input_tokens for model in models),
        cache_read_tokens=sum(model.cache_read_tokens for model in models),
        summary=msgspec.json.encode(replace(run, done=None, remaining=None)).decode(),
        unconfirmed_usd=run.unconfirmed_usd,
        output_tokens=sum(model.output_tokens for model in models),
        cache_write_tokens=sum(model.cache_write_tokens for model in models),
        verified=1 if run.verified else 0,
        stopped_by_budget=int(run.stopped_by_budget),
        cache_misses=min(run.cache_misses, 2**53),
        cache_miss_usd=run.cache_miss_usd,
        input_usd=usd_by_kind.get("input", 0.0),
        cache_read_usd=usd_by_kind.get("cache_read", 0.0),
        cache_write_usd=usd_by_kind.get("cache_write", 0.0),
        output_usd=usd_by_kind.get("output", 0.0),
        reasoning_usd=usd_by_kind.get("reasoning", 0.0),
        fees_usd=usd_by_kind.get("fees", 0.0),
        plan_usd=run.plan_usd,
    )
    labels = [LabelRow(run.run_id, label, value) for label, value in run.labels.items()]
    return row, models, labels


def model_rows(run: RunRecord) -> list[ModelRow]:
    """Return a row for each model that the run used, and one for any spend beyond theirs."""
    rows = []
    reported = estimated = 0.0
    # The run's cost is unknown, and no model's row says so yet.
    unknown = run.cost_source == "unknown"
    for model, used in run.per_model_usage.items():
        used_reported = used.reported_usd
        row = ModelRow(
            run_id=run.run_id,
            model=model,
            reported_usd=used_reported,
            estimated_usd=beyond(used.spend_usd, used_reported),
            unknown_cost=int(used.unpriced_tokens > 0),
            input_tokens=float(used.prompt_tokens),
            cache_read_tokens=float(used.cache_read_input_tokens),
            output_tokens=float(used.output_tokens),
            cache_write_tokens=float(used.cache_creation_input_tokens),
            provider=used.provider,
            plan_usd=used.plan_usd,
        )
        rows.append(row)
        reported += row.reported_usd
        estimated += row.estimated_usd
        if row.unknown_cost:
            unknown = False
    other_reported = beyond(run.reported_usd, reported)
    other_estimated = beyond(run.estimated_usd, estimated)
    if len(rows) == 1 and not (other_reported or other_estimated):
        if not (unknown or run.unconfirmed_usd):
            return rows
        # What was missed is most likely its only model's.
        unknown_cost = 1 if unknown else rows[0].unknown_cost
        return [rows[0]._replace(unknown_cost=unknown_cost, unconfirmed_usd=run.unconfirmed_usd)]
    if other_reported or other_estimated or unknown or run.unconfirmed_usd or not rows:
        rows.append(
            ModelRow(
                run_id=run.run_id,
                model="" if rows else run.model,
                reported_usd=other_reported,
                estimated_usd=other_estimated,
                unknown_cost=int(unknown),
                input_tokens=0,
                cache_read_tokens=0,
                plan_usd=beyond(run.plan_usd, sum(row.plan_usd for row in rows)),
                unconfirmed_usd=run.unconfirmed_usd,
            )
        )
    return rows


def concerns(run: RunRecord) -> dict[str, str]:
    """Return what needs attention in a run, as a phrase for each kind of concern."""
    found = {}
    if run.over_budget:
        found["over_budget"] = "over budget: the cap suppressed a retry"
    elif run.max_cost_usd and reached(run.spend_usd, run.max_cost_usd):
        found["passed_cap"] = f"passed its {dollars(run.max_cost_usd)} cap"
    if run.stopped_by_budget and not run.over_budget and run.stop_reason != "shared_budget":
        found["cut_short"] = f"stopped at {run.stop_reason} before its work was done"
    if run.stop_reason == "shared_budget":
        found["shared_budget"] = "refused or stopped by a shared budget"
    elif run.reserved_usd and not reached(run.reserved_usd, run.spend_usd):
        found["shared_budget"] = f"passed the {dollars(run.reserved_usd)} that it had reserved"
    if run.cost_source == "unknown" and run.outcome != RUNNING:
        iterations = plural(run.unknown_cost_iterations or 1, "iteration")
        found["unknown_cost"] = f"unknown cost in {iterations}"
        if run.unconfirmed_usd:
            found["unknown_cost"] += f": up to {dollars(run.unconfirmed_usd)} is unconfirmed"
    if run.mismatch_iterations:
        found["cost_mismatch"] = "cost mismatch: what was reported is far from its tokens' price"
    if run.stop_reason == "killed":
        found["killed"] = "killed before it ended"
    return found

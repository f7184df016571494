"""Reads fullsend's `metrics.json`, whose versions only add keys, and our stop note beside it."""

from __future__ import annotations

from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Struct

from fullsend_otel._core.explain import UNCHECKED
from fullsend_otel._core.usage import Tokens
from fullsend_otel._fullsend.upstream_trace import Recorded

_Count = Annotated[int, Meta(ge=0, le=10**15)]
_Amount = Annotated[float, Meta(ge=0, le=1e9)]


class AlreadyOurs(Exception):
    """Raised for a directory that holds a run of fullsend-otel's, and not one of fullsend's."""


class StopNote(Struct):
    """How we stopped a wrapped run. fullsend's own files take a refused iteration for a failure."""

    format_version: Annotated[int, Meta(le=1)]
    stop_reason: Annotated[str, Meta(pattern="^[a-z_]{1,40}$")]
    detail: Annotated[str, Meta(max_length=1000)]
    iterations: _Count
    over_budget: bool
    unchecked: bool = False


def read_stop(file: BinaryIO) -> StopNote:
    """Parse a stop note. Raises `ValueError` if it is damaged."""
    note = msgspec.json.decode(file.read().decode("utf-8-sig"), type=StopNote)
    note.unchecked |= note.detail.endswith(UNCHECKED)  # An older note lacks the field.
    return note


class _TokenUsage(Struct, frozen=True):
    """The run's tokens, by fullsend's names."""

    input: _Count = 0
    output: _Count = 0
    reasoning: _Count = 0
    cache_creation: _Count = 0
    cache_read: _Count = 0


class _ModelUsage(Struct):
    """One model's tokens and cost, by fullsend's names."""

    input_tokens: _Count = 0
    output_tokens: _Count = 0
    cache_creation_input_tokens: _Count = 0
    cache_read_input_tokens: _Count = 0
    cost_usd: _Amount = 0.0

    @property
    def tokens(self) -> Tokens:
        """The same counts as `Tokens`."""
        return Tokens(
            input=self.input_tokens,
            output=self.output_tokens,
            cache_read=self.cache_read_input_tokens,
            cache_write=self.cache_creation_input_tokens,
        )


class _Metrics(Struct):
    """The keys of `metrics.json` that are read. Only our own file has a `format_version`."""

    total_cost_usd: _Amount | None = None
    token_usage: _TokenUsage | None = None
    num_turns: _Count = 0
    tool_calls: _Count = 0
    iterations: _Count = 0
    duration_seconds: _Amount = 0.0
    over_budget: bool = False
    model: str = ""
    requested_model: str = ""
    runtime: str = ""
    per_model_usage: dict[str, _ModelUsage] | None = None
    format_version: int | None = None


def read_upstream_metrics(file: BinaryIO) -> Recorded:
    """Parse fullsend's `metrics.json`.

    Raises `ValueError` if it is damaged, and `AlreadyOurs` if fullsend-otel wrote it.
    """
    metrics = msgspec.json.decode(file.read().decode("utf-8-sig"), type=_Metrics)
    if metrics.format_version is not None:
        raise AlreadyOurs
    if metrics.total_cost_usd is None and not (metrics.token_usage or metrics.iterations):
        raise ValueError("it has none of fullsend's figures")
    used = metrics.token_usage or _TokenUsage()
    return Recorded(
        cost_usd=metrics.total_cost_usd or 0.0,
        tokens=Tokens(
            input=used.input,
            output=used.output,
            cache_read=used.cache_read,
            cache_write=used.cache_creation,
            reasoning=used.reasoning,
        ),
        turns=metrics.num_turns,
        tool_calls=metrics.tool_calls,
        iterations=metrics.iterations,
        duration_seconds=metrics.duration_seconds,
        over_budget=metrics.over_budget,
        model=(metrics.model or metrics.requested_model)[:200],
        runtime=metrics.runtime[:200],
        models={
            model[:200]: (usage.tokens, usage.cost_usd)
            for model, usage in (metrics.per_model_usage or {}).items()
        },
    )

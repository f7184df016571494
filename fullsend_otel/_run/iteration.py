"""The public `Iteration`, through which a caller records usage and judges one try at the work."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from decimal import Decimal
from types import TracebackType
from typing import Any, Self

from msgspec.structs import replace

from fullsend_otel._core.limits import amount, whole
from fullsend_otel._core.text import valid_unicode
from fullsend_otel._core.usage import NO_TOKENS, RECORD, Counts, Request, Tokens, UsageEvent
from fullsend_otel._run.context import RunContext
from fullsend_otel._run.environment import agent_launch, run_variables
from fullsend_otel._run.exceptions import describe, is_clean_exit
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.live_iteration import LiveIteration

_Output = str | bytes | Mapping[str, Any]
_ONE_PART = (str, bytes, bytearray, Mapping)


class Entered:
    """Keeps an iteration's span current in the caller's context."""

    def __init__(self, run: LiveRun, iteration: LiveIteration) -> None:
        self.run = run
        self.iteration = iteration
        self._outside = run.tracing.enter(iteration.state.span_id, iteration)

    def end(self, error: str = "") -> None:
        """End the iteration, and make the span that was current before it current again."""
        try:
            self.run.end(self.iteration, error)
        finally:
            self.run.tracing.restore(self._outside, self.iteration)

    def leave(self) -> None:
        """Stop the iteration's clock and leave its span, as the caller has left the loop.

        It is not ended here: only the `Run` block will learn whether an exception was the cause.
        """
        self.iteration.stop_clock()
        self.run.tracing.restore(self._outside, self.iteration)


class Iteration:
    """One try at the work, and one `agent` span. A `Run` makes these."""

    def __init__(self, entered: Entered) -> None:
        self._run = entered.run
        self._live = entered.iteration
        self._end = entered.end

    @property
    def number(self) -> int:
        """The iteration's number in its run, counting from 1."""
        return self._live.state.number

    @property
    def step(self) -> Any:
        """The one of the run's `steps` to work on, or None if it has none."""
        steps = self._run.options.steps
        return None if steps is None else steps[self._live.state.step]

    @property
    def remaining_usd(self) -> float | None:
        """What is left of the run's cap right now, or None if it has none."""
        return self._run.remaining_usd()

    @property
    def env(self) -> dict[str, str]:
        """The variables to add to the environment of a process that this iteration starts."""
        return run_variables(self._run, self._live) | agent_launch(self._run).variables

    def record(
        self,
        response: object = None,
        /,
        *,
        cost_usd: float | Decimal | None = None,
        model: str | None = None,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cache_read_tokens: int = 0,
        cache_write_tokens: int = 0,
        cache_write_1h_tokens: int = 0,
        reasoning_tokens: int = 0,
        turns: int | None = None,
        tool_calls: int | None = None,
    ) -> None:
        """Add one model call: an API's response, a cost, or token counts to price.

        `input_tokens` leaves out the cached ones. `output_tokens` includes `reasoning_tokens`, and
        `cache_write_tokens` includes `cache_write_1h_tokens`. A call is one turn unless `turns`
        says otherwise. A bad value raises `ValueError` and changes no total.
        """
        if model and not isinstance(model, str):
            raise ValueError(f"model must be text, not {type(model).__name__}")
        cost = None if cost_usd is None else amount("cost_usd", cost_usd, ValueError)
        counts = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cache_read_tokens": cache_read_tokens,
            "cache_write_tokens": cache_write_tokens,
            "cache_write_1h_tokens": cache_write_1h_tokens,
            "reasoning_tokens": reasoning_tokens,
        }
        tokens = _checked_tokens(counts) if any(counts.values()) else NO_TOKENS
        requests = [Request(tokens=tokens)]
        asked_for = 0
        if response is not None:
            if tokens.total:
                raise ValueError("give a response or token counts, not both")
            from fullsend_otel._apis.registry import read_response

            requests, asked_for = read_response(response)
        request, *side_requests = requests
        if turns is None:
            used_a_model = cost is not None or bool(request.tokens.total)
            turns = 1 if used_a_model else 0
        else:
            turns = whole("turns", turns, ValueError)
        model = valid_unicode(model) if model else request.model
        if request.model and request.model != model:
            billing = replace(request.billing, names=(model, request.model))
            request = replace(request, billing=billing)
        request = replace(
            request,
            model=model,
            cost_usd=request.cost_usd if cost is None else cost,
            cost_is_billed=cost is None,
            turns=turns,
            summed=turns > 1,
        )
        self._live.tools_reported |= response is not None or tool_calls is not None
        tool_calls = (
            asked_for if tool_calls is None else whole("tool_calls", tool_calls, ValueError)
        )
        events: list[UsageEvent] = [request, *side_requests] if cost is None else [request]
        if tool_calls:
            events.append(Counts(tool_calls=tool_calls))
        if self._run.forked:
            RunContext(self._run, self._live).charge(RECORD, *events)
        else:  # What `RunContext` would do, but every iteration takes this path.
            self._run.charge(self._live, events, RECORD)

    def feed(self, lines: _Output | Iterable[_Output]) -> None:
        """Read usage from an agent CLI's output: whole lines or decoded events, one or many."""
        many = isinstance(lines, Iterable) and not isinstance(lines, _ONE_PART)
        for part in lines if many else (lines,):
            if not isinstance(part, _ONE_PART):
                raise TypeError(f"feed() takes lines or decoded events, not {type(part).__name__}")
            text = json.dumps(dict(part)) if isinstance(part, Mapping) else part
            data = text.encode(errors="replace") if isinstance(text, str) else bytes(text)
            self._run.feed(self._live, data if data.endswith(b"\n") else data + b"\n")

    def check(self) -> None:
        """Raise `BudgetExhausted` if a limit is reached or `timeout_minutes` has passed."""
        self._run.check(self._live)

    def succeed(self) -> None:
        """Mark the work as verified. The loop ends, or goes on to the next step."""
        self._run.judge(self._live, verified=True)

    def fail(self, reason: str = "failed") -> None:
        """Mark the iteration as failed, so that a retry is due.

        `reason` becomes its span's status.
        """
        self._run.judge(self._live, verified=False)
        self._live.state.error = valid_unicode(str(reason))[:500] or "failed"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end("" if error is None or is_clean_exit(error) else describe(error))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)


def _checked_tokens(counts: Mapping[str, int]) -> Tokens:
    """Return the counts that `record` was given as `Tokens`, or raise `ValueError`."""
    checked = {name: whole(name, count or 0, ValueError) for name, count in counts.items()}
    tokens = Tokens(
        input=checked["input_tokens"],
        output=checked["output_tokens"],
        cache_read=checked["cache_read_tokens"],
        cache_write=checked["cache_write_tokens"],
        cache_write_1h=checked["cache_write_1h_tokens"],
        reasoning=checked["reasoning_tokens"],
    )
    if tokens.cache_write_1h > tokens.cache_write:
        raise ValueError("cache_write_tokens must include cache_write_1h_tokens")
    return tokens

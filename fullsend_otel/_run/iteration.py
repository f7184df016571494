from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from decimal import Decimal
from types import TracebackType
from typing import Any, Self

from msgspec.structs import replace

from fullsend_otel._core.budget import amount, whole
from fullsend_otel._core.text import valid_unicode
from fullsend_otel._core.usage import NO_TOKENS, Request, Tokens
from fullsend_otel._run.attempt import Attempt
from fullsend_otel._run.engine import Engine
from fullsend_otel._run.inbox import Letter
from fullsend_otel._sources.responses import read_response

_Output = str | bytes | Mapping[str, Any]
_ONE_PART = (str, bytes, bytearray, Mapping)


class Iteration:
    """One try at the work, and one `agent` span. A `Run` makes these."""

    def __init__(self, engine: Engine, attempt: Attempt) -> None:
        self._engine = engine
        self._attempt = attempt
        self._outside = engine.books.tracing.enter(attempt.state.span_id, self)

    @property
    def number(self) -> int:
        """Counts from 1."""
        return self._attempt.state.number

    @property
    def step(self) -> Any:
        """The one of the run's `steps` to work on, or None if it has none."""
        steps = self._engine.options.steps
        return None if steps is None else steps[self._attempt.step_index]

    @property
    def remaining_usd(self) -> float | None:
        """What is left of the run's cap right now, or None if it has none."""
        return self._engine.remaining_usd()

    @property
    def env(self) -> dict[str, str]:
        """The variables to add to the environment of a process that this iteration starts."""
        env = {
            "TRACEPARENT": self._engine.books.tracing.traceparent(self._attempt.state.span_id),
            "FULLSEND_ITERATION": str(self.number),
        }
        if run_dir := self._engine.books.recorder.path:
            env["FULLSEND_RUN_DIR"] = str(run_dir)
        if (remaining := self.remaining_usd) is not None:
            env["FULLSEND_REMAINING_USD"] = f"{Decimal(f'{remaining:.12g}'):f}"
        return env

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
        """Add one model call: an OpenAI or Anthropic response, a cost, or token counts to price.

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
        tokens = NO_TOKENS
        if any(counts.values()):
            tokens = Tokens(
                *(whole(name, count or 0, ValueError) for name, count in counts.items())
            )
            if tokens.cache_write_1h > tokens.cache_write:
                raise ValueError("cache_write_tokens must include cache_write_1h_tokens")
        request, asked_for = Request(tokens=tokens), 0
        if response is not None:
            if tokens.total:
                raise ValueError("give a response or token counts, not both")
            request, asked_for = read_response(response)
        used_a_model = cost is not None or bool(request.tokens.total)
        turns = int(used_a_model) if turns is None else whole("turns", turns, ValueError)
        request = replace(
            request,
            model=valid_unicode(model) if model else request.model,
            cost_usd=request.cost_usd if cost is None else cost,
            turns=turns,
            summed=turns > 1,
        )
        self._attempt.tools_reported |= response is not None or tool_calls is not None
        tool_calls = (
            asked_for if tool_calls is None else whole("tool_calls", tool_calls, ValueError)
        )
        self._engine.books.record(self._attempt, Letter(request, tool_calls))

    def feed(self, lines: _Output | Iterable[_Output]) -> None:
        """Read usage from an agent CLI's output: whole lines or decoded events, one or many."""
        many = isinstance(lines, Iterable) and not isinstance(lines, _ONE_PART)
        for part in lines if many else (lines,):
            if not isinstance(part, _ONE_PART):
                raise TypeError(f"feed() takes lines or decoded events, not {type(part).__name__}")
            text = json.dumps(dict(part)) if isinstance(part, Mapping) else part
            data = text.encode(errors="replace") if isinstance(text, str) else bytes(text)
            self._engine.books.feed(self._attempt, data if data.endswith(b"\n") else data + b"\n")

    def check(self) -> None:
        """Raise `BudgetExhausted` if a limit is reached or `timeout_minutes` has passed."""
        self._engine.check(self._attempt)

    def succeed(self) -> None:
        """The work is verified. The loop ends, or goes on to the next step."""
        self._engine.judge(self._attempt, verified=True)

    def fail(self, reason: str = "failed") -> None:
        """The iteration went wrong, so a retry is due. `reason` becomes its span's status."""
        self._engine.judge(self._attempt, verified=False)
        self._attempt.state.error = valid_unicode(str(reason))[:500] or "failed"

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

    def _end(self, error: str = "") -> None:
        try:
            self._engine.end(self._attempt, error)
        finally:
            self._engine.books.tracing.restore(self._outside, self)

    def _leave(self) -> None:
        """The caller has left the loop. Only the `Run` block will learn whether by an exception."""
        state = self._attempt.state
        state.end_ns = state.end_ns or self._attempt.now_ns()
        self._engine.books.tracing.restore(self._outside, self)


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)


def is_cancellation(error: BaseException) -> bool:
    """Ctrl-C, and the cancellation of asyncio, trio or any other framework."""
    return not isinstance(error, Exception | SystemExit | GeneratorExit)


def describe(error: BaseException) -> str:
    # Never the message, which can quote a prompt or a key.
    return "cancelled" if is_cancellation(error) else type(error).__name__

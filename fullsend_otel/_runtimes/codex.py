"""Codex. Its output has no cost or model, and usage only at a turn's end, summed over the thread.

Its rollout file has the model and every request, so that is read too while it can be.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from fullsend_otel._core.usage import (
    NO_TOKENS,
    Counts,
    Notice,
    Request,
    Tokens,
    ToolEnd,
    ToolStart,
    UsageEvent,
)
from fullsend_otel._runtimes.base import Invocation, Runtime
from fullsend_otel._runtimes.fields import Json, count, label, table, tables

_KINDS = frozenset(
    {"thread.started", "turn.started", "turn.completed", "turn.failed"}
    | {"item.started", "item.updated", "item.completed"}
)
_TOOLS = frozenset(
    {"command_execution", "mcp_tool_call", "collab_tool_call", "web_search", "file_change"}
)
_NO_ROLLOUT = Notice(
    "Codex's rollout file is missing or unreadable, so usage is known only when a turn completes, "
    "and includes a resumed thread's turns from before this run; set CODEX_HOME as Codex has it"
)


class Codex(Runtime):
    name = "codex"
    output_flags = "exec --json"
    provider = "openai"

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._running: set[str] = set()
        self._begin_thread("")

    def _begin_thread(self, thread: str) -> None:
        self._thread = thread
        self._rollout: Path | None = None
        self._offset = 0
        self._next_search = 0.0
        self._rollout_has_usage = False
        # The thread's total that is already charged, or is not ours to charge.
        self._counted: Tokens = self.invocation.memory.get(f"codex {thread}", NO_TOKENS)
        self._before_last_turn = self._rollout_total = NO_TOKENS
        self._answered = self._charged_this_turn = False

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        return kind in _KINDS

    def read(self, kind: str, event: Json) -> Iterator[UsageEvent]:
        if kind == "thread.started":
            yield from self.poll()
            self._begin_thread(label(event.get("thread_id")))
        elif kind == "turn.started":
            self.finished = False
        elif kind in ("item.started", "item.completed"):
            if not self._answered and table(event.get("item")).get("type") != "error":
                self._answered = True
                yield from self._catch_up()
            yield from self._item(kind, table(event.get("item")))
        elif kind in ("turn.completed", "turn.failed"):
            self.finished = True
            self.error = "codex reported a failed turn" if kind == "turn.failed" else ""
            yield from self._catch_up()
            yield from self._turn_end(_tokens(table(event.get("usage"))))

    def _item(self, kind: str, item: Json) -> Iterator[UsageEvent]:
        tool, item_id = label(item.get("type")), label(item.get("id"))
        if tool not in _TOOLS:
            return
        if item_id not in self._running:
            self._running.add(item_id)
            yield ToolStart(item_id, label(item.get("tool")) or tool)
        if kind == "item.completed":
            self._running.discard(item_id)
            yield ToolEnd(item_id, item.get("status") in ("failed", "declined"))
            yield Counts(tool_calls=max(0, len(tables(item.get("changes"))) - 1))

    def _turn_end(self, total: Tokens) -> Iterator[UsageEvent]:
        if total.total:
            if not self._rollout_has_usage and self.invocation.env is not None:
                yield _NO_ROLLOUT
            if not self._charged_this_turn and self._counted.covers(total):
                # A turn is never free, so this total does not build on the one that we know.
                earlier = self._before_last_turn
                self._counted = NO_TOKENS if earlier.covers(total) else earlier
            yield from self._charge(total, summed=True)
        if not self._charged_this_turn:
            yield Counts(turns=1)
        self._charged_this_turn = False

    def _charge(self, total: Tokens, *, summed: bool) -> Iterator[UsageEvent]:
        tokens = total.beyond(self._counted)
        if tokens.total:
            self._counted += tokens
            if self._thread:
                self.invocation.memory[f"codex {self._thread}"] = self._counted
            self._charged_this_turn = True
            yield Request(self.model, tokens, summed=summed)

    def poll(self) -> Iterator[UsageEvent]:
        for entry in self._new_entries():
            payload = table(entry.get("payload"))
            if entry.get("type") == "turn_context":
                self.model = label(payload.get("model")) or self.model
            elif payload.get("type") == "task_started":
                self._before_last_turn = self._rollout_total
            elif payload.get("type") == "token_count":
                total = _tokens(table(table(payload.get("info")).get("total_token_usage")))
                if not total.total:
                    continue
                self._rollout_has_usage, self._rollout_total = True, total
                if self._predates_us(entry):
                    self._counted = total
                else:
                    yield from self._charge(total, summed=False)

    def close(self) -> Iterable[UsageEvent]:
        super().close()
        return self._catch_up()

    def _catch_up(self) -> Iterator[UsageEvent]:
        """Read the rollout file at a moment when it must exist."""
        self._next_search = 0.0
        yield from self.poll()
        if self._rollout is None and self.invocation.env is not None:
            yield _NO_ROLLOUT

    def _predates_us(self, entry: Json) -> bool:
        try:
            written = datetime.fromisoformat(label(entry.get("timestamp"))).timestamp()
        except ValueError:
            return False
        return written + 0.001 < self.invocation.start_ns / 1e9

    def _new_entries(self) -> Iterator[Json]:
        env = self.invocation.env
        if env is None or not re.fullmatch(r"[\w-]+", self._thread):
            return
        try:
            if self._rollout is None and time.monotonic() >= self._next_search:
                self._next_search = time.monotonic() + 0.2  # there can be many sessions
                home = Path(env.get("CODEX_HOME") or Path(env.get("HOME") or Path.home(), ".codex"))
                self._rollout = next(home.glob(f"sessions/**/rollout-*-{self._thread}.jsonl"), None)
            if self._rollout is None or not self._rollout.is_file():
                self._rollout = None
                return
            with self._rollout.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        return
                    self._offset += len(line)
                    if re.search(rb'"(token_count|turn_context|task_started)"', line):
                        yield _decode(line)
        except (OSError, RuntimeError):
            self._rollout = None


def _decode(line: bytes) -> Json:
    try:
        return table(json.loads(line))
    except (ValueError, RecursionError):
        return {}


def _tokens(usage: Json) -> Tokens:
    return Tokens.from_prompt(
        count(usage.get("input_tokens")),
        count(usage.get("output_tokens")),
        count(usage.get("cached_input_tokens")),
        count(usage.get("cache_write_input_tokens")),
        count(usage.get("reasoning_output_tokens")),
    )

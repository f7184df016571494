"""Codex. Its output has no cost or model, and usage only at a turn's end, summed over the thread.

Its rollout file has the model and every request, so that is read too while it can be.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fullsend_otel._core.usage import Counts, Notice, Tokens, ToolEnd, ToolStart, Unseen, UsageEvent
from fullsend_otel._sources.base import Invocation, Runtime
from fullsend_otel._sources.codex_conversation import Conversation, tokens_in
from fullsend_otel._sources.fields import Json, label, table, tables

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
        self._answered = False
        # A script may run several at once, and only their first events say which is which.
        self._threads: dict[str, Conversation] = {}

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        return kind in _KINDS

    def read(self, kind: str, event: Json) -> Iterator[UsageEvent]:
        if kind == "thread.started" or not self._threads:
            thread_id, self._answered = label(event.get("thread_id")), False
            known = self._threads.pop(thread_id, None)
            self._threads[thread_id] = known or Conversation(thread_id, self.invocation, self.model)
        latest = next(reversed(self._threads.values()))
        if kind in ("thread.started", "turn.started"):
            self.finished, latest.mid_turn = False, True
        elif kind in ("item.started", "item.completed"):
            if not self._answered and table(event.get("item")).get("type") != "error":
                self._answered = True
                yield from self._catch_up([latest])
            yield from self._item(kind, table(event.get("item")))
        elif kind in ("turn.completed", "turn.failed"):
            self.error = "codex reported a failed turn" if kind == "turn.failed" else ""
            yield from self._turn_end(
                self._mid_turn() or [latest], tokens_in(table(event.get("usage")))
            )
            self.finished = True

    def poll(self) -> Iterator[UsageEvent]:
        for thread in self._mid_turn():
            yield from thread.poll()
            self.model = thread.model or self.model

    def close(self) -> Iterator[UsageEvent]:
        super().close()
        yield from self._catch_up(self._threads.values())
        if any(thread.lacks_usage for thread in self._threads.values()):
            yield Unseen()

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

    def _turn_end(self, candidates: list[Conversation], total: Tokens) -> Iterator[UsageEvent]:
        yield from self._catch_up(candidates)
        if not total.total and len(candidates) > 1:
            return  # nothing says which one has ended, so all are still followed
        thread = max(
            reversed(candidates),
            key=lambda each: (each.rollout_total == total, not each.rollout_total.total),
        )
        if total.total and not thread.rollout_total.total and self.invocation.env is not None:
            yield _NO_ROLLOUT
        yield from thread.end_turn(total)

    def _mid_turn(self) -> list[Conversation]:
        return [thread for thread in self._threads.values() if thread.mid_turn]

    def _catch_up(self, threads: Iterable[Conversation]) -> Iterator[UsageEvent]:
        """Read the rollout files at a moment when they must exist."""
        for thread in threads:
            yield from thread.poll(must_exist=True)
            self.model = thread.model or self.model
            if thread.rollout is None and self.invocation.env is not None:
                yield _NO_ROLLOUT

"""One Codex conversation's usage, from its rollout file and from the totals in the output."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from fullsend_otel._core.usage import NO_TOKENS, Counts, Request, Tokens
from fullsend_otel._sources.base import Invocation
from fullsend_otel._sources.fields import Json, count, label, table


class Conversation:
    def __init__(self, thread_id: str, invocation: Invocation, model: str) -> None:
        self.model = model
        self.mid_turn = True
        self.rollout: Path | None = None
        self.rollout_total = self._before_last_turn = NO_TOKENS
        self._id = thread_id
        self._invocation = invocation
        self._offset = 0
        self._next_search = 0.0
        # The part of its total that is already charged, or is not ours to charge.
        self._counted: Tokens = invocation.memory.get(f"codex {thread_id}", NO_TOKENS)
        self._charged_this_turn = self._ended_with_total = False
        # Output that is held back can be turns behind the rollout file.
        self._charged_ahead: set[Tokens] = set()

    @property
    def lacks_usage(self) -> bool:
        return self.rollout is None and (self.mid_turn or not self._ended_with_total)

    def poll(self, *, must_exist: bool = False) -> Iterator[Request]:
        if must_exist:
            self._next_search = 0.0
        for entry in self._new_entries():
            payload = table(entry.get("payload"))
            if entry.get("type") == "turn_context":
                self.model = label(payload.get("model")) or self.model
            elif payload.get("type") == "task_started":
                self._before_last_turn = self.rollout_total
            elif payload.get("type") == "token_count":
                total = tokens_in(table(table(payload.get("info")).get("total_token_usage")))
                if not total.total:
                    continue
                self.rollout_total = total
                if self._predates_us(entry):
                    self._counted = total
                else:
                    self._charged_ahead.add(total)
                    yield from self._charge(total, summed=False)

    def end_turn(self, total: Tokens) -> Iterator[Request | Counts]:
        self._ended_with_total = bool(total.total)
        if total in self._charged_ahead:
            self._charged_ahead = {each for each in self._charged_ahead if not total.covers(each)}
            self._charged_this_turn = True
        elif total.total:
            if not self._charged_this_turn and self._counted.covers(total):
                # A turn is never free, so this total does not build on the one that we know.
                earlier = self._before_last_turn
                self._counted = NO_TOKENS if earlier.covers(total) else earlier
            yield from self._charge(total, summed=True)
        if not self._charged_this_turn:
            yield Counts(turns=1)
        self._charged_this_turn = self.mid_turn = False

    def _charge(self, total: Tokens, *, summed: bool) -> Iterator[Request]:
        tokens = total.beyond(self._counted)
        if tokens.total:
            self._counted += tokens
            if self._id:
                self._invocation.memory[f"codex {self._id}"] = self._counted
            self._charged_this_turn = True
            yield Request(self.model, tokens, summed=summed)

    def _predates_us(self, entry: Json) -> bool:
        try:
            written = datetime.fromisoformat(label(entry.get("timestamp"))).timestamp()
        except ValueError:
            return False
        return written + 0.001 < self._invocation.start_ns / 1e9

    def _new_entries(self) -> Iterator[Json]:
        env = self._invocation.env
        if env is None or not re.fullmatch(r"[\w-]+", self._id):
            return
        try:
            if self.rollout is None and time.monotonic() >= self._next_search:
                self._next_search = time.monotonic() + 0.2  # there can be many sessions
                home = Path(env.get("CODEX_HOME") or Path(env.get("HOME") or Path.home(), ".codex"))
                self.rollout = next(home.glob(f"sessions/**/rollout-*-{self._id}.jsonl"), None)
            if self.rollout is None or not self.rollout.is_file():
                self.rollout = None
                return
            with self.rollout.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        return
                    self._offset += len(line)
                    if re.search(rb'"(token_count|turn_context|task_started)"', line):
                        yield _decode(line)
        except (OSError, RuntimeError):
            self.rollout = None


def _decode(line: bytes) -> Json:
    try:
        return table(json.loads(line))
    except (ValueError, RecursionError):
        return {}


def tokens_in(usage: Json) -> Tokens:
    return Tokens.from_prompt(
        count(usage.get("input_tokens")),
        count(usage.get("output_tokens")),
        count(usage.get("cached_input_tokens")),
        count(usage.get("cache_write_input_tokens")),
        count(usage.get("reasoning_output_tokens")),
    )

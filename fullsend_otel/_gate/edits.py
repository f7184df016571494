"""Chooses the least that must change in a request, among the changes that its host takes."""

from __future__ import annotations

from fullsend_otel._apis.request import LEAST_THINKING, ModelRequest
from fullsend_otel._core.fields import KeyPath
from fullsend_otel._gate.memory import Memory

Edits = dict[KeyPath, object]
# Stands for the note's own key, which moves as a conversation grows.
_NOTE: KeyPath = ("the note",)


class Editor:
    """Chooses one request's edits, and gives them up one kind at a time if its host objects."""

    def __init__(self, memory: Memory, request: ModelRequest) -> None:
        self._rejected = memory.rejected
        self._request = request
        # What this request has given up, and what of that it gave up last.
        self._dropped: set[KeyPath] = set()
        self._last_dropped: list[KeyPath] = []

    @property
    def can_lower_limit(self) -> bool:
        """Whether the request's output limit can be set or lowered."""
        return all(map(self._may_set, self._limit_keys))

    @property
    def can_add_note(self) -> bool:
        """Whether the note that asks the agent to wrap up can be added to the request."""
        return bool(self._request.note) and self.can_lower_limit and self._may_set(_NOTE)

    def edits(self, limit: int | None, uses: int, with_note: bool = False) -> Edits:
        """Return the values to set in the request's body, by their keys.

        They ask for the reply's usage, make `limit` the output limit if it is given, and allow at
        most `uses` of each server tool. `with_note` adds the wrap-up note.
        """
        request = self._request
        edits: Edits = {request.usage_key: True}
        if with_note:
            edits |= request.note
        edits |= {tool.limit_key: uses for tool in request.tools if uses < tool.uses}
        if limit is not None and self.can_lower_limit:
            above = [key for key, asked in request.limits.items() if asked > limit]
            edits |= dict.fromkeys(above or [request.new_limit_key], limit)
            budget = max(LEAST_THINKING, limit * 3 // 4)
            edits |= {key: budget for key, asked in request.thinking.items() if asked >= limit}
        return {key: value for key, value in edits.items() if self._may_set(key)}

    def drop_some(self, edits: Edits, error: bytes) -> None:
        """Give up a part of the `edits` that got this error: the note first, and the limit last."""
        limit = [key for key in edits if key in (*self._limit_keys, *self._request.thinking)]
        named = [key for key in edits if any(name.encode() in error for name in _names(key))]
        if edits.keys() & self._request.note.keys():
            dropped = [_NOTE]
        else:
            dropped = named or [key for key in edits if key not in limit] or limit
        self._dropped.update(dropped)
        self._last_dropped = dropped

    def remember_rejection(self) -> None:
        """Note that the request has gone through, so that what it last gave up was the cause."""
        self._rejected.update(map(self._entry, self._last_dropped))

    @property
    def _limit_keys(self) -> list[KeyPath]:
        return list(self._request.limits) or [self._request.new_limit_key]

    def _may_set(self, key: KeyPath) -> bool:
        is_rejected = key in self._dropped or self._entry(key) in self._rejected
        return bool(key) and not (self._request.sealed or is_rejected)

    def _entry(self, key: KeyPath) -> tuple[str, str, KeyPath]:
        """Return what a rejection of this key is remembered by: its host, model and key."""
        request = self._request
        # One model's refusal of a limit must not cost the others their bound.
        return request.url.netloc, "" if key == request.usage_key else request.model, key


def _names(key: KeyPath) -> list[str]:
    """Return the names by which an error message may refer to a key."""
    return [part for part in key[-2:] if isinstance(part, str)]

"""Adds up what the runs inside one iteration report, by how else the iteration may hear of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from msgspec import Struct

from fullsend_otel._core.usage import InnerUsage, Printing, Usage, add_usage


class _Part(Struct):
    printing: Printing
    from_output: bool
    output_name: str = ""
    # The iteration's agent has printed a total that includes it.
    covered: bool = False
    models: dict[str, Usage] = {}


class Accounts(Struct):
    """Each by model."""

    # Nothing else tells of this.
    own: dict[str, Usage]
    # The iteration's output tells of this too.
    read: dict[str, Usage]
    # This comes from an output that is not the iteration's, and its proxy may have read it.
    told: dict[str, Usage]


class InnerTally:
    def __init__(self, output_shows: Callable[[str, Printing], bool]) -> None:
        self._output_shows = output_shows
        self._first_ids: dict[str, str] = {}
        self._parts: dict[tuple[object, ...], _Part] = {}

    def add(self, event: InnerUsage, models: Mapping[str, Usage]) -> None:
        key = event.printing, event.from_output, event.output_name
        part = self._parts.setdefault(key, _Part(*key))
        if event.first_id:
            self._first_ids[event.output_name] = event.first_id
        for model, usage in models.items():
            add_usage(part.models, model, usage)

    def cover(self, usd: float) -> bool:
        """A printed total has grown by `usd`, which includes the inner runs if it is large enough.

        Returns whether it is taken to include them, though it is larger than their spend.
        """
        unseen = {
            key: part
            for key, part in self._parts.items()
            if part.printing != "never" and not self._is_shown(part)
        }
        spend = sum(usage.spend_usd for part in unseen.values() for usage in part.models.values())
        if not spend or usd < spend - 0.005:  # It may be rounded to cents.
            return False
        for key, part in unseen.items():
            covered = _Part(part.printing, part.from_output, covered=True)
            covered = self._parts.setdefault((part.from_output,), covered)
            for model, usage in self._parts.pop(key).models.items():
                add_usage(covered.models, model, usage)
        return usd > spend + 0.005

    def add_to(self, accounts: Accounts, proxied: bool) -> None:
        for part in self._parts.values():
            shown = self._is_shown(part)
            if proxied and part.from_output:
                account = {} if shown else accounts.told
            else:
                account = accounts.read if shown else accounts.own
            for model, usage in part.models.items():
                add_usage(account, model, usage)

    def _is_shown(self, part: _Part) -> bool:
        first_id = self._first_ids.get(part.output_name, "")
        return part.covered or self._output_shows(first_id, part.printing)

"""Adds up what the runs inside one iteration report, by how else the iteration may hear of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from fullsend_otel._core.usage import InnerUsage, Usage, add_models


class _Kind(NamedTuple):
    from_output: bool
    may_be_in_a_total: bool = False
    output_name: str = ""
    # The iteration's agent has printed a total that includes it.
    covered: bool = False


class Accounts(Struct):
    """Each by model."""

    # Nothing else tells of this.
    own: dict[str, Usage]
    # The iteration's output tells of this too.
    read: dict[str, Usage]
    # This comes from an output that is not the iteration's, and its proxy may have read it.
    told: dict[str, Usage]


class InnerTally:
    def __init__(self, output_has: Callable[[str], bool]) -> None:
        """`output_has` tells whether the iteration's own output has a mark."""
        self._output_has = output_has
        self._marks: dict[str, list[str]] = {}
        self._usage: dict[_Kind, dict[str, Usage]] = {}

    def add(self, event: InnerUsage, models: Mapping[str, Usage]) -> None:
        if event.marks:
            self._marks[event.output_name] = event.marks
        kind = _Kind(event.from_output, event.may_be_in_a_total, event.output_name)
        add_models(self._usage.setdefault(kind, {}), models)

    def cover(self, usd: float) -> bool:
        """A printed total has grown by `usd`, which includes the inner runs if it is large enough.

        Returns whether it is taken to include them, though it is larger than their spend.
        """
        kinds = [
            kind for kind in self._usage if kind.may_be_in_a_total and not self._is_shown(kind)
        ]
        spend = sum(usage.spend_usd for kind in kinds for usage in self._usage[kind].values())
        if not spend or usd < spend - 0.005:  # It may be rounded to cents.
            return False
        for kind in kinds:
            covered = self._usage.setdefault(_Kind(kind.from_output, covered=True), {})
            add_models(covered, self._usage.pop(kind))
        return usd > spend + 0.005

    def add_to(self, accounts: Accounts, proxied: bool) -> None:
        for kind, models in self._usage.items():
            shown = self._is_shown(kind)
            if not (proxied and kind.from_output):
                add_models(accounts.read if shown else accounts.own, models)
            elif not shown:
                add_models(accounts.told, models)

    def _is_shown(self, kind: _Kind) -> bool:
        return kind.covered or any(map(self._output_has, self._marks.get(kind.output_name, ())))

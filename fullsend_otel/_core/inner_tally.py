"""Adds up what the runs inside one iteration report, by how else the iteration may hear of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from fullsend_otel._core.usage import InnerUsage, Usage, add_models


class _Kind(NamedTuple):
    """A class of inner usage, by which of the iteration's other sources may tell of it too."""

    from_output: bool
    may_be_in_a_total: bool = False
    output_name: str = ""
    # The iteration's agent has printed a total that includes it.
    covered: bool = False


class Accounts(Struct):
    """An iteration's usage by model, in three parts that overlap its output in different ways."""

    # No other source tells of this, so it adds to the agent's usage.
    own: dict[str, Usage]
    # The agent's requests as other sources saw them, which its output may show too.
    agent: dict[str, Usage]
    # This comes from an inner run's output, and the iteration's proxy may have read it too.
    inner_output: dict[str, Usage]


class InnerTally:
    """The usage of the runs inside one iteration, kept apart so that none of it counts twice."""

    def __init__(self, output_has: Callable[[str], bool]) -> None:
        """Start empty. `output_has` says whether the iteration's own output has a given mark."""
        self._output_has = output_has
        self._marks: dict[str, list[str]] = {}
        self._usage: dict[_Kind, dict[str, Usage]] = {}

    def add(self, event: InnerUsage, models: Mapping[str, Usage]) -> None:
        """Count `models`, the part of the event's usage that is new to the iteration."""
        if event.marks:
            self._marks[event.output_name] = event.marks
        kind = _Kind(event.from_output, event.may_be_in_a_total, event.output_name)
        add_models(self._usage.setdefault(kind, {}), models)

    def cover(self, usd: float) -> bool:
        """Take a printed total's growth of `usd` to include the inner runs, if it is that large.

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
        """Add each kind of inner usage to the part of `accounts` where it belongs."""
        for kind, models in self._usage.items():
            shown = self._is_shown(kind)
            if not (proxied and kind.from_output):
                add_models(accounts.agent if shown else accounts.own, models)
            elif not shown:
                add_models(accounts.inner_output, models)

    def _is_shown(self, kind: _Kind) -> bool:
        """Return whether the iteration's own output includes this usage."""
        return kind.covered or any(map(self._output_has, self._marks.get(kind.output_name, ())))

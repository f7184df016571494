"""A run's steps and its climbing spend, placed in percent of its time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from typing import Any

from fullsend_otel._core.text import dollars
from fullsend_otel._reports import tree, words
from fullsend_otel._reports.runs import RunMetrics
from fullsend_otel._reports.timeline import Step


def waterfall(root: Step, run: RunMetrics, most: int) -> dict[str, Any]:
    def place(time_ns: int) -> float:
        share = (time_ns - root.start_ns) / max(1, root.end_ns - root.start_ns)
        return round(100 * min(1, max(0, share)), 2)

    steps = list(_flatten(root, 0))
    # Where not all fit, iterations outrank calls, and costly steps cheap ones.
    shown = heapq.nsmallest(
        most, range(len(steps)), lambda n: (steps[n][0], -steps[n][1].spend_usd)
    )
    climb, spent = [], 0.0
    for time_ns, amount in sorted(_charges(root)):
        spent += amount
        climb.append((place(time_ns), round(spent, 6)))
    return {
        "steps": [
            (
                depth,
                step.kind,
                words.visible(step.title),
                place(step.start_ns),
                place(step.end_ns),
                words.duration((step.end_ns - step.start_ns) / 1e9),
                tree.cost(step),
                words.visible(tree.notes(step)),
                bool(step.error),
            )
            for depth, step in (steps[n] for n in sorted(shown))
        ],
        "omitted": len(steps) - len(shown),
        "climb": climb[:: -math.ceil(len(climb) / most)][::-1] if climb else [],
        "spend": words.spend(run.spend_usd, run.cost_source),
        "cap": [run.max_cost_usd, dollars(run.max_cost_usd)] if run.max_cost_usd else None,
    }


def _flatten(step: Step, depth: int) -> Iterator[tuple[int, Step]]:
    yield depth, step
    for child in step.children:
        yield from _flatten(child, depth + 1)


def _charges(step: Step) -> Iterator[tuple[int, float]]:
    """When money was spent. What a step's children leave out is charged at its end."""
    for child in step.children:
        yield from _charges(child)
    own = step.spend_usd - sum(child.spend_usd for child in step.children)
    if own > 1e-9:
        yield step.end_ns, own

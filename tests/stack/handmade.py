"""OTLP requests for what is slow or impossible to get from a real run."""

import math
import os
import time

UPSTREAM_SCOPE = "github.com/fullsend-ai/fullsend/internal/telemetry"


def request(*spans, scope="fullsend_otel"):
    resource = {"attributes": _attributes({"service.name": "fullsend", "host.name": _new_id()})}
    scope_spans = [{"scope": {"name": scope}, "spans": list(spans)}]
    return {"resourceSpans": [{"resource": resource, "scopeSpans": scope_spans}]}


class Trace:
    """One run. Its methods make spans; keyword arguments are `fullsend.*` attributes."""

    def __init__(self, agent, *, hours_ago=0, **always):
        self.agent = agent
        self.trace_id, self.root_id = _new_id(16), _new_id()
        self.run_id = f"fs-{_new_id(6)}"
        self._end_ns = time.time_ns() - int(hours_ago * 3600e9)
        self._always = always

    def root(self, spend, **more):
        ending = {"outcome": "complete", "cost_source": "reported", "over_budget": False}
        return self.span("run", self._totals(spend, **ending | more))

    def iteration(self, number, spend, **more):
        return self.span("agent", self._totals(spend, **more) | {"iteration": number})

    def warning(self, number, spend):
        attributes = self._totals(spend, reported=0.0, near_cap=True) | {"iteration": number}
        return self.span("budget_warning", attributes) | {"parentSpanId": _new_id()}

    def progress(self, number, spend):
        return self.span("progress", self._totals(spend, reported=0.0) | {"iteration": number})

    def reading(self, budget, account_id, used_share, resets_at=0):
        figures = {"account_id": account_id, "used_share": used_share, "resets_at": resets_at}
        attributes = {f"shared_budget.{key}": value for key, value in figures.items()}
        ours = {"run_id": self.run_id, "shared_budget": budget, "shared_budget.per": ""}
        return self.span("shared_budget", _prefixed(ours | attributes))

    def upstream_root(self, cost, failed=False, **more):
        attributes = _prefixed({"agent": self.agent, "cost_usd": cost, **self._always, **more})
        return self.span("run", attributes) | {"status": {"code": 2 if failed else 1}}

    def upstream_iteration(self, number, cost):
        attributes = {"gen_ai.agent.name": self.agent, "fullsend.cost_usd": cost}
        return self.span("agent", attributes | {"iteration": number})

    def span(self, name, attributes):
        return {
            "traceId": self.trace_id,
            "spanId": self.root_id if name == "run" else _new_id(),
            "parentSpanId": "" if name == "run" else self.root_id,
            "name": name,
            "startTimeUnixNano": str(self._end_ns - 10**9),
            "endTimeUnixNano": str(self._end_ns),
            "attributes": _attributes(attributes),
        }

    def _totals(self, spend, reported=None, **more):
        ours = {"run_id": self.run_id, "agent": self.agent, "spend_usd": spend, "cost_usd": spend}
        reported = spend if reported is None else reported
        return _prefixed(ours | self._always | more) | {"total_cost_usd": reported}


def _new_id(size=8):
    return os.urandom(size).hex()


def _prefixed(attributes):
    return {f"fullsend.{key}": value for key, value in attributes.items()}


def _attributes(attributes):
    kinds = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}
    return [
        {"key": key, "value": {kinds[type(value)]: _json(value)}}
        for key, value in attributes.items()
        if value is not None
    ]


def _json(value):
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity"
    return value

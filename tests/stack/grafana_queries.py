"""Asks Prometheus what Grafana would ask it for the shipped dashboard."""

import json
import math
import time

from local_stack import CONFIG

DASHBOARD = json.loads((CONFIG / "grafana" / "dashboards" / "fullsend.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}


def ask(stack, title, hours=7 * 24, label="fullsend_label_repo"):
    panel = PANELS[title]
    (target,) = panel["targets"]
    end, seconds = math.ceil(time.time()), hours * 3600
    step = seconds // panel.get("maxDataPoints", 1)
    query = target["expr"]
    for variable, value in {
        "$__range": f"{seconds}s",
        "$__interval_ms": step * 1000,
        "${__from}": (end - seconds) * 1000,
        "${__to:date:seconds}": end,
        "${label}": label,
    }.items():
        query = query.replace(variable, str(value))
    if target["instant"]:
        return stack.api("query", query=query, time=end)["result"]
    # Grafana rounds both ends down to a whole step.
    start, end = (end - seconds) // step * step, end // step * step
    return stack.api("query_range", query=query, start=start, end=end, step=step)["result"]

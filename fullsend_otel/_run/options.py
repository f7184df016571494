"""Checks what a `Run` is given, before anything runs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from opentelemetry.trace import TracerProvider

from fullsend_otel._config.ci import work_item_from_environment
from fullsend_otel._config.prices import Prices, read_prices
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import Limits, amount, whole
from fullsend_otel._core.state import Resumed
from fullsend_otel._core.text import valid_unicode
from fullsend_otel._log import log
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._stores.files import default_output_dir

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

    from fullsend_otel._budgets.reservation import Reservation
    from fullsend_otel._proxy.settings import ProxySettings

# A CI runner is gone before any `send`. A collector that refuses the connection is not waited for.
DEFAULT_EXPORT_TIMEOUT = 10.0
# The calls of `instrument_http()` that have not been undone.
http_hooks: set[object] = set()


@dataclass
class Options:
    """A run's settings, checked and with their defaults filled in."""

    name: str
    limits: Limits
    steps: list[Any] | None
    model: str
    runtime: str | None
    prices: Prices
    work_item_id: str
    labels: dict[str, str]
    output_dir: Path | None
    tracer_provider: TracerProvider | None
    meter_provider: MeterProvider | None
    export_timeout: float
    notify: list[str] = field(repr=False)
    proxy: ProxySettings | None = None
    # The run goes on, with a warning, if the proxy cannot start.
    proxy_is_optional: bool = False
    # The process is a user's program, which may fork.
    may_fork: bool = True
    # Why the proxy cannot start, if that is known already.
    proxy_fault: str = ""
    # The agent is in a container or on another machine, so its requests may pass no proxy.
    works_elsewhere: bool = False
    budgets: Reservation | None = None
    # An outer run may read this one's usage on our stdout too.
    prints: bool = True
    wrap_up: bool = True
    stops_loops: bool = False
    resumes: Resumed | None = None

    @property
    def limits_spend(self) -> bool:
        """Whether the run or a shared budget limits dollars, or the run limits tokens or a plan."""
        if self.limits.max_cost_usd or self.limits.max_tokens or self.limits.max_plan_percent:
            return True
        return bool(self.budgets and self.budgets.limits_dollars)

    @property
    def is_gated(self) -> bool:
        """Whether the proxy or the HTTP hook will see the run's requests before they are sent."""
        return bool(self.proxy or http_hooks) and not self.works_elsewhere

    @property
    def has_hard_limit(self) -> bool:
        """Whether dollars or tokens are limited while an iteration runs."""
        return self.limits.hard_cap and self.limits_spend


def read_options(given: Mapping[str, Any]) -> Options:
    """Check the arguments of `Run`, any of which may be missing, and return them as `Options`.

    A wrong one raises `ConfigError`, as in each of the checks below.
    """

    def limit(name: str, check: Callable[[str, object], Any], default: float = 0) -> Any:
        return default if given.get(name) is None else check(name, given[name])

    settings = proxy(given.get("proxy"), given.get("proxy_hosts"))
    limits = Limits(
        max_cost_usd=limit("max_cost_usd", amount, 0.0),
        max_tokens=limit("max_tokens", whole),
        max_turns=limit("max_turns", whole),
        max_tool_calls=limit("max_tool_calls", whole),
        max_iterations=limit("max_iterations", partial(whole, least=1)),
        timeout_minutes=limit("timeout_minutes", amount, 0.0),
        hard_cap=given.get("hard_cap") is None or switch("hard_cap", given["hard_cap"]),
        max_plan_percent=limit("max_plan_percent", percent, 0.0),
        warn_at=warn_at(given.get("warn_at", 0.8)),
    )
    options = Options(
        name=text("name", given.get("name", "")) or "agent",
        limits=limits,
        steps=steps(given.get("steps")),
        model=text("model", given.get("model") or ""),
        runtime=runtime(given.get("runtime")),
        prices=read_prices(given.get("prices")),
        work_item_id=work_item(given.get("work_item_id")),
        labels=labels(given.get("labels")),
        output_dir=output_dir(given.get("output_dir")),
        tracer_provider=given.get("tracer_provider"),
        meter_provider=given.get("meter_provider"),
        export_timeout=export_timeout(given.get("export_timeout")),
        notify=notify_urls(given.get("notify")),
        proxy=settings,
        wrap_up=given.get("wrap_up") is None or switch("wrap_up", given["wrap_up"]),
    )
    options.budgets = budgets(given.get("budgets"), options)
    return options


def text(name: str, value: object) -> str:
    """Check that an argument is a string, and return it as valid Unicode."""
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be text, not {type(value).__name__}")
    valid = valid_unicode(value)
    if valid != value:
        log.warning(f"{name} is not valid Unicode, and is recorded as {valid}")
    return valid


def path(name: str, value: object) -> Path:
    """Check that an argument is a path, and return it with `~` expanded."""
    if not value or not isinstance(value, str | os.PathLike):
        found = type(value).__name__ if value else repr(value)
        raise ConfigError(f"{name} must be a path, not {found}")
    return Path(os.path.expanduser(value))


def switch(name: str, value: object) -> bool:
    """Return an argument as a boolean, unless it is a string, which is an error."""
    if isinstance(value, str):  # "false" would be true
        raise ConfigError(f"{name} must be True or False, not text")
    return bool(value)


def labels(given: Mapping[str, object] | None) -> dict[str, str]:
    """Check a run's labels, and return them with each value as text."""
    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(f"labels must be a mapping, not {type(given).__name__}")
    return {
        text("a label's key", key): text(f"label {key}", str(value))
        for key, value in (given or {}).items()
    }


def runtime(name: str | None) -> str | None:
    """Check that `name` is None or names an agent CLI whose output can be read, and return it."""
    if name is not None and name not in RUNTIMES:
        raise ConfigError(f"runtime must be one of {', '.join(RUNTIMES)}, not {name!r}")
    return name


def warn_at(share: object) -> float:
    """Check and return the share of the cap at which a run warns."""
    checked = amount("warn_at", share)
    if not 0 < checked <= 1:
        raise ConfigError(f"warn_at is a share of the cap, above 0 and at most 1, but is {share}")
    return checked


def percent(name: str, value: object) -> float:
    """Check and return a percentage."""
    checked = amount(name, value)
    if checked > 100:
        raise ConfigError(f"{name} must be at most 100, but is {value}")
    return checked


def steps(given: Iterable[Any] | None) -> list[Any] | None:
    """Check a run's steps, and return them as a list, or None if none were given."""
    if isinstance(given, str | bytes):
        raise ConfigError("steps must be a list of steps, not one string")
    if not isinstance(given, Iterable | None):
        raise ConfigError(f"steps must be a list of steps, not {type(given).__name__}")
    return None if given is None else list(given)


def storable(step: object) -> Any:
    """Return a step as metrics.json shows it: itself if it is JSON, or else its name."""
    try:
        return json.loads(valid_unicode(json.dumps(step, ensure_ascii=False, allow_nan=False)))
    except (TypeError, ValueError, RecursionError):
        return valid_unicode(str(getattr(step, "__name__", step)))


def output_dir(given: str | os.PathLike[str] | Literal[False] | None) -> Path | None:
    """Return the absolute directory for runs' files, or None if `given` is False."""
    if given is False:
        return None
    return path("output_dir", given or default_output_dir()).absolute()


def budgets(given: str | os.PathLike[str] | None, run: Options) -> Reservation | None:
    """Return the run's reservation in the shared budgets, if a budgets file is named.

    The file is `given`, or else the one in FULLSEND_OTEL_BUDGETS.
    """
    if given is None:
        given = os.environ.get("FULLSEND_OTEL_BUDGETS")
        if not given:
            return None
    from fullsend_otel._budgets.reservation import Reservation

    return Reservation.from_file(path("budgets", given), run.name, run.work_item_id, run.labels)


def proxy(wanted: object, hosts: Iterable[str] | None) -> ProxySettings | None:
    """Return the proxy's settings, or None if no proxy is wanted."""
    if isinstance(hosts, str) or not isinstance(hosts, Iterable | None):
        raise ConfigError(f"proxy_hosts must be a list of hosts, not {type(hosts).__name__}")
    if not switch("proxy", wanted):
        if hosts:
            raise ConfigError("proxy_hosts needs proxy=True")
        return None
    from fullsend_otel._proxy.settings import ProxySettings

    return ProxySettings(hosts or (), os.environ)


def notify_urls(given: object) -> list[str]:
    """Check the URLs to notify, and return them as a list.

    `given` is a URL, a list of them, or None. An unset CI secret is empty, and is left out.
    """
    urls = [given] if isinstance(given, str) else given or []
    if not (isinstance(urls, Sequence) and all(isinstance(url, str) for url in urls)):
        raise ConfigError("notify must be a URL or a list of URLs")
    urls = [url for url in urls if url.strip()]
    for number, url in enumerate(urls, 1):
        try:
            import apprise
        except ImportError:
            raise ConfigError(
                "--notify needs Apprise: install the notify extra, or pip install apprise"
            ) from None
        if not (url.isprintable() and apprise.Apprise(url)):
            raise ConfigError(
                f"notification URL {number} is not one that Apprise knows; "
                "a plain webhook is jsons://HOST/PATH, or json:// without TLS"
            )
    return urls


def export_timeout(given: float | None) -> float:
    """Return the seconds to wait for the export: as given, from the environment, or by default."""
    if given is not None:
        return amount("export_timeout", given)
    variable = "FULLSEND_OTEL_EXPORT_TIMEOUT"
    try:
        return amount(variable, float(os.environ.get(variable) or DEFAULT_EXPORT_TIMEOUT))
    except ValueError:
        log.warning(f"{variable} is not a number of seconds; using {DEFAULT_EXPORT_TIMEOUT}")
        return DEFAULT_EXPORT_TIMEOUT


def work_item(given: str | int | None) -> str:
    """Return the id of the work item: as given, or else from the environment."""
    if given is None or given == "":
        return work_item_from_environment()
    return text("work_item_id", str(given))

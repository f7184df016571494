"""Sends a run's budget warnings and its stop through Apprise. Its URLs are secrets."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.text import printable
from fullsend_otel._log import log
from fullsend_otel._waiting import BackgroundCall

_STOP = "budget stop"
_NEWS = {
    "budget_warning": "budget warning",
    "shared_budget_warning": "shared budget warning",
    "interrupting": _STOP,
    "retry_suppressed": _STOP,
    "stopped": _STOP,
}
# This counts from the last message. The trace is exported meanwhile, so it fits a cancelled job.
_PATIENCE_SECONDS = 2.0
# A message waits this long for the one before it, which keeps the order unless that one is stuck.
_HEAD_START_SECONDS = 0.3
# Chat services read these as mentions and links. A word joiner after one is not seen.
_CHAT_MARKUP = re.compile(r"[<@\]]")


def checked_urls(given: object) -> list[str]:
    """`given` is a URL, a list of them, or None. An unset CI secret is empty, and is left out."""
    urls = [given] if isinstance(given, str) else given or []
    if not (isinstance(urls, Sequence) and all(isinstance(url, str) for url in urls)):
        raise ConfigError("notify must be a URL or a list of URLs")
    urls = [url for url in urls if url.strip()]
    for place, url in enumerate(urls, 1):
        try:
            import apprise
        except ImportError:
            raise ConfigError(
                "--notify needs Apprise: install the notify extra, or pip install apprise"
            ) from None
        if not (url.isprintable() and apprise.Apprise(url)):
            raise ConfigError(
                f"--notify URL {place} is not one that Apprise knows; "
                "a plain webhook is jsons://HOST/PATH, or json:// without TLS"
            )
    return urls


class Notifier:
    def __init__(self, urls: Sequence[str], name: str, work_item_id: str) -> None:
        self._urls = urls
        self._about = name + ("" if work_item_id == "unknown" else f" on {work_item_id}")
        # Each piece of news, with a call for each URL. A call is None if no thread was to be had.
        self._sent: list[tuple[str, list[BackgroundCall[bool] | None]]] = []
        self._deadline = 0.0

    def tell(self, event: str, message: str) -> None:
        """Only starts threads, so it may be called under the run's lock. A run stops only once."""
        news = _NEWS.get(event)
        if not (news and self._urls) or (news == _STOP and _STOP in dict(self._sent)):
            return
        title = _as_text(f"fullsend-otel {news}: {self._about}")
        body = "\n".join(filter(None, [_as_text(message), _job_url()]))
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        calls: list[BackgroundCall[bool] | None] = [None] * len(self._urls)
        for place, before in enumerate(self._sent[-1][1] if self._sent else calls.copy()):
            send = partial(_send, self._urls[place], title, body, news == _STOP, before)
            with suppress(RuntimeError):
                calls[place] = BackgroundCall(send, "fullsend-notify")
        self._sent.append((news, calls))

    def finish(self) -> None:
        for news, calls in self._sent:
            for place, call in enumerate(calls, 1):
                try:
                    if not (call and call.result(max(0.0, self._deadline - time.monotonic()))):
                        log.warning(f"--notify URL {place} did not accept the {news}")
                except TimeoutError:
                    log.warning(f"--notify URL {place} had not yet answered the {news}")


def _send(url: str, title: str, body: str, stop: bool, before: BackgroundCall[bool] | None) -> bool:
    import apprise

    if before:
        with suppress(TimeoutError):
            before.result(_HEAD_START_SECONDS)
    kind = apprise.NotifyType.FAILURE if stop else apprise.NotifyType.WARNING
    # Either default would move the call to a thread pool, which Python waits for at exit.
    try:
        in_this_thread = apprise.AppriseAsset(async_mode=False, service_timeout=0)
    except AttributeError:  # Apprise 1 has no service_timeout.
        in_this_thread = apprise.AppriseAsset(async_mode=False)
    with suppress(Exception):  # An error's words could quote the URL.
        sender = apprise.Apprise(url, asset=in_this_thread)  # A used sender is throttled.
        return bool(sender.notify(body, title, kind, apprise.NotifyFormat.TEXT))
    return False


def _as_text(text: str) -> str:
    return _CHAT_MARKUP.sub("\\g<0>\u2060", printable(text))


def _job_url() -> str:
    names = "GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"
    server, repository, run = parts = [os.environ.get(name) for name in names]
    return f"{server}/{repository}/actions/runs/{run}" if all(parts) else ""

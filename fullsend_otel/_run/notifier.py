"""Sends a run's budget warnings and its stop through Apprise. Its URLs are secrets."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from fullsend_otel._config.ci import job_url
from fullsend_otel._core.announcements import Announcement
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


class Notifier:
    """Sends each message in a thread, so that a slow service never holds the run up."""

    def __init__(self, urls: Sequence[str], name: str, work_item_id: str) -> None:
        self._urls = urls
        self._about = name + ("" if work_item_id == "unknown" else f" on {work_item_id}")
        # Each piece of news, with a call for each URL. A call is None if no thread was to be had.
        self._sent: list[tuple[str, list[BackgroundCall[bool] | None]]] = []
        self._deadline = 0.0

    def notify(self, announcement: Announcement) -> None:
        """Listen to a run's events, and start to send those that a person should hear of."""
        news, message = _NEWS.get(announcement.name), announcement.text
        if not news or (news == _STOP and _STOP in dict(self._sent)):  # A run stops only once.
            return
        title = _as_text(f"fullsend-otel {news}: {self._about}")
        body = "\n".join(filter(None, [_as_text(message), job_url()]))
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        calls: list[BackgroundCall[bool] | None] = [None] * len(self._urls)
        for place, before in enumerate(self._sent[-1][1] if self._sent else calls.copy()):
            send = partial(_send, self._urls[place], title, body, news == _STOP, before)
            with suppress(RuntimeError):
                calls[place] = BackgroundCall(send, "fullsend-notify")
        self._sent.append((news, calls))

    def close(self) -> None:
        """Wait briefly for the messages, and warn of each that was not accepted."""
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

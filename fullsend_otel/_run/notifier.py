"""Sends a run's budget warnings and its stop through Apprise. Its URLs are secrets."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from fullsend_otel._config.ci import job_url
from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.text import printable
from fullsend_otel._log import log
from fullsend_otel._waiting import BackgroundCall

_STOP = "budget stop"
_SUBJECTS = {
    "budget_warning": "budget warning",
    "shared_budget_warning": "shared budget warning",
    "shared_budget_will_run_out": "shared budget forecast",
    "interrupting": _STOP,
    "retry_suppressed": _STOP,
    "stopped": _STOP,
}
# How long `close` waits, counted from the last message. The trace is exported meanwhile, so it
# fits a cancelled job.
_WAIT_SECONDS = 2.0
# A message waits this long for the one before it, which keeps the order unless that one is stuck.
_HEAD_START_SECONDS = 0.3
# Chat services read these as mentions and links. A word joiner after one is not seen.
_CHAT_MARKUP = re.compile(r"[<@\]]")


class Notifier:
    """Sends each message in a thread, so that a slow service never holds the run up."""

    def __init__(self, urls: Sequence[str], name: str, work_item_id: str) -> None:
        self._urls = urls
        self._about = name if work_item_id == "unknown" else f"{name} on {work_item_id}"
        # Each message's subject, with a call for each URL. A call is None if no thread could start.
        self._sent: list[tuple[str, list[BackgroundCall[bool] | None]]] = []
        self._deadline = 0.0

    def notify(self, event: RunEvent) -> None:
        """Listen to a run's events, and start to send those that a person should hear of."""
        subject = _SUBJECTS.get(event.name)
        is_second_stop = subject == _STOP and _STOP in dict(self._sent)
        if not subject or is_second_stop:
            return
        title = _as_text(f"fullsend-otel {subject}: {self._about}")
        body = "\n".join(filter(None, [_as_text(event.text), _as_text(event.amounts), job_url()]))
        self._deadline = time.monotonic() + _WAIT_SECONDS
        calls: list[BackgroundCall[bool] | None] = [None] * len(self._urls)
        for index, url in enumerate(self._urls):
            before = self._sent[-1][1][index] if self._sent else None
            send = partial(_send, url, title, body, stop=subject == _STOP, before=before)
            with suppress(RuntimeError):
                calls[index] = BackgroundCall(send, "fullsend-notify")
        self._sent.append((subject, calls))

    def close(self) -> None:
        """Wait briefly for the messages, and warn of each that was not accepted."""
        for subject, calls in self._sent:
            for number, call in enumerate(calls, 1):
                seconds = max(0.0, self._deadline - time.monotonic())
                try:
                    if not (call and call.result(seconds)):
                        log.warning(f"notification URL {number} did not accept the {subject}")
                except TimeoutError:
                    log.warning(f"notification URL {number} had not yet answered the {subject}")


def _send(url: str, title: str, body: str, stop: bool, before: BackgroundCall[bool] | None) -> bool:
    """Send one message, after a short wait for the one `before`, and return if it was accepted."""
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
    """Return the text made printable, with nothing that a chat would take for a mention or link."""
    return _CHAT_MARKUP.sub("\\g<0>\u2060", printable(text))

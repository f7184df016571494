"""Sends the budget warning and a budget stop through Apprise. Its URLs are secrets."""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.text import printable
from fullsend_otel._log import log

_WARNING, _STOP = "budget warning", "budget stop"
_NEWS = {
    "budget_warning": _WARNING,
    "interrupting": _STOP,
    "retry_suppressed": _STOP,
    "stopped": _STOP,
}
# From the last message on. It passes while the trace is exported, so it fits in a cancelled job.
_PATIENCE_SECONDS = 2.0
# Keeps the warning ahead of the stop, but lets no stuck warning hold the stop back.
_HEAD_START_SECONDS = 0.3
# Chat services read these as mentions and links. A word joiner after one is not seen.
_CHAT_MARKUP = re.compile(r"[<@\]]")


@dataclass
class _Message:
    target: int
    news: str
    accepted: bool = False
    done: threading.Event = field(default_factory=threading.Event)


class Notifier(logging.Handler):
    """Only starts threads, as it may be called under the run's lock."""

    def __init__(self, urls: Sequence[str], name: str, work_item_id: str) -> None:
        super().__init__()
        try:
            import apprise
        except ImportError:
            raise ConfigError(
                "--notify needs Apprise: install the notify extra, or pip install apprise"
            ) from None
        for place, url in enumerate(urls, 1):
            if not (url.isprintable() and apprise.Apprise(url)):
                raise ConfigError(
                    f"--notify URL {place} is not one that Apprise knows; "
                    "a plain webhook is jsons://HOST/PATH, or json:// without TLS"
                )
        self._urls = urls
        self._about = name + ("" if work_item_id == "unknown" else f" on {work_item_id}")
        self._messages: dict[tuple[int, str], _Message] = {}
        self._deadline = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        news = _NEWS.get(getattr(record, "fullsend_event", ""))
        if news is None or (0, news) in self._messages:
            return
        title = _as_text(f"fullsend-otel {news}: {self._about}")
        body = "\n".join(filter(None, [_as_text(record.getMessage()), _job_url()]))
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        for target in range(len(self._urls)):
            message = self._messages[target, news] = _Message(target, news)
            with suppress(RuntimeError):  # no thread is to be had; `finish` says so
                threading.Thread(
                    target=self._send, args=(message, title, body), daemon=True
                ).start()

    def finish(self) -> None:
        for message in list(self._messages.values()):
            done = message.done.wait(max(0.0, self._deadline - time.monotonic()))
            if not message.accepted:
                fault = "did not accept" if done else "had not yet answered"
                log.warning(f"--notify URL {message.target + 1} {fault} the {message.news}")

    @property
    def busy(self) -> bool:
        return not all(message.done.is_set() for message in self._messages.values())

    def _send(self, message: _Message, title: str, body: str) -> None:
        import apprise

        if message.news == _STOP and (warning := self._messages.get((message.target, _WARNING))):
            warning.done.wait(_HEAD_START_SECONDS)
        kind = apprise.NotifyType.FAILURE if message.news == _STOP else apprise.NotifyType.WARNING
        with suppress(Exception):  # its words could quote the URL
            sender = apprise.Apprise(self._urls[message.target])  # a used one would be throttled
            message.accepted = bool(sender.notify(body, title, kind, apprise.NotifyFormat.TEXT))
        message.done.set()


def _as_text(text: str) -> str:
    return _CHAT_MARKUP.sub("\\g<0>\u2060", printable(text))


def _job_url() -> str:
    names = "GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"
    server, repository, run = parts = [os.environ.get(name) for name in names]
    return f"{server}/{repository}/actions/runs/{run}" if all(parts) else ""

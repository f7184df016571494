"""Prints `--progress`: a line for each message and tool call, and then the final answer."""

from __future__ import annotations

from collections.abc import Callable

from fullsend_otel._core.text import printable
from fullsend_otel._sources.base import Said
from fullsend_otel._sources.stream import Stream
from fullsend_otel._supervision.console import STDOUT, Console

_LINE_LENGTH = 160


class Narrator:
    """Prints an agent's steps as its output is read, each with the spend so far."""

    def __init__(self, stream: Stream, console: Console, spend: Callable[[], str]) -> None:
        self._stream = stream
        self._said = stream.narrate()
        self._console = console
        self._spend = spend
        self._fragments: list[str] = []
        self._answer = ""

    def show(self) -> None:
        """Show what has been said since the last call."""
        while self._said:
            self._show(self._said.pop(0))

    def finish(self, wrapped_up: bool) -> None:
        """Show the remaining steps, and then the agent's error or its final answer.

        If the agent was `wrapped_up` at a limit, its answer is shown in place of an error.
        """
        self.show()
        self._end_message()
        runtime = self._stream.runtime
        if runtime and self._stream.error and not (wrapped_up and self._answer):
            self._event(f"error: {runtime.error_text or runtime.error}")
        elif self._answer:
            for line in ("", *self._answer.strip().split("\n")):
                self._line(line)

    def _show(self, said: Said) -> None:
        if said.kind == "fragment":
            self._fragments.append(said.text)
            return
        if said.kind == "text":
            # In a known agent's output an empty line is only the remnant of an event.
            if said.text.strip() or not self._stream.recognised:
                self._line(said.text)
            return
        self._end_message()
        if said.kind == "tool":
            self._answer = ""
            self._event(f"tool: {said.text}")
            return
        self._answer = said.text
        if said.kind != "answer":
            self._event(f"says: {said.text}")

    def _end_message(self) -> None:
        """Show the fragments collected so far as one message."""
        text = "".join(self._fragments)
        self._fragments = []
        if text:
            self._show(Said("message", text))

    def _event(self, text: str) -> None:
        text = " ".join(text[: 100 * _LINE_LENGTH].split())
        cut = "..." if len(text) > _LINE_LENGTH else ""
        self._line(f"[{self._spend()}] {text[:_LINE_LENGTH]}{cut}")

    def _line(self, text: str) -> None:
        shown = printable(text.rstrip("\r").expandtabs(4))
        self._console.write(STDOUT, f"{shown}\n".encode(errors="replace"))

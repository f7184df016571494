"""Tells which streamed requests a result of Claude Code accounts for.

A script may run several sessions at once, or resume one that it has killed, and a killed process's
requests are in no later result. Each `init` event begins a batch. It does not prove that the one
before it died, as a background subagent puts off a result too; the result's size tells.
"""

from __future__ import annotations

from collections import Counter


class Batches:
    def __init__(self) -> None:
        self.prompt_tokens: Counter[str] = Counter()
        self._open: dict[str, list[str]] = {}
        self._begun = 0

    def begin(self, session: str) -> None:
        self._begun += 1
        self._open.setdefault(session, []).append(f"claude {self._begun}")

    def current(self, session: str) -> str:
        if session not in self._open:
            self.begin(session)
        return self._open[session][-1]

    def close(self, session: str, reported_prompt_tokens: int) -> list[str]:
        """The batches that a result of this size covers. An event with no session is anyone's."""
        covered: list[str] = []
        for name in (session, "") if session else list(self._open):
            left = reported_prompt_tokens
            for age, batch in enumerate(reversed(self._open.pop(name, []))):
                left -= self.prompt_tokens.pop(batch, 0)
                if not (age and reported_prompt_tokens) or left >= 0:
                    covered.append(batch)
        return covered

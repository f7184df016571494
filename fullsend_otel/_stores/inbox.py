"""The files through which the hook, `stop` and a live run leave each other messages."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from fullsend_otel._stores.files import open_private

INBOX = "inbox.jsonl"
# Holds a message for the agent, from the moment that the budget warning fires.
BUDGET_WARNING = "budget-warning.txt"


def post(run_dir: Path, message: dict[str, Any]) -> None:
    """Append a message to the run's inbox, as a line of JSON."""
    # One write to a file in append mode: the lines of parallel writers do not mix.
    with open_private(run_dir / INBOX, "a") as file:
        file.write(f"\n{json.dumps(message)}\n".encode())


def collect(run_dir: Path, offset: int) -> tuple[list[bytes], int]:
    """Return the inbox's whole lines from byte `offset` on, and the offset to read from next."""
    path = run_dir / INBOX
    try:
        if path.stat().st_size <= offset:  # also keeps us from opening a pipe of that name
            return [], offset
        with path.open("rb") as file:
            file.seek(offset)
            lines, newline, _ = file.read(2**24).rpartition(b"\n")
    except OSError:
        return [], offset
    return [line for line in lines.split(b"\n") if line], offset + len(lines) + len(newline)

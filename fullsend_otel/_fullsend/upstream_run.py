"""Reads a run directory of fullsend's, finished or still growing.

Agents write in that directory, so no link is followed.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from fullsend_otel._core.text import valid_unicode
from fullsend_otel._fullsend.upstream_metrics import AlreadyOurs, read_stop, read_upstream_metrics
from fullsend_otel._fullsend.upstream_trace import UpstreamTrace, recorded_in
from fullsend_otel._log import Warnings, log
from fullsend_otel._stores.run_directory import (
    ITERATION,
    JOURNAL,
    METRICS,
    OUTPUT,
    TELEMETRY,
    run_id_for,
    walk,
)

STOP = "fullsend-otel.json"
_MAX_MIB = {METRICS: 16, STOP: 1, TELEMETRY: 256}
_RUN_NAME = re.compile(
    r"fs-(?P<slug>[a-z0-9]{3})-[0-9a-f]+|agent-(?P<agent>.+)-[0-9]+-(?P<unix>[0-9]{1,10})"
)
_T = TypeVar("_T")


def find_upstream_runs(folders: Iterable[Path]) -> list[Path]:
    """Return the directories in or under `folders` that look like runs of fullsend's."""

    def unreadable(error: OSError) -> None:
        log.warning(f"{error.filename} is skipped: {error.strerror}")

    return [
        Path(path)
        for path, subfolders, files in walk(folders, unreadable)
        if METRICS in files
        or TELEMETRY in files
        or any(map(ITERATION.fullmatch, subfolders))
        or (_RUN_NAME.fullmatch(os.path.basename(path)) and "logs" in subfolders)
    ]


class UpstreamRun:
    """One run directory of fullsend's: its metrics, trace and iterations' output.

    A file that cannot be used counts as missing, with a warning.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._name = _RUN_NAME.fullmatch(path.name)
        self._warn = Warnings().once
        self._files: dict[Path, os.stat_result] = {}
        if os.path.lexists(path / JOURNAL):
            raise AlreadyOurs
        self.trace = UpstreamTrace([])
        self.stop = self._read(STOP, read_stop)
        self.refresh()

    def refresh(self) -> None:
        """Read what fullsend has written since the last call."""
        self.metrics = self._read(METRICS, read_upstream_metrics)
        telemetry = self.path / TELEMETRY
        size = self._files[telemetry].st_size if telemetry in self._files else 0
        if self._usable(telemetry) and self._files[telemetry].st_size != size:
            self.trace = self._read(TELEMETRY, UpstreamTrace) or self.trace
            if damaged := self.trace.damaged_lines:
                self._warn(f"{telemetry}: damaged lines are ignored ({damaged:,})")
        self.outputs = self._find_outputs()

    @property
    def iterations(self) -> list[int]:
        """The numbers of the iterations that have left a folder or a span, in order."""
        return sorted({*self.outputs, *self.trace.agents})

    @property
    def identity(self) -> str:
        """The id that a wrapped run, fullsend's export of it and its import have in common."""
        trace = self.trace
        if trace.root_id:
            return f"{trace.trace_id}-{trace.root_id}"
        return valid_unicode(self._name[0]) if self._name else ""

    @property
    def agent_name(self) -> str:
        """The agent's name: from the spans, or else from the directory's or its artifact's name."""
        slug, legacy = self._name.group("slug", "agent") if self._name else ("", "")
        artifact, _, uploaded = self.path.parent.name.partition("-")
        if artifact != "fullsend" or not run_id_for(uploaded, "").startswith(f"fs-{slug}-"):
            uploaded = ""
        return valid_unicode(self.trace.agent_name or legacy or uploaded or slug or "unknown")

    def never_started(self, number: int) -> bool:
        """Return whether fullsend counted this iteration, though its agent did not start."""
        if self.stop:
            return number > self.stop.iterations
        if number in self.trace.agents and not self.outputs.get(number):
            span = self.trace.agents[number]
            recorded = recorded_in(span)
            at_once = span.end_ns - span.start_ns < 10e9 and "agent exited" not in span.error
            return (
                at_once
                and recorded.exit_code == -1
                and not (recorded.cost_usd or recorded.tokens.total)
            )
        return False

    def times(self, duration_ns: int) -> tuple[int, int]:
        """Return when the run started and ended: by its spans, its name or its files' dates."""
        if root := self.trace.root:
            return root.start_ns, root.end_ns
        if spans := self.trace.spans.values():
            return min(span.start_ns for span in spans), max(span.end_ns for span in spans)
        if self._name and self._name["unix"]:
            start_ns = int(self._name["unix"]) * 10**9
            return start_ns, start_ns + duration_ns
        end_ns = max(status.st_mtime_ns for status in self._files.values() or [self.path.stat()])
        return max(0, end_ns - duration_ns), max(end_ns, duration_ns)

    def fingerprint(self) -> str:
        """Return a hash that is the same for every copy of this run."""
        if self.trace.root_id:
            return hashlib.sha256(f"{self.trace.trace_id}{self.trace.root_id}".encode()).hexdigest()
        # Upstream's name for the directory is unique, and tells apart runs with equal figures.
        digest = hashlib.sha256(self._name[0].encode(errors="replace") if self._name else b"")
        if metrics := self.metrics:
            digest.update(f"{metrics.cost_usd} {metrics.tokens.total} {metrics.turns}".encode())
            digest.update(f" {metrics.duration_seconds} {metrics.model}".encode())
        for number in self.outputs:
            for chunk in self.output(number):
                digest.update(chunk.translate(None, b"\r\n\xef\xbb\xbf"))  # Ignore BOM and CRLF.
        return digest.hexdigest()

    def output(self, number: int) -> Iterator[bytes]:
        """Return the agent's output in iteration `number`, in chunks. There may be none."""
        return chunks(self.outputs.get(number))

    def transcripts(self, first: int) -> list[Path]:
        """Return the transcript files of iteration `first` and of later ones.

        Each folder repeats the earlier ones' files.
        """
        folders = [self.path / f"iteration-{n}/transcripts" for n in self.outputs if n >= first]
        return [
            path
            for folder in folders
            if not (folder.is_symlink() or folder.parent.is_symlink())
            for path in sorted(folder.glob("*.jsonl"))
            if self._usable(path)
        ]

    def _read(self, name: str, parse: Callable[[BinaryIO], _T]) -> _T | None:
        if path := self._usable(self.path / name):
            try:
                with path.open("rb") as file:
                    return parse(file)
            except (ValueError, RecursionError) as error:
                self._warn(f"{path} is ignored: {error}")
        return None

    def _find_outputs(self) -> dict[int, Path | None]:
        """Return the output file, or None, of each iteration that has a folder."""
        outputs: dict[int, Path | None] = {}
        for folder in self.path.iterdir():
            if match := ITERATION.fullmatch(folder.name):
                if folder.is_symlink():
                    self._warn(f"{folder} is ignored: it is a link")
                    outputs[int(match[1])] = None
                elif folder.is_dir():
                    outputs[int(match[1])] = self._usable(folder / OUTPUT)
        return dict(sorted(outputs.items()))

    def _usable(self, path: Path) -> Path | None:
        """Return `path` if it is a plain file that is not too large, and remember its status."""
        with suppress(FileNotFoundError):
            status = path.lstat()
            most = _MAX_MIB.get(path.name)
            if not stat.S_ISREG(status.st_mode):
                self._warn(f"{path} is ignored: it is a link, or not a plain file")
            elif most and status.st_size > most * 2**20:
                self._warn(f"{path} is ignored: it is over {most} MiB")
            else:
                self._files[path] = status
                return path
        return None


def chunks(path: Path | None, offset: int = 0) -> Iterator[bytes]:
    """Yield a file's bytes from `offset` on, a MiB at a time. Yield nothing if `path` is None."""
    if path:
        with path.open("rb") as file:
            file.seek(offset)
            yield from iter(lambda: file.read(2**20), b"")


class GrowingOutput:
    """Reads an iteration's output as it grows. fullsend starts it afresh at a model fallback."""

    def __init__(self) -> None:
        # The file's first bytes. If they change, it has been started afresh.
        self._head = b""
        self._offset = 0

    def new_chunks(self, path: Path | None) -> Iterator[bytes]:
        """Yield what was written since the last call, or all of it if the file began anew."""
        if path and self._head:
            with path.open("rb") as file:
                if file.read(len(self._head)) != self._head:
                    self._head = b""
                    self._offset = 0
                    yield b"\n"  # The earlier output may have stopped in the middle of a line.
        for chunk in chunks(path, self._offset):
            self._head += chunk[: 2**16 - len(self._head)]
            self._offset += len(chunk)
            yield chunk

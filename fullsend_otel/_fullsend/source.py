"""An output directory of upstream fullsend. Agents write in it, so no link is followed."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fullsend_otel._core.text import valid_unicode
from fullsend_otel._fullsend.upstream_metrics import AlreadyOurs, read_upstream_metrics
from fullsend_otel._fullsend.upstream_trace import Recorded, UpstreamTrace
from fullsend_otel._log import log
from fullsend_otel._stores.run_directory import (
    ITERATION,
    JOURNAL,
    METRICS,
    OUTPUT,
    TELEMETRY,
    DamagedRun,
    run_id_for,
    walk,
)

_MAX_MIB = {METRICS: 16, TELEMETRY: 256}
_RUN_NAME = re.compile(
    r"fs-(?P<slug>[a-z0-9]{3})-[0-9a-f]+|agent-(?P<agent>.+)-[0-9]+-(?P<unix>[0-9]{1,10})"
)


def find_sources(folders: Iterable[Path]) -> list[Path]:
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


class Source:
    """A file that cannot be used counts as missing, with a warning."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._name = _RUN_NAME.fullmatch(path.name)
        self._written_ns: list[int] = []
        if os.path.lexists(path / JOURNAL):
            raise AlreadyOurs
        self.metrics = self._read_metrics()
        self.trace = self._read_trace()
        self.outputs = self._find_outputs()
        if not (self.metrics or self.trace.root_id or self.outputs):
            raise DamagedRun(f"it has no usable {METRICS}, {TELEMETRY} or iteration-N")

    @property
    def agent_name(self) -> str:
        """Without spans, only the names of the directory and of its artifact tell."""
        slug, legacy = self._name.group("slug", "agent") if self._name else ("", "")
        artifact, _, uploaded = self.path.parent.name.partition("-")
        if artifact != "fullsend" or not run_id_for(uploaded, "").startswith(f"fs-{slug}-"):
            uploaded = ""
        return valid_unicode(self.trace.agent_name or legacy or uploaded or slug or "unknown")

    def times(self, duration_ns: int) -> tuple[int, int]:
        """When the run started and ended: by its spans, or its name, or its files' dates."""
        if root := self.trace.root:
            return root.start_ns, root.end_ns
        if spans := self.trace.spans.values():
            return min(span.start_ns for span in spans), max(span.end_ns for span in spans)
        if self._name and self._name["unix"]:
            start_ns = int(self._name["unix"]) * 10**9
            return start_ns, start_ns + duration_ns
        end_ns = max(self._written_ns, default=self.path.stat().st_mtime_ns)
        return max(0, end_ns - duration_ns), max(end_ns, duration_ns)

    def fingerprint(self) -> str:
        """The same for every copy of this run, wherever it lies."""
        if self.trace.root_id:
            return hashlib.sha256(f"{self.trace.trace_id}{self.trace.root_id}".encode()).hexdigest()
        # Upstream's name for the directory is unique, and tells apart runs with equal figures.
        digest = hashlib.sha256(self._name[0].encode(errors="replace") if self._name else b"")
        if metrics := self.metrics:
            digest.update(f"{metrics.cost_usd} {metrics.tokens.total} {metrics.turns}".encode())
            digest.update(f" {metrics.duration_seconds} {metrics.model}".encode())
        for number in self.outputs:
            for chunk in self.output(number):
                digest.update(chunk.translate(None, b"\r\n\xef\xbb\xbf"))  # however it was saved
        return digest.hexdigest()

    def output(self, number: int) -> Iterator[bytes]:
        if path := self.outputs.get(number):
            with path.open("rb") as file:
                yield from iter(lambda: file.read(2**20), b"")

    def _read_metrics(self) -> Recorded | None:
        if path := self._usable(self.path / METRICS):
            try:
                return read_upstream_metrics(path.read_bytes())
            except (ValueError, RecursionError) as error:
                log.warning(f"{path} is ignored: {error}")
        return None

    def _read_trace(self) -> UpstreamTrace:
        if not (path := self._usable(self.path / TELEMETRY)):
            return UpstreamTrace([])
        with path.open("rb") as file:
            trace = UpstreamTrace(file)
        if trace.damaged_lines:
            log.warning(f"{path}: damaged lines are ignored ({trace.damaged_lines:,})")
        return trace

    def _find_outputs(self) -> dict[int, Path | None]:
        """For each iteration that has a folder, its output if it has that too."""
        outputs: dict[int, Path | None] = {}
        for folder in self.path.iterdir():
            if match := ITERATION.fullmatch(folder.name):
                if folder.is_symlink():
                    log.warning(f"{folder} is ignored: it is a link")
                    outputs[int(match[1])] = None
                elif folder.is_dir():
                    outputs[int(match[1])] = self._usable(folder / OUTPUT)
        return dict(sorted(outputs.items()))

    def _usable(self, path: Path) -> Path | None:
        with suppress(FileNotFoundError):
            status, most = path.lstat(), _MAX_MIB.get(path.name)
            if not stat.S_ISREG(status.st_mode):
                log.warning(f"{path} is ignored: it is a link, or not a plain file")
            elif most and status.st_size > most * 2**20:
                log.warning(f"{path} is ignored: it is over {most} MiB")
            else:
                self._written_ns.append(status.st_mtime_ns)
                return path
        return None

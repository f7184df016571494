"""Reads a run directory of fullsend's, and tells how the run ended."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from fullsend_otel._core.explain import UNCHECKED
from fullsend_otel._core.state import IterationState
from fullsend_otel._core.text import valid_unicode
from fullsend_otel._core.usage import NO_TOKENS, Tokens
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
from fullsend_otel._stores.run_record import TokenUsage
from fullsend_otel._telemetry.spans import (
    Attributes,
    Span,
    Trace,
    number_attribute,
    read_trace,
    text_attribute,
)

# --------------------------------------------------------------------------------------------------
# What upstream fullsend's spans say of a run, and which of them an imported run keeps.

# Named one by one: upstream can be set to put whole conversations on its spans.
_SAFE_ATTRIBUTES = (
    "gen_ai.operation.name",
    "gen_ai.tool.name",
    "gen_ai.tool.call.id",
    "fullsend.security_trace_id",
    "fullsend.harness.content_sha",
    "fullsend.prescript.skipped",
)


class Recorded(Struct, frozen=True):
    """What upstream recorded of a run or of one iteration. Zero is also what it did not know."""

    cost_usd: float = 0.0
    tokens: Tokens = NO_TOKENS
    turns: int = 0
    tool_calls: int = 0
    iterations: int = 0
    duration_seconds: float = 0.0
    over_budget: bool = False
    model: str = ""
    provider: str = ""
    runtime: str = ""
    models: dict[str, tuple[Tokens, float]] = {}
    exit_code: int | None = None
    stream_error: bool = False


class UpstreamTrace:
    """The spans in fullsend's `run-telemetry.jsonl`, with its root and each iteration's `agent`."""

    def __init__(self, lines: Iterable[bytes]) -> None:
        trace: Trace = read_trace(lines)
        self.trace_id = trace.trace_id
        self.resource = trace.resource
        self.damaged_lines = trace.damaged_lines
        self.spans = trace.spans
        self.root = next(iter(trace.named("run")), None)
        agents = trace.named("agent")
        self.agents = {
            int(number_attribute(span.attributes, "iteration")) or place: span
            for place, span in enumerate(agents, 1)
        }
        # A killed run has no root span, but its children name it.
        parents = (span.parent_id for span in (*agents, *trace.named("sandbox_create")))
        self.root_id = self.root.span_id if self.root else next(parents, "")
        names = (
            text_attribute(span.attributes, "fullsend.agent", "agent", "gen_ai.agent.name")
            for span in (self.root, *agents)
            if span
        )
        self.agent_name = next(filter(None, names), "")
        self.work_item_id = (
            text_attribute(self.root.attributes, "fullsend.work_item_id") if self.root else ""
        )
        self.skipped = bool(
            self.root and number_attribute(self.root.attributes, "fullsend.prescript.skipped")
        )

    def merged_with(self, ours: list[Span]) -> list[Span]:
        """Return our spans of the imported run, and upstream's of kinds that we cannot rebuild."""
        for span in ours:
            if theirs := self.spans.get(span.span_id):
                span.attributes |= _safe_attributes(theirs)
        others = [
            # An error's own words can quote a prompt or a secret.
            replace(
                span,
                attributes=_safe_attributes(span),
                events=(),
                error="failed" if span.error else "",
            )
            for span in self.spans.values()
            if span.name.partition(" ")[0] in ("sandbox_create", "execute_tool")
        ]
        return others + ours


def recorded_in(span: Span | None) -> Recorded:
    """Return the figures on a span of fullsend's. With no span they are all zero."""
    if span is None:
        return Recorded()
    tokens = Tokens(
        input=int(number_attribute(span.attributes, "gen_ai.usage.input_tokens")),
        output=int(number_attribute(span.attributes, "gen_ai.usage.output_tokens")),
        cache_read=int(number_attribute(span.attributes, "gen_ai.usage.cache_read.input_tokens")),
        cache_write=int(
            number_attribute(span.attributes, "gen_ai.usage.cache_creation.input_tokens")
        ),
        reasoning=int(number_attribute(span.attributes, "gen_ai.usage.reasoning_tokens")),
    )
    exit_code = span.attributes.get("exit_code")
    return Recorded(
        cost_usd=float(number_attribute(span.attributes, "fullsend.cost_usd")),
        tokens=tokens,
        turns=int(number_attribute(span.attributes, "fullsend.num_turns")),
        tool_calls=int(number_attribute(span.attributes, "fullsend.tool_calls")),
        iterations=int(number_attribute(span.attributes, "fullsend.iterations")),
        over_budget=span.attributes.get("fullsend.over_budget") is True,
        model=text_attribute(span.attributes, "gen_ai.request.model"),
        provider=text_attribute(span.attributes, "gen_ai.provider.name", "gen_ai.system"),
        runtime=text_attribute(span.attributes, "fullsend.runtime"),
        exit_code=exit_code if type(exit_code) is int and abs(exit_code) < 2**32 else None,
        stream_error=span.attributes.get("fullsend.transcript_error") is True,
    )


def _safe_attributes(span: Span) -> Attributes:
    return {key: span.attributes[key] for key in _SAFE_ATTRIBUTES if key in span.attributes}


# --------------------------------------------------------------------------------------------------
# Reads fullsend's `metrics.json`, whose versions only add keys, and our stop note beside it.

_Count = Annotated[int, Meta(ge=0, le=10**15)]
_Amount = Annotated[float, Meta(ge=0, le=1e9)]


class AlreadyOurs(Exception):
    """Raised for a directory that holds a run of fullsend-otel's, and not one of fullsend's."""


class StopNote(Struct):
    """How we stopped a wrapped run. fullsend's own files take a refused iteration for a failure."""

    format_version: Annotated[int, Meta(le=1)]
    stop_reason: Annotated[str, Meta(pattern="^[a-z_]{1,40}$")]
    detail: Annotated[str, Meta(max_length=1000)]
    iterations: _Count
    over_budget: bool
    unchecked: bool = False


def read_stop(file: BinaryIO) -> StopNote:
    """Parse a stop note. Raises `ValueError` if it is damaged."""
    note = msgspec.json.decode(file.read().decode("utf-8-sig"), type=StopNote)
    note.unchecked |= note.detail.endswith(UNCHECKED)  # An older note lacks the field.
    return note


class _TokenUsage(TokenUsage, frozen=True):
    """The run's tokens, with the tighter bounds for a file that we did not write."""

    input: _Count = 0
    output: _Count = 0
    reasoning: _Count = 0
    cache_creation: _Count = 0
    cache_read: _Count = 0


class _ModelUsage(Struct):
    """One model's tokens and cost, by fullsend's names."""

    input_tokens: _Count = 0
    output_tokens: _Count = 0
    cache_creation_input_tokens: _Count = 0
    cache_read_input_tokens: _Count = 0
    cost_usd: _Amount = 0.0

    @property
    def tokens(self) -> Tokens:
        """The same counts as `Tokens`."""
        return Tokens(
            input=self.input_tokens,
            output=self.output_tokens,
            cache_read=self.cache_read_input_tokens,
            cache_write=self.cache_creation_input_tokens,
        )


class _Metrics(Struct):
    """The keys of `metrics.json` that are read. Only our own file has a `format_version`."""

    total_cost_usd: _Amount | None = None
    token_usage: _TokenUsage | None = None
    num_turns: _Count = 0
    tool_calls: _Count = 0
    iterations: _Count = 0
    duration_seconds: _Amount = 0.0
    over_budget: bool = False
    model: str = ""
    requested_model: str = ""
    runtime: str = ""
    per_model_usage: dict[str, _ModelUsage] | None = None
    format_version: int | None = None


def read_upstream_metrics(file: BinaryIO) -> Recorded:
    """Parse fullsend's `metrics.json`.

    Raises `ValueError` if it is damaged, and `AlreadyOurs` if fullsend-otel wrote it.
    """
    metrics = msgspec.json.decode(file.read().decode("utf-8-sig"), type=_Metrics)
    if metrics.format_version is not None:
        raise AlreadyOurs
    if metrics.total_cost_usd is None and not (metrics.token_usage or metrics.iterations):
        raise ValueError("it has none of fullsend's figures")
    used = metrics.token_usage or _TokenUsage()
    return Recorded(
        cost_usd=metrics.total_cost_usd or 0.0,
        tokens=used.tokens,
        turns=metrics.num_turns,
        tool_calls=metrics.tool_calls,
        iterations=metrics.iterations,
        duration_seconds=metrics.duration_seconds,
        over_budget=metrics.over_budget,
        model=(metrics.model or metrics.requested_model)[:200],
        runtime=metrics.runtime[:200],
        models={
            model[:200]: (usage.tokens, usage.cost_usd)
            for model, usage in (metrics.per_model_usage or {}).items()
        },
    )


# --------------------------------------------------------------------------------------------------
# Reads a run directory of fullsend's, finished or still growing.
#
# Agents write in that directory, so no link is followed.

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

    def __init__(self, path: Path, is_live: bool = False) -> None:
        self.path = path
        # fullsend may be in the middle of writing a file, which is then not damaged.
        self.is_live = is_live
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
        if (damaged := self.trace.damaged_lines) and not self.is_live:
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
                if not self.is_live:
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


# --------------------------------------------------------------------------------------------------
# Tells how a run of fullsend's ended. fullsend records no outcome, only signs of one.

_DETAILS = {
    "max_cost_usd": "the cap suppressed a retry",
    "timeout": "the last iteration ran past timeout_minutes",
    "error": "fullsend or its agent failed; fullsend's own output says why",
}
_BY_ERROR = {"context cancel": "cancelled", "agent timed out": "timeout"}


class Watched(NamedTuple):
    """The signs of a run's ending that fullsend's files lack, and only a wrapper sees."""

    exit_status: int
    # The last validation's result, "passed" or "failed".
    verdict: str
    timed_out: bool


def ending(
    upstream: UpstreamRun | None,
    last: IterationState | None,
    watched: Watched | None = None,
    cut_short: bool = False,
) -> tuple[str, str]:
    """Return the run's stop reason, and an explanation where the usual one does not fit.

    `cut_short` says that the output of the `last` iteration stops before the agent's result.
    """
    trace = upstream.trace if upstream else UpstreamTrace([])
    root = trace.root
    totals = upstream.metrics if upstream else None
    if upstream and upstream.stop:
        return upstream.stop.stop_reason, upstream.stop.detail
    if root and not root.error:
        return "verified", "the pre-script skipped the run" if trace.skipped else ""
    if recorded_in(root).over_budget or (totals and totals.over_budget):
        reason = "max_cost_usd"
    elif root:
        error = root.error.lower()
        reason = (
            next((reason for words, reason in _BY_ERROR.items() if words in error), "")
            or stopped_by(trace.agents.get(last.number if last else 0))
            or ("max_iterations" if "validation failed" in error else "error")
        )
    elif watched:
        reason = _by_exit(watched, agent_failed=bool(last and last.error))
    # fullsend writes metrics.json and the root span unless it is killed.
    elif trace.root_id or (cut_short and not totals):
        reason = "killed"
    elif cut_short:
        return "cancelled", "the agent was cancelled, or timed out, before its result"
    elif last and last.stream_error:
        return "error", last.error
    else:
        return "unverified", "with no root span, fullsend's files do not say how the run ended"
    return reason, _DETAILS.get(reason, "")


def _by_exit(watched: Watched, agent_failed: bool) -> str:
    """Return the stop reason of a wrapped run that left no root span."""
    if watched.exit_status == 0 and (watched.verdict or not agent_failed):
        return "verified"
    if watched.exit_status > 128:
        return "killed"
    if watched.timed_out:
        return "timeout"
    return "max_iterations" if watched.verdict == "failed" else "error"


def stopped_by(agent: Span | None) -> str:
    """Return "timeout" or "cancelled" if that ended fullsend's `agent` span, or else ""."""
    exit_code = recorded_in(agent).exit_code
    if not agent or exit_code not in (-1, 124, 130, 143):
        return ""
    # fullsend records both alike, but a timeout comes after a whole number of minutes.
    minutes, seconds = divmod((agent.end_ns - agent.start_ns) / 1e9 + 0.1, 60)
    return "timeout" if exit_code == 124 or (minutes and seconds < 2) else "cancelled"

"""Stores converted runs, each once and whole."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import reached
from fullsend_otel._core.state import RunState
from fullsend_otel._core.text import dollars, spend_text
from fullsend_otel._fullsend.convert import Converted, ImportSettings, convert
from fullsend_otel._fullsend.upstream_metrics import AlreadyOurs
from fullsend_otel._fullsend.upstream_run import UpstreamRun
from fullsend_otel._log import log
from fullsend_otel._stores.files import write_all
from fullsend_otel._stores.metrics import Metrics, metrics_of
from fullsend_otel._stores.run_directory import OUTPUT, DamagedRun, RunDirectory
from fullsend_otel._telemetry import otlp


class Importer:
    """Imports upstream runs into one output directory, and counts what became of them."""

    def __init__(
        self, output_dir: Path, settings: ImportSettings, upstream_runs: list[Path]
    ) -> None:
        real = Path(os.path.realpath(output_dir))
        if not {real, *real.parents}.isdisjoint(upstream_runs):
            raise ConfigError(f"--output-dir {output_dir} is inside a run that is to be imported")
        try:
            output_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--output-dir {output_dir}: {error.strerror}") from None
        self.output_dir = output_dir
        self._settings = settings
        # How many were "imported", "updated", "already imported" or "skipped".
        self.counts: Counter[str] = Counter()
        self.past_cap = 0

    def add(self, path: Path) -> RunDirectory | None:
        """Import the run at `path`, and return its new directory, or None if it is left out."""
        try:
            upstream = UpstreamRun(path)
            run = convert(upstream, self._settings)
            directory = RunDirectory(self.output_dir / run.start.run_id)
            verdict = self._store(upstream, run, directory)
            stored = directory.read_metrics()
        except AlreadyOurs:
            log.info(f"{path} is a run of fullsend-otel's, and needs no import")
            return None
        except (OSError, DamagedRun) as error:
            log.warning(f"{path} is skipped: {error}")
            self.counts["skipped"] += 1
            return None
        self.counts[verdict] += 1
        self._describe(f"{path.name} ({run.start.name})", stored, verdict, run.state)
        return directory

    def _store(self, upstream: UpstreamRun, run: Converted, directory: RunDirectory) -> str:
        """Write the run unless as good an import is there, and return its key in `counts`."""
        existed = directory.path.exists()
        with suppress(DamagedRun):
            old = directory.read_metrics()
            new = metrics_of(run.start, run.state)
            same_report = old.total_cost_usd == new.total_cost_usd
            repriced = self._settings.reprices and same_report and old.spend_usd != new.spend_usd
            stored, offered = _completeness(old), _completeness(new)
            if stored > offered or (stored == offered and not repriced):
                return "already imported"
        # Readers skip hidden folders, so none of them sees half a run.
        with tempfile.TemporaryDirectory(prefix=".import-", dir=self.output_dir) as staging:
            draft = RunDirectory(Path(staging, "new"))
            draft.path.mkdir(mode=0o700)
            for number in filter(upstream.outputs.get, upstream.outputs):
                with draft.open_iteration_file(number, OUTPUT) as file:
                    for chunk in upstream.output(number):
                        write_all(file, chunk)
            if run.start.resource is not None:
                draft.append_telemetry(otlp.encode(run.start, run.spans))
            draft.finish(run.start, run.state)
            if existed:
                directory.path.rename(Path(staging, "old"))
            try:
                draft.path.rename(directory.path)
            except OSError:
                if not directory.path.is_dir():
                    raise
                return "already imported"  # by another process, just now
        return "updated" if existed else "imported"

    def _describe(self, name: str, run: Metrics, verdict: str, state: RunState) -> None:
        """Log what became of one run, and count it if it passed the cap."""
        cap = self._settings.limits.max_cost_usd
        unknown = run.cost_source == "unknown"
        spend = spend_text(run.spend_usd, run.cost_source)
        ending = "skipped" if run.skipped else f"{run.outcome} ({run.stop_reason})"
        log.info(f"{name}: {verdict} as {run.run_id}; {ending}, spent {spend}")
        for model, usage in state.models.items():
            if unknown and usage.unpriced_tokens:
                remedy = f"--prices for {model}" if model else "--model to name its model"
                log.warning(f"{name} has tokens with no known price; import it again with {remedy}")
        if cap and reached(run.spend_usd, cap):
            self.past_cap += 1
            log.warning(f"{name} passed the {dollars(cap)} cap: it spent {spend}")
        elif cap and unknown:
            log.warning(f"{name} cannot be checked against the cap: it spent {spend}")


def _completeness(run: Metrics) -> tuple[object, ...]:
    """Return a key to compare two imports of one run.

    A later copy, or one with a price that was missing, has the higher key.
    """
    return (
        run.stop_reason != "killed",
        round(run.total_cost_usd, 2),
        run.spent.tokens,
        run.iterations,
        -run.unknown_cost_iterations,
        run.num_turns,
        run.skipped,
    )

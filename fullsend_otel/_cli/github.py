"""What `run` tells GitHub Actions: annotations, a step summary and outputs."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from pathlib import Path

import click

from fullsend_otel._cli.stopped_runs import ResumeAdvice
from fullsend_otel._core.text import dollars, printable
from fullsend_otel._log import log
from fullsend_otel._reports import words
from fullsend_otel._reports.outline import Section, markdown_bullets, markdown_table
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.result import RunResult
from fullsend_otel._stores.files import append_lines
from fullsend_otel._stores.run_record import record_of


class GitHubStep(logging.Handler):
    """Reports a run to the GitHub Actions step that it is in.

    As a log handler, it repeats warnings and errors as annotations.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._warnings: dict[str, str] = {}
        self.speak_through(lambda line: click.echo(line, err=True))

    def speak_through(self, say: Callable[[str], None]) -> None:
        """Write annotations with `say`, after the log's other handlers have written."""
        self._say = say
        # A command must start a line, so it follows the plain warning, which has just ended one.
        log.removeHandler(self)
        log.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        """Write an annotation for the first record of each kind."""
        message = record.getMessage()
        # A step shows only ten warnings, and repeats must not crowd out why the run stopped.
        kind = getattr(record, "fullsend_event", message)
        if kind not in self._warnings:
            self._warnings[kind] = message
            level = "error" if record.levelno >= logging.ERROR else "warning"
            self._say(f"::{level} title=fullsend-otel::{printable(message).replace('%', '%25')}")

    def finish(self, run: LiveRun, advice: ResumeAdvice) -> None:
        """Write the step's outputs and its summary, once the run has ended."""
        _append("GITHUB_OUTPUT", _outputs(run.result))
        if advice.usd:
            _append("GITHUB_OUTPUT", f"resume_usd={advice.usd:.2f}\n")
        _append("GITHUB_STEP_SUMMARY", self._summary(run, advice))

    def _summary(self, run: LiveRun, advice: ResumeAdvice) -> str:
        name, result = run.options.name, run.result
        figures = {
            "Run": result.run_id,
            "Spend": words.spend(result.spend_usd, result.cost_source, result.unconfirmed_usd),
            "Cap": dollars(result.max_cost_usd) if result.max_cost_usd else "none",
            "Over budget": "yes" if result.over_budget else "no",
            "Iterations": f"{result.iterations:,}",
            "Time": words.duration(result.duration_seconds),
        }
        if run.start.resumes:
            figures["Job in all"] = words.job_spend(record_of(run.start, run.state))
        notes = [f"Why it stopped: {result.reason}"]
        if result.largest_cause:
            notes.append(f"Largest cause: {result.largest_cause}")
        if result.next_step:
            notes.append(f"Next: {result.next_step}")
        if advice.usd:
            notes.append(
                f"More money: resume it with {dollars(advice.usd)} more. That is enough to go on; "
                "what the rest of the work costs is not known."
            )
        if advice.note:
            notes.append(f"Note: {advice.note}")
        notes += [f"Warning: {warning}" for warning in self._warnings.values()]
        section = Section(
            title=f"{name}: {result.outcome}", columns=list(figures), rows=[list(figures.values())]
        )
        return f"\n{markdown_table(section)}\n{markdown_bullets(notes)}\n"


def _outputs(result: RunResult) -> str:
    unknown = result.cost_source == "unknown" and not result.spend_usd
    outputs = {
        "outcome": result.outcome,
        "stop_reason": result.stop_reason,
        "spend": "" if unknown else f"{result.spend_usd:.9f}".rstrip("0").rstrip("."),
        "cost_source": result.cost_source,
        "over_budget": "true" if result.over_budget else "false",
        "run_id": result.run_id,
    }
    return "".join(f"{key}={value}\n" for key, value in outputs.items())


def _append(variable: str, text: str) -> None:
    """Append `text` to the file that an environment variable names, if it is set."""
    if path := os.environ.get(variable):
        try:
            append_lines(Path(path), text.encode(errors="replace"))
        except OSError as error:
            log.warning(f"cannot write to ${variable}: {error.strerror or error}")

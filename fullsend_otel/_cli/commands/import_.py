"""`fullsend-otel import`: converts fullsend's run directories to ours, and exports them."""

from __future__ import annotations

from pathlib import Path

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.commands.send import Sender
from fullsend_otel._cli.messages import log_to, refusing_bad_configuration, with_progress
from fullsend_otel._config.prices import read_prices
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.text import dollars, plural
from fullsend_otel._fullsend.importer import Importer, ImportSettings
from fullsend_otel._fullsend.upstream_run import find_upstream_runs
from fullsend_otel._log import log
from fullsend_otel._run import options
from fullsend_otel._stores.files import default_output_dir
from fullsend_otel._stores.run_directory import RunDirectory
from fullsend_otel._telemetry.endpoint import EndpointError, endpoint_from_environment


@click.command("import")
@click.argument("folders", metavar="PATH...", nargs=-1, required=True, type=flags.FOLDER)
@flags.output_dir
@click.option("--max-cost-usd", type=flags.AMOUNT, help="Say which runs passed this cap.")
@click.option("--harness", type=flags.PATH, help="Take that cap from a fullsend harness file.")
@click.option("--fullsend-dir", type=flags.FOLDER, help="Where the harness's config.yaml is.")
@click.option("--model", default="", help="The model to price, if a run's files do not name it.")
@flags.prices
@flags.label
def command(
    folders: tuple[Path, ...],
    output_dir: Path | None,
    max_cost_usd: float | None,
    harness: Path | None,
    fullsend_dir: Path | None,
    model: str,
    prices: Path | None,
    labels: dict[str, str],
) -> None:
    """Make runs of ours from fullsend's output directories, and export them.

    PATH is a fullsend run directory or a folder above some, and is only read. Importing a run
    again adds nothing. Exits 1 if a run could not be imported.

    \b
    Example:
      gh run download 123456 --pattern 'fullsend-*' --dir artifacts
      fullsend-otel import artifacts --max-cost-usd 5 && fullsend-otel report
    """
    log_to()
    with refusing_bad_configuration():
        if harness:
            from fullsend_otel._config.harness import load_harness

            inherited = load_harness(harness, fullsend_dir).max_cost_usd
            max_cost_usd = inherited if max_cost_usd is None else max_cost_usd
            if not max_cost_usd:
                log.warning(f"{harness} gives no cap; give one with --max-cost-usd")
        model = options.text("--model", model)
        settings = ImportSettings(
            limits=Limits(max_cost_usd=max_cost_usd or 0.0),
            prices=read_prices(prices),
            model=model,
            labels=options.labels(labels),
            reprices=bool(model or prices),
        )
        upstream_runs = find_upstream_runs(folders)
        if not upstream_runs:
            raise ConfigError(f"no fullsend run directory is in {', '.join(map(str, folders))}")
        importer = Importer(output_dir or default_output_dir(), settings, upstream_runs)

    runs = [
        importer.add(path) for path in with_progress(upstream_runs, "importing", len(upstream_runs))
    ]
    counts = importer.counts
    imported = counts.pop("imported", 0)
    others = "".join(f", {count:,} {verdict}" for verdict, count in counts.items())
    log.info(f"imported {plural(imported, 'run')} into {importer.output_dir}{others}")
    if max_cost_usd:
        log.info(f"{plural(importer.past_cap, 'run')} passed the {dollars(max_cost_usd)} cap")
    _export([run for run in runs if run], importer.output_dir)
    raise SystemExit(1 if counts["skipped"] else 0)


def _export(runs: list[RunDirectory], output_dir: Path) -> None:
    """Send the imported runs to the collector, if one is set. A failure is only a warning."""
    remedy = f"deliver the runs later with: fullsend-otel send {output_dir}"
    try:
        endpoint = endpoint_from_environment()
    except EndpointError as error:
        log.warning(f"{error}; {remedy}")
        return
    if endpoint:
        sender = Sender(endpoint, patience=5)
        for run in with_progress(runs, "exporting", len(runs)):
            sender.send(run)
        log.info(f"exported {plural(sender.delivered, 'run')}")
        if sender.remaining:
            cause = f" ({sender.gave_up})" if sender.gave_up else ""
            log.warning(f"{plural(sender.remaining, 'run')} not exported{cause}; {remedy}")

"""`fullsend-otel send`: recovers killed runs, and exports what no collector has accepted."""

from __future__ import annotations

from pathlib import Path

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import log_to
from fullsend_otel._core.text import plural
from fullsend_otel._log import log
from fullsend_otel._recovery.sender import Sender
from fullsend_otel._stores.files import default_output_dir
from fullsend_otel._stores.run_directory import find_runs
from fullsend_otel._telemetry.endpoint import EndpointError, endpoint_from_environment


@click.command("send")
@click.argument("folders", metavar="[DIR]...", nargs=-1, type=flags.FOLDER)
@click.option(
    "--timeout",
    type=flags.POSITIVE,
    default=10,
    show_default=True,
    help="Seconds to keep trying a collector that accepts nothing.",
)
def command(folders: tuple[Path, ...], timeout: float) -> None:
    """Recover killed runs, and deliver all that no collector has accepted yet.

    DIR is a run directory or a folder of them, by default the default output directory.
    Spend that a shared budget's store has missed is booked. Exits 1 while anything remains.

    \b
    Example:
      OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 fullsend-otel send
    """
    log_to()
    endpoint = None
    no_endpoint = "set OTEL_EXPORTER_OTLP_ENDPOINT, and leave export on"
    try:
        endpoint = endpoint_from_environment()
    except EndpointError as error:
        no_endpoint = str(error)
    sender = Sender(endpoint, timeout)
    for directory in find_runs(folders or [default_output_dir()]):
        sender.send(directory)
    summary = f"delivered {plural(sender.delivered, 'run')}, recovered {sender.recovered}"
    if sender.rejected:
        summary += f", had spans of {sender.rejected} rejected"
    if sender.booked:
        summary += f", booked {sender.booked}"
    if sender.running:
        summary += f", left {sender.running} still running"
    log.info(summary)
    if sender.remaining:
        problem = f"{plural(sender.remaining, 'run')} not delivered"
        if not endpoint:
            problem += f"; {no_endpoint}"
        elif sender.gave_up:
            problem += f"; gave up on {endpoint.address}: {sender.gave_up}"
        log.error(problem)
    raise SystemExit(1 if sender.remaining or sender.rejected else 0)

"""`fullsend-otel pack`: writes a stopped run to one file, for `resume --from` elsewhere."""

from __future__ import annotations

from pathlib import Path

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import log_to, refusing_bad_configuration
from fullsend_otel._cli.stopped_runs import find_stopped, variables_note
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._log import log
from fullsend_otel._stores.files import replace_file
from fullsend_otel._stores.run_directory import Marker


@click.command("pack")
@click.argument("run", default="")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The file to write.",
)
@flags.look_in
def command(run: str, output: Path, output_dir: Path | None) -> None:
    """Write a stopped run to one encrypted file, to resume it on another machine.

    The file has the run's record and command, the agent's conversation, and the work in the git
    tree. Its key is in FULLSEND_OTEL_PACK_KEY. RUN is as for resume.

    \b
    Example:
      fullsend-otel pack -o job.pack
    """
    from fullsend_otel._cli import packs  # here, as listing the commands needs no cryptography

    log_to()
    path = output.resolve()
    with refusing_bad_configuration():
        secret = packs.take_secret(for_a_new_pack=True)
        if path.exists() and not path.is_file():
            raise ConfigError(f"{output} is not a regular file")
        stopped, directory = find_stopped(run, output_dir)
        content = packs.seal(packs.gather(stopped, directory.path), secret)
    try:
        directory.mark(Marker.PACKED)
        replace_file(path, content)
    except OSError as error:
        log.error(f"cannot write {output}: {error.strerror}")
        raise SystemExit(1) from None
    log.info(f"packed {stopped.record.run_id} in {output}, {len(content):,} bytes")
    if note := variables_note(stopped.command):
        log.info(note)

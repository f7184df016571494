"""Hands over what a command was asked to make, in UTF-8 whatever the locale."""

from __future__ import annotations

from pathlib import Path

import click

from fullsend_otel._log import log


def deliver(text: str, path: Path | None = None) -> None:
    content = text.encode(errors="replace")
    try:
        if path:
            path.write_bytes(content)
        else:
            click.echo(content, nl=False)
    except BrokenPipeError:
        raise  # as after `| head`; click exits quietly
    except OSError as error:
        log.error(f"cannot write {path or 'stdout'}: {error.strerror}")
        raise SystemExit(1) from None

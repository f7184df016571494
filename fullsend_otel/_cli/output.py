"""Writes a command's result to a file or to stdout, in UTF-8 whatever the locale."""

from __future__ import annotations

import shutil
import sys
from contextlib import nullcontext
from io import BytesIO
from pathlib import Path
from typing import IO

from fullsend_otel._log import log


def deliver(content: str | IO[bytes], path: Path | None = None) -> None:
    """Write `content` to `path`, or else to stdout. Exit with 1 if that fails."""
    source = BytesIO(content.encode(errors="replace")) if isinstance(content, str) else content
    try:
        with path.open("wb") if path else nullcontext(sys.stdout.buffer) as target:
            shutil.copyfileobj(source, target)
            target.flush()
    except BrokenPipeError:
        raise  # as after `| head`; click exits quietly
    except OSError as error:
        log.error(f"cannot write {path or 'stdout'}: {error.strerror}")
        raise SystemExit(1) from None

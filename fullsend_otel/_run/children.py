"""Tells a run's children how to reach it, and finds the run that this process is a child of."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._run.inner_run import OuterRun
from fullsend_otel._run.parent import Terms
from fullsend_otel._stores.files import open_private, replace_file

if TYPE_CHECKING:
    from fullsend_otel._run.remote import Server

PARENT_VARIABLE = "FULLSEND_OTEL_PARENT"
_TERMS = ".parent.json"


class Children:
    """The socket and the file by which other processes reach a run, made on first need."""

    def __init__(self, terms: Terms) -> None:
        # They get the socket's address once the run listens.
        self.terms = terms
        self._server: Server | None = None
        self._file = ""

    @property
    def is_listening(self) -> bool:
        """Whether a new child can find the run. An agent may have deleted the file."""
        return os.path.exists(self._file)

    def listen(self, run: OuterRun, outer: Terms | None, run_dir: Path | None) -> None:
        """Open the socket, and write the file that names it. Raises `OSError` if that fails."""
        from fullsend_otel._run.remote import Server

        self._server = server = self._server or Server(run)
        store = _store_name() or self.terms.store
        self.terms = replace(self.terms, address=server.address, store=store, outer=outer)
        # The terms outlast the run, so that a child which starts late has its budgets.
        path = (run_dir if run_dir and run_dir.is_dir() else server.folder) / _TERMS
        replace_file(path, msgspec.json.encode(self.terms), sync=False)
        self._file = str(path)

    def environment(self) -> dict[str, str]:
        """Return the variable that leads a child to the run, if the run listens."""
        return {PARENT_VARIABLE: self._file} if self._file else {}

    def catch_up(self) -> None:
        """Wait, briefly, until the death of any inner run has been taken in."""
        if self._server:
            self._server.catch_up()

    def close(self) -> None:
        """Close the socket. The file stays if a late child would need the budgets in it."""
        if self._server:
            self._server.close()
            if not (self.terms.booking and Path(self._file).parent == self._server.folder):
                shutil.rmtree(self._server.folder, ignore_errors=True)


def inherited_terms() -> Terms | None:
    """Read the terms of the run that started this process, which may have ended since."""
    run_dir = os.environ.get("FULLSEND_RUN_DIR")
    if path := os.environ.get(PARENT_VARIABLE) or (run_dir and os.path.join(run_dir, _TERMS)):
        with suppress(OSError, ValueError), open_private(Path(path), "r") as file:
            return msgspec.json.decode(file.read(2**24), type=Terms)
    return None


def _store_name() -> str:
    if url := os.environ.get("FULLSEND_OTEL_STORE"):
        from fullsend_otel._budgets.database import Database

        with suppress(ConfigError):
            return Database(url).name
    return ""

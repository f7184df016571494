"""Tells a run's children how to reach it, and finds the run that this process is a child of."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress
from itertools import chain
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer, Snapshot
from fullsend_otel._run.parent import Terms
from fullsend_otel._stores.files import open_private, replace_file

if TYPE_CHECKING:
    from fullsend_otel._run.remote import Server

PARENT_VARIABLE = "FULLSEND_OTEL_PARENT"
_TERMS = ".parent.json"


class Children(Observer):
    """It listens only once there may be a child."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._server: Server | None = None
        self._file = ""
        self.terms = run.terms
        # The calls of `subprocess` that were going on at a refusal, and may fail because of it.
        self.refused_calls: set[FrameType] = set()

    def announced(self, announcement: Announcement) -> None:
        if announcement.name == "interrupting":
            stacks = map(walk_stack, sys._current_frames().values())  # noqa: SLF001
            for frame, _ in chain.from_iterable(stacks):
                if frame.f_globals.get("__name__") == "subprocess":
                    self.refused_calls.add(frame)

    def environment(self) -> dict[str, str]:
        if not self._run.forked:
            self.listen()
        return {PARENT_VARIABLE: self._file} if self._file else {}

    def listen(self) -> None:
        from fullsend_otel._run.remote import Server

        run = self._run
        with run.lock:
            if run.ended.is_set() or os.path.exists(self._file):
                return
            try:
                self._server = self._server or Server(run)
                outer, enclosing = run.terms.outer, run.enclosing[0]
                if enclosing and not enclosing.forked:  # Our children may outlive us.
                    (around := enclosing.observer(Children)).listen()
                    outer = around.terms
                store, address = _store_name() or run.terms.store, self._server.address
                self.terms = terms = replace(run.terms, address=address, store=store, outer=outer)
                # The terms outlast the run, so that a child which starts late has its budgets.
                folder = run.recorder.path
                path = (folder if folder and folder.is_dir() else self._server.folder) / _TERMS
                replace_file(path, msgspec.json.encode(terms), sync=False)
                self._file = str(path)
            except OSError as error:
                run.warnings.once(f"runs inside this one cannot be counted: {error.strerror}")

    def before_end(self) -> None:
        if self._server:
            self._server.catch_up()

    before_finish = before_end

    def closed(self, run: Snapshot) -> None:
        if self._server:
            self._server.close()
            if not (self.terms.booking and Path(self._file).parent == self._server.folder):
                shutil.rmtree(self._server.folder, ignore_errors=True)


def inherited_terms() -> Terms | None:
    """Those of the run that started this process, which may have ended since."""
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

"""Joins a run to the runs inside it that are in other processes, by a private socket and a file
that names it.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from fullsend_otel._core import status
from fullsend_otel._core.counter import Allowance, CostEstimate
from fullsend_otel._core.limits import Remaining
from fullsend_otel._core.stop import Stop
from fullsend_otel._log import log
from fullsend_otel._nesting.child import ChildHandler, OuterRun
from fullsend_otel._nesting.protocol import InnerTotal, ParentGone, ParentSilent
from fullsend_otel._stores.files import closed_in_forks, socket_folder
from fullsend_otel._waiting import wait

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._nesting.protocol import ParentInfo
from fullsend_otel._stores.files import open_private, replace_file

# --------------------------------------------------------------------------------------------------
# Joins a run to the runs inside it that are in other processes, over a private socket.

# A parent that is silent for this long is no longer waited for, so that it cannot hang the run.
ANSWER_SECONDS = 10.0
# How many totals a silent parent is sent. More could fill the socket, and block the run.
_MOST_UNREAD = 50
_MAX_MESSAGE_BYTES = 2**24


class _Question(msgspec.Struct):
    """An inner run's message. With neither a total nor an estimate, it is for `before_begin`."""

    total: InnerTotal | None = None
    estimate: CostEstimate | None = None


class _Answer(msgspec.Struct):
    """A parent's message."""

    remaining: Remaining = Remaining()
    allowance: Allowance | None = None
    refusal: Stop | None = None
    # The number of the question that it answers.
    number: int = 0


class RemoteParent:
    """The run around this one, in another process. Only its caller's lock guards it.

    A signal's handler may raise at any point of a call. So questions are numbered, and their
    answers are read in a thread, where no handler runs.
    """

    def __init__(self, address: str) -> None:
        from multiprocessing.connection import Client

        try:
            self._connection = Client(address)
        except (OSError, ValueError):
            raise ParentGone from None
        closed_in_forks.add(self._connection)
        # None is the end of the connection.
        self._answers: SimpleQueue[_Answer | None] = SimpleQueue()
        self._asked = self._unread = 0
        self._is_silent = self._is_gone = False
        self._last_total: InnerTotal | None = None
        threading.Thread(target=self._read_answers, name="fullsend-parent", daemon=True).start()

    def first_report(self) -> None:
        """Wait for the parent's first answer, however long: until then no limit is known."""
        while True:
            try:
                self.report(InnerTotal())
                return
            except ParentSilent:
                time.sleep(0.1)

    def report(self, total: InnerTotal) -> Remaining:
        """Send the total, and return what the parent has left."""
        is_new = total != self._last_total
        self._last_total = total
        if self._is_silent and is_new and self._unread < _MOST_UNREAD:
            self._unread += 1
            self._send(_Question(total))  # It is read once the parent goes on, even after our end.
        return self._ask(_Question(total)).remaining

    def allow(self, estimate: CostEstimate) -> Allowance | Stop | None:
        """Ask the parent to admit a request."""
        answer = self._ask(_Question(estimate=estimate))
        return answer.allowance or answer.refusal

    def before_begin(self) -> None:
        """Have the parent make sure of its reservation."""
        self._ask(_Question())

    def leave(self) -> None:
        """Tell the parent that this run is done. It closes its end, which ends our thread."""
        with suppress(OSError, ParentGone):
            if self._is_silent:
                self._send(_Question(self._last_total))
            self._connection.send_bytes(b"")

    def _ask(self, question: _Question) -> _Answer:
        if self._is_silent and self._answers.empty():
            raise ParentSilent
        self._is_silent, self._unread = False, 0
        self._send(question)
        return self._last_answer()

    def _send(self, question: _Question) -> None:
        self._asked += 1
        try:
            self._connection.send_bytes(msgspec.msgpack.encode((self._asked, question)))
        except (OSError, ValueError, OverflowError):
            self._is_silent = False
            self.leave()
            raise ParentGone from None

    def _last_answer(self) -> _Answer:
        """Wait for the answer to the last question. Those to earlier ones are dropped."""
        while not (self._is_gone and self._answers.empty()):
            try:
                answer = self._answers.get(timeout=ANSWER_SECONDS)
            except Empty:
                self._is_silent = True
                log.warning("the outer run does not answer; this run keeps to what it last had")
                raise ParentSilent from None
            if answer and answer.number == self._asked:
                return answer
        raise ParentGone

    def _read_answers(self) -> None:
        with suppress(OSError, EOFError, ValueError):
            while True:
                message = self._connection.recv_bytes()
                self._answers.put(msgspec.msgpack.decode(message, type=_Answer))
        self._is_gone = True
        self._answers.put(None)


class Server:
    """Listens for a run's inner runs in other processes, and serves each in a thread."""

    def __init__(self, run: OuterRun) -> None:
        """Start to listen. Raises `OSError` if there is nowhere to do so."""
        from multiprocessing.connection import Listener

        self._run = run
        self.folder = socket_folder()
        # On Windows it is a named pipe, with a name of its own.
        self._listener = Listener(
            str(self.folder / "run") if os.name == "posix" else None, None, 128
        )
        self.address = str(self._listener.address)
        self._connections: set[Connection] = set()
        self._closed = False
        closed_in_forks.add(self._listener)
        threading.Thread(target=self._accept, name="fullsend-parent", daemon=True).start()

    def catch_up(self) -> None:
        """Wait, briefly, until the death of any inner run has been taken in."""

        def is_idle(seconds: float) -> bool:
            with suppress(OSError):
                if not any(connection.poll() for connection in list(self._connections)):
                    return True
            return self._run.ended.wait(0.002)

        wait(is_idle, 1)

    def close(self) -> None:
        """Stop taking new inner runs."""
        from multiprocessing.connection import Client

        self._closed = True
        with suppress(OSError):
            Client(self.address).close()  # This ends `_accept`.
        with suppress(OSError):
            self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while (connection := self._listener.accept()) and not self._closed:
                self._connections.add(connection)
                closed_in_forks.add(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        inner = ChildHandler(self._run)
        try:
            with suppress(ParentGone, OSError, EOFError, ValueError):
                while message := connection.recv_bytes(_MAX_MESSAGE_BYTES):
                    if message == status.QUESTION:
                        connection.send_bytes(msgspec.json.encode(self._run.status()._asdict()))
                        continue
                    number, question = msgspec.msgpack.decode(message, type=tuple[int, _Question])
                    answer = replace(_answer(inner, question), number=number)
                    with suppress(OSError):  # One that has ended may have left more to read.
                        connection.send_bytes(msgspec.msgpack.encode(answer))
        finally:
            inner.leave()
            self._connections.discard(connection)
            connection.close()


def _answer(inner: ChildHandler, question: _Question) -> _Answer:
    if question.total:
        return _Answer(inner.report(question.total))
    if not question.estimate:
        inner.before_begin()
        return _Answer()
    allowed = inner.allow(question.estimate)
    return _Answer(refusal=allowed) if isinstance(allowed, Stop) else _Answer(allowance=allowed)


# --------------------------------------------------------------------------------------------------
# Tells a run's children how to reach it, and finds the run that this process is a child of.

PARENT_VARIABLE = "FULLSEND_OTEL_PARENT"
_INFO_FILE = ".parent.json"


class ChildListener:
    """The socket and the file by which other processes reach a run, made on first need."""

    def __init__(self, info: ParentInfo) -> None:
        # They get the socket's address once the run listens.
        self.info = info
        self._server: Server | None = None
        self._file = ""

    @property
    def is_listening(self) -> bool:
        """Whether a new child can find the run. An agent may have deleted the file."""
        return os.path.exists(self._file)

    def listen(self, run: OuterRun, outer: ParentInfo | None, run_dir: Path | None) -> None:
        """Open the socket, and write the file that names it. Raises `OSError` if that fails."""
        self._server = server = self._server or Server(run)
        store = _store_name() or self.info.store
        self.info = replace(self.info, address=server.address, store=store, outer=outer)
        # The file outlasts the run, so that a child which starts late has its budgets.
        path = (run_dir if run_dir and run_dir.is_dir() else server.folder) / _INFO_FILE
        replace_file(path, msgspec.json.encode(self.info), sync=False)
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
            if not (self.info.booking and Path(self._file).parent == self._server.folder):
                shutil.rmtree(self._server.folder, ignore_errors=True)


def inherited_info() -> ParentInfo | None:
    """Read the info of the run that started this process, which may have ended since."""
    run_dir = os.environ.get("FULLSEND_RUN_DIR")
    if path := os.environ.get(PARENT_VARIABLE) or (run_dir and os.path.join(run_dir, _INFO_FILE)):
        with suppress(OSError, ValueError), open_private(Path(path), "r") as file:
            return msgspec.json.decode(file.read(2**24), type=ParentInfo)
    return None


def _store_name() -> str:
    if url := os.environ.get("FULLSEND_OTEL_STORE"):
        from fullsend_otel._budgets.database import database_at

        with suppress(ConfigError):
            return database_at(url).name
    return ""

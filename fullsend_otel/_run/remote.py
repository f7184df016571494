"""Joins a run to the runs inside it that are in other processes, over a private socket."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener

import msgspec

from fullsend_otel._core.holds import Allowance, Claim, Refusal, Room
from fullsend_otel._run.inner_run import InnerRun
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.parent import InnerTotal, ParentGone
from fullsend_otel._stores.files import closed_in_forks, socket_folder
from fullsend_otel._waiting import wait

# A parent that is silent for this long is taken for dead, so that it cannot hang the inner run.
ANSWER_SECONDS = 30.0
_MAX_MESSAGE_BYTES = 2**24


class _Question(msgspec.Struct):
    total: InnerTotal | None = None
    claim: Claim | None = None
    # By `time.monotonic`. With neither a total nor a claim, it is for `before_begin`.
    answer_by: float = 0.0


class _Answer(msgspec.Struct):
    room: Room = Room()
    allowance: Allowance | None = None
    refusal: Refusal | None = None


class RemoteParent:
    def __init__(self, address: str) -> None:
        try:
            self._connection = Client(address)
        except (OSError, ValueError):
            raise ParentGone from None
        closed_in_forks.add(self._connection)

    def report(self, total: InnerTotal) -> Room:
        return self._ask(_Question(total)).room

    def allow(self, claim: Claim) -> Allowance | Refusal | None:
        answer = self._ask(_Question(None, claim))
        return answer.allowance or answer.refusal

    def before_begin(self) -> None:
        self._ask(_Question())

    def leave(self) -> None:
        self._connection.close()

    def _ask(self, question: _Question) -> _Answer:
        # Well before we give up, so that what we take for unacknowledged is never counted.
        question.answer_by = time.monotonic() + ANSWER_SECONDS * 0.8
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(question))
            if self._connection.poll(ANSWER_SECONDS):
                return msgspec.msgpack.decode(self._connection.recv_bytes(), type=_Answer)
        except (OSError, EOFError, ValueError, OverflowError):
            pass
        except BaseException:  # After Ctrl-C, the answer would be taken for the next one's.
            self.leave()
            raise
        self.leave()
        raise ParentGone


class Server:
    """Making one raises `OSError` if there is nowhere to listen."""

    def __init__(self, run: LiveRun) -> None:
        self._run, self.folder = run, socket_folder()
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
        inner = InnerRun(self._run)
        try:
            with suppress(ParentGone, OSError, EOFError, ValueError):
                while True:
                    message = connection.recv_bytes(_MAX_MESSAGE_BYTES)
                    question = msgspec.msgpack.decode(message, type=_Question)
                    if time.monotonic() > question.answer_by:
                        break
                    connection.send_bytes(msgspec.msgpack.encode(_answer(inner, question)))
        finally:
            inner.leave()
            self._connections.discard(connection)
            connection.close()


def _answer(inner: InnerRun, question: _Question) -> _Answer:
    if question.total:
        return _Answer(inner.report(question.total))
    if not question.claim:
        inner.before_begin()
        return _Answer()
    allowed = inner.allow(question.claim)
    return _Answer(refusal=allowed) if isinstance(allowed, Refusal) else _Answer(allowance=allowed)

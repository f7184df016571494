"""Opens the shared budgets' database, SQLite or PostgreSQL, and keeps its password to itself."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._stores.locations import state_dir
from fullsend_otel._stores.sqlite import create_private
from fullsend_otel._waiting import wait

T = TypeVar("T")
# With the time to start and to load the drivers, a refusal comes within 5 s.
CONNECT_SECONDS = 3.0
# A store that answers but is busy gets longer: many runs may be starting at once.
BUSY_SECONDS = 20.0


class StoreError(Exception):
    """Its text is safe to show."""


class Database:
    def __init__(self, store: str, origin: str = "store", base: Path = Path()) -> None:
        """A relative SQLite path starts from `base`."""
        self._url = _url(store, origin, base)
        self.is_sqlite = self._url.drivername == "sqlite"
        public = self._url.difference_update_query(["password", "sslpassword"])
        self.name = public._replace(
            password=None, drivername=public.get_backend_name()
        ).render_as_string()
        try:
            self._engine = sa.create_engine(
                self._url,
                poolclass=sa.NullPool,  # a fresh connection is the one that survives a restart
                connect_args={"timeout": BUSY_SECONDS}
                if self.is_sqlite
                else {"connect_timeout": 10},
            )
        except ImportError:
            raise ConfigError(
                f"{origin}: PostgreSQL needs fullsend-otel's postgres extra"
            ) from None
        self._connected = threading.local()
        sa.event.listen(self._engine, "connect", lambda *_: self._connected.flag.set(), insert=True)

    def transact(
        self,
        work: Callable[[sa.Connection], T],
        connect_seconds: float = CONNECT_SECONDS,
        busy_seconds: float = BUSY_SECONDS,
    ) -> T:
        """Do `work`, which must be safe to repeat, in a transaction, or raise `StoreError`.

        It runs in a thread, because no driver bounds a name lookup or a server that goes quiet.
        """
        result: Future[T] = Future()
        connected, ended = threading.Event(), threading.Event()
        deadline = time.monotonic() + connect_seconds
        causes = ["it did not answer in time"]

        def attempt() -> None:
            self._connected.flag = connected
            while True:
                try:
                    result.set_result(self._transaction(work))
                    break
                except Exception as error:
                    causes.append(self._describe(error))
                    passing = isinstance(error, sa.exc.OperationalError) and not self.is_sqlite
                    if not passing or time.monotonic() + 0.3 > deadline:
                        result.set_exception(StoreError())
                        break
                    time.sleep(0.2)
            ended.set()
            connected.set()

        threading.Thread(target=attempt, name="fullsend-store", daemon=True).start()
        if wait(connected.wait, connect_seconds) and wait(ended.wait, busy_seconds):
            with suppress(StoreError):
                return result.result()
        raise StoreError(f"the budget store {self.name} cannot be used: {causes[-1]}")

    def _transaction(self, work: Callable[[sa.Connection], T]) -> T:
        if self.is_sqlite:
            create_private(Path(self._url.database or ""))
        with self._engine.begin() as connection:
            # The first takes SQLite's one lock; the second frees the locks of a frozen client.
            connection.exec_driver_sql(
                "BEGIN IMMEDIATE"
                if self.is_sqlite
                else "SET LOCAL idle_in_transaction_session_timeout = '15s'"
            )
            return work(connection)

    def _describe(self, error: Exception) -> str:
        cause = getattr(error, "orig", None) or error
        known = isinstance(cause, OSError | sqlite3.Error | StoreError) or cause is not error
        text = str(cause).strip().partition("\n")[0] if known else type(cause).__name__
        for secret in (self._url.password, *self._url.normalized_query.get("password", ())):
            text = text.replace(secret, "***") if secret else text
        return text


def _url(store: str, origin: str, base: Path) -> sa.URL:
    if not store:
        return sa.URL.create("sqlite", database=str(state_dir() / "budgets.sqlite"))
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(store.strip())
        if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            path = base / os.path.expanduser(str(url.database))
            return sa.URL.create("sqlite", database=str(path.absolute()))
        # An @ that is left over means that part of a password was taken for something else.
        if url.get_backend_name() in ("postgresql", "postgres") and (
            "@" not in f"{url.host}{url.database}{url.query}"
        ):
            return url.set(drivername="postgresql+psycopg")
    raise ConfigError(
        f"{origin} must be like postgresql://user:password@host/database or sqlite:////path, "
        "with any @ or / in the password percent-encoded"
    )

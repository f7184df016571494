"""Opens the shared budgets' database, SQLite or PostgreSQL, and keeps its password to itself."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._stores.locations import state_dir
from fullsend_otel._stores.sqlite import create_private
from fullsend_otel._waiting import BackgroundCall, wait

T = TypeVar("T")
# With the time to start and to load the drivers, a refusal comes within 5 s.
CONNECT_SECONDS = 3.0
# A store that answers but is busy gets longer: many runs may be starting at once.
BUSY_SECONDS = 20.0
_SECRETS = ("password", "sslpassword")
_POSTGRES_ARGUMENTS = {
    "connect_timeout": 10,
    # PgBouncer in transaction mode hands one server connection to many clients, so the names
    # of prepared statements would clash.
    "prepare_threshold": None,
    # Otherwise the driver gives bytes for the text of a database in the SQL_ASCII encoding.
    "client_encoding": "utf8",
}


class StoreError(Exception):
    """Its text is safe to show."""


class UncertainCommit(StoreError):
    """The store was told to commit, and may have done so or may yet do so."""


class Database:
    def __init__(self, store: str, origin: str = "store", base: Path = Path()) -> None:
        """A relative SQLite path starts from `base`."""
        self._url = _url(store, origin, base)
        self.is_sqlite = self._url.drivername == "sqlite"
        public = self._url.difference_update_query(_SECRETS)
        self.name = public._replace(
            password=None, drivername=public.get_backend_name()
        ).render_as_string()
        try:
            self._engine = sa.create_engine(
                self._url,
                poolclass=sa.NullPool,  # Only a fresh connection survives the server's restart.
                # Rows are locked by hand. A stricter level would refuse runs that start together.
                isolation_level=None if self.is_sqlite else "READ COMMITTED",
                connect_args={"timeout": BUSY_SECONDS} if self.is_sqlite else _POSTGRES_ARGUMENTS,
            )
        except ImportError:
            raise ConfigError(
                f"{origin}: PostgreSQL needs fullsend-otel's postgres extra"
            ) from None
        self._connected = threading.local()
        sa.event.listen(self._engine, "connect", self._on_connect, insert=True)

    @property
    def is_a_new_file(self) -> bool:
        return self.is_sqlite and not os.path.exists(self._url.database or "")

    def transact(
        self,
        work: Callable[[sa.Connection], T],
        connect_seconds: float = CONNECT_SECONDS,
        busy_seconds: float = BUSY_SECONDS,
    ) -> T:
        """Do `work`, which must be safe to repeat, in a transaction, or raise `StoreError`."""
        connected, committing, abandoned = (threading.Event() for _ in range(3))
        deadline = time.monotonic() + connect_seconds
        cause = "it did not answer in time"

        def attempt() -> T:
            with self._transaction() as connection:
                result = work(connection)
                committing.set()
                if abandoned.is_set():
                    raise StoreError("its caller has given up")
                return result

        def keep_trying() -> T:
            nonlocal cause
            self._connected.flag = connected
            while True:
                try:
                    return attempt()
                except Exception as error:
                    cause = self._describe(error)
                    passing = isinstance(error, sa.exc.OperationalError) and not self.is_sqlite
                    if not passing or time.monotonic() + 0.3 > deadline:
                        connected.set()
                        raise StoreError from None
                    time.sleep(0.2)

        call = BackgroundCall(keep_trying, "fullsend-store")
        try:
            with suppress(StoreError, TimeoutError):
                if wait(connected.wait, connect_seconds):
                    return call.result(busy_seconds)
        finally:
            abandoned.set()
        raise self._error(cause, UncertainCommit if committing.is_set() else StoreError)

    def read(self, query: Callable[[sa.Connection], T]) -> T:
        """Make one query in no transaction, which asks the least of the server."""

        def ask() -> T:
            with self._engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
                return query(db)

        try:
            return BackgroundCall(ask, "fullsend-store").result(CONNECT_SECONDS)
        except Exception as error:
            raise self._error(self._describe(error)) from None

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """A transaction that only reads, and has no deadline."""
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(
                    "BEGIN"
                    if self.is_sqlite
                    else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
                )
                yield connection
        except sa.exc.SQLAlchemyError as error:
            raise self._error(self._describe(error)) from None

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        if self.is_sqlite:
            create_private(Path(self._url.database or ""))
        with self._engine.begin() as connection:
            # The first takes SQLite's one lock. The second frees the locks of a frozen client.
            connection.exec_driver_sql(
                "BEGIN IMMEDIATE"
                if self.is_sqlite
                else "SET LOCAL idle_in_transaction_session_timeout = '15s'"
            )
            yield connection

    def _on_connect(self, *_: object) -> None:
        if flag := getattr(self._connected, "flag", None):
            flag.set()

    def _error(self, cause: str, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"the budget store {self.name} cannot be used: {cause}")

    def _describe(self, error: Exception) -> str:
        cause = getattr(error, "orig", None) or error
        text = str(cause).strip().partition("\n")[0]
        if not text or (cause is error and not isinstance(error, OSError | StoreError)):
            text = f"{type(cause).__name__}: {text}".removesuffix(": ")
        query = self._url.normalized_query
        for secret in (
            self._url.password,
            *(each for key in _SECRETS for each in query.get(key, ())),
        ):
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
        # A leftover @ means that part of the password was read as another part of the URL.
        if url.get_backend_name() in ("postgresql", "postgres") and (
            "@" not in f"{url.host}{url.database}{url.query}"
        ):
            return url.set(drivername="postgresql+psycopg")
    raise ConfigError(
        f"{origin} must be like postgresql://user:password@host/database or sqlite:////path, "
        "with any @ or / in the password percent-encoded"
    )

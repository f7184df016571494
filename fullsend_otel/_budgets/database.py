"""The shared budgets' database, SQLite or PostgreSQL: its connections and its tables.

Its password is never shown.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._stores.files import state_dir
from fullsend_otel._stores.run_record import LabelRow, ModelRow, RunRow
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
    # A connection to a server that has vanished must not keep its place in the pool for long.
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_POSTGRES_ENGINE: dict[str, Any] = {
    "connect_args": _POSTGRES_ARGUMENTS,
    # We lock rows ourselves. A stricter level would refuse runs that start together.
    "isolation_level": "READ COMMITTED",
    "use_native_hstore": False,  # It would cost a query.
}
_SQLITE_ENGINE: dict[str, Any] = {"connect_args": {"timeout": BUSY_SECONDS}}
# One is the rule. The others are for calls that were given up on, and have not yet ended.
_MAX_CONNECTIONS = 4
_FORK_WAITS_SECONDS = 2
_TOO_SLOW = "it did not answer in time"


class StoreError(Exception):
    """The store cannot be used. The message holds no password, so it is safe to show."""


class UncertainCommit(StoreError):
    """The store was told to commit, and may have done so or may yet do so."""


class BadData(StoreError):
    """An error of one transaction, in a store that still works."""


def database_at(store: str, origin: str = "store", base: Path = Path()) -> Database:
    """Check a store's URL and return this process's `Database` for it, but connect to nothing.

    An empty `store` is the default SQLite file, and a relative SQLite path starts from `base`.
    `origin` names the setting in error messages.
    """
    url = _url(store, origin, base)
    return _databases.get(url) or _databases.setdefault(url, Database(url, origin))


class Database:
    """A budget store that is called with deadlines. Its `name` is its URL with no password."""

    def __init__(self, url: sa.URL, origin: str) -> None:
        self._url = url
        self.is_sqlite = self._url.drivername == "sqlite"
        public = self._url.difference_update_query(_SECRETS)
        self.name = public._replace(
            password=None, drivername=public.get_backend_name()
        ).render_as_string()
        try:
            self._engine = sa.create_engine(
                self._url,
                poolclass=sa.QueuePool,
                pool_size=1,
                max_overflow=_MAX_CONNECTIONS - 1,
                pool_timeout=BUSY_SECONDS,
                **(_SQLITE_ENGINE if self.is_sqlite else _POSTGRES_ENGINE),
            )
        except ImportError:
            raise ConfigError(
                f"{origin}: PostgreSQL needs fullsend-otel's postgres extra"
            ) from None
        self._connected = threading.local()
        sa.event.listen(self._engine, "connect", self._on_connect, insert=True)
        sa.event.listen(self._engine, "checkout", self._on_connect)
        self._keeps_connection = False
        # A child would take SQLite's locks for its own, so a fork waits while any is held.
        self.in_use = threading.Lock()

    def in_this_process(self) -> Database:
        """Return this store's `Database` for the present process, which may be a forked one."""
        url = self._url
        return _databases.get(url) or _databases.setdefault(url, Database(url, "store"))

    @property
    def is_a_new_file(self) -> bool:
        """Whether the store is an SQLite file that does not exist yet."""
        return self.is_sqlite and not os.path.exists(self._url.database or "")

    def transact(
        self,
        work: Callable[[sa.Connection], T],
        connect_seconds: float = CONNECT_SECONDS,
        busy_seconds: float = BUSY_SECONDS,
    ) -> T:
        """Do `work`, which must be safe to repeat, in a transaction, or raise `StoreError`."""
        connected = threading.Event()
        committing = threading.Event()
        abandoned = threading.Event()
        deadline = time.monotonic() + connect_seconds
        cause = _TOO_SLOW
        kind = StoreError

        def attempt() -> T:
            with self._transaction() as connection:
                result = work(connection)
                committing.set()
                if abandoned.is_set():
                    raise StoreError("its caller has given up")
                return result

        def keep_trying() -> T:
            nonlocal cause, kind
            self._connected.flag = connected
            while True:
                try:
                    return attempt()
                except Exception as error:
                    cause = self._describe(error)
                    transient = isinstance(error, sa.exc.OperationalError) and not self.is_sqlite
                    if not transient or time.monotonic() + 0.3 > deadline:
                        if not isinstance(error, sa.exc.OperationalError | OSError | StoreError):
                            kind = BadData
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
        raise self.error(cause, UncertainCommit if committing.is_set() else kind)

    def read(self, query: Callable[[sa.Connection], T]) -> T:
        """Run one query outside any transaction, which is the least work for the server."""

        def ask() -> T:
            with self._connection() as db:
                return query(db.execution_options(isolation_level="AUTOCOMMIT"))

        try:
            return BackgroundCall(ask, "fullsend-store").result(CONNECT_SECONDS)
        except Exception as error:
            raise self.error(self._describe(error)) from None

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Open a transaction for reading, which sees one state and has no deadline."""
        try:
            with self._connection() as connection, connection.begin():
                if self.is_sqlite:
                    begin = "BEGIN"
                else:
                    begin = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
                connection.exec_driver_sql(begin)
                yield connection
        except sa.exc.SQLAlchemyError as error:
            raise self.error(self._describe(error)) from None

    def keep_connection(self, keeps: bool) -> None:
        """Say whether to keep a connection open between calls.

        By default none is, so that a fleet of idle runs cannot use up the server's connections.
        """
        self._keeps_connection = keeps
        pool = self._engine.pool
        assert isinstance(pool, sa.QueuePool)
        if pool.checkedin() and not (keeps or pool.checkedout()):
            pool.dispose()

    def error(self, cause: str = _TOO_SLOW, kind: type[StoreError] = StoreError) -> StoreError:
        """Make the error that names the store and the cause."""
        return kind(f"the budget store {self.name} cannot be used: {cause}")

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as db, self.in_use if self.is_sqlite else nullcontext():
                yield db
        finally:
            self.keep_connection(self._keeps_connection)

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        if self.is_sqlite:
            create_private(Path(self._url.database or ""))
        with self._connection() as connection, connection.begin():
            if self.is_sqlite:
                # Take SQLite's one write lock.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                # Have the server free this client's locks if its process is paused.
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '15s'")
            yield connection

    def _on_connect(self, *_: object) -> None:
        if flag := getattr(self._connected, "flag", None):
            flag.set()

    def _describe(self, error: Exception) -> str:
        """Return the first line of the error's cause, with any password masked."""
        cause = getattr(error, "orig", None) or error
        text = str(cause).strip().partition("\n")[0]
        if not text or (cause is error and not isinstance(error, OSError | StoreError)):
            text = f"{type(cause).__name__}: {text}".removesuffix(": ")
        query = self._url.normalized_query
        in_query = [secret for key in _SECRETS for secret in query.get(key, ())]
        for secret in (self._url.password, *in_query):
            if secret:
                text = text.replace(secret, "***")
        return text


_databases: dict[sa.URL, Database] = {}
_forking = threading.local()
# A child must neither use its parent's connections nor close them, so it only keeps them.
_of_parents: list[Database] = []


def _before_fork() -> None:
    locks = (database.in_use for database in list(_databases.values()))
    _forking.locks = [lock for lock in locks if lock.acquire(timeout=_FORK_WAITS_SECONDS)]


def _after_fork() -> None:
    for lock in _forking.locks:
        lock.release()


def _start_afresh() -> None:
    _after_fork()
    _of_parents.extend(_databases.values())
    _databases.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_afresh
    )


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


# --------------------------------------------------------------------------------------------------
# The store's tables, as the last of its migrations leaves them, and the helpers for its SQL.

# A `lease_until` is in Unix milliseconds, or else one of these.
RELEASED = 0  # The run has ended, and nothing stays reserved for it.
KEPT = 1  # The run has ended, and money that it may have spent stays reserved.
LAPSED = 2  # The run stopped renewing its lease. It may be dead, or may yet come back.
# Well below the number of parameters that a statement may have.
_MAX_KEYS = 10_000


def _table(name: str, *columns: str) -> sa.TableClause:
    return sa.table(f"fullsend_{name}", *map(sa.column, columns))


grants = _table("grants", "id", "account_id", "nanos", "runs", "granted_at", "granted_by", "reason")
# The `target` of a stop is a run's id, and that of a freeze is a budget's.
orders = _table(
    "orders",
    "id",
    "target",
    "scope",
    "frozen",
    "person",
    "given_at",
    "reason",
    "lifted_by",
    "lifted_at",
    "lifted_reason",
)
run_summaries = _table("run_summaries", "lease_until", *RunRow._fields)
run_models = _table("run_models", *ModelRow._fields)
run_labels = _table("run_labels", *LabelRow._fields)


def insert(db: sa.Connection, table: sa.TableClause) -> postgresql.Insert | sqlite.Insert:
    """Start an INSERT in the connection's own dialect, so that it can have ON CONFLICT."""
    return postgresql.insert(table) if db.dialect.name == "postgresql" else sqlite.insert(table)


def milliseconds(seconds: float) -> int:
    """Convert a Unix time to the whole milliseconds that the store keeps."""
    return int(seconds * 1000)


@functools.cache
def text(statement: str) -> sa.TextClause:
    """Return a statement that is parsed only once. Its parameter `:keys` takes a list.

    Every run sends the same few statements, and building one costs more than running it.
    """
    clause = sa.text(statement)
    return (
        clause.bindparams(sa.bindparam("keys", expanding=True)) if ":keys" in statement else clause
    )


def insert_text(table: str, columns: Sequence[str], replacing: str = "") -> str:
    """Return the statement that adds a row, in the place of any with the same `replacing` key."""
    values = ", ".join(f":{column}" for column in columns)
    statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({values})"
    changes = ", ".join(f"{column} = excluded.{column}" for column in columns)
    return (
        f"{statement} ON CONFLICT ({replacing}) DO UPDATE SET {changes}" if replacing else statement
    )


def select_in(
    db: sa.Connection, query: str, keys: Collection[str], **values: object
) -> list[sa.Row[Any]]:
    """Return the rows of a query that has `IN :keys`, for any number of keys."""
    parts = _in_parts(keys)
    return [row for part in parts for row in db.execute(text(query), {"keys": part, **values})]


def execute_in(db: sa.Connection, statement: str, keys: Collection[str], **values: object) -> None:
    """Run a statement that has `IN :keys`, for any number of keys."""
    for part in _in_parts(keys):
        db.execute(text(statement), {"keys": part, **values})


def execute_many(db: sa.Connection, statement: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Run a statement once for each of the rows, if there are any."""
    if rows:
        db.execute(text(statement), rows)


def _in_parts(keys: Collection[str]) -> list[list[str]]:
    ordered = sorted(set(keys))
    return [ordered[first : first + _MAX_KEYS] for first in range(0, len(ordered), _MAX_KEYS)]

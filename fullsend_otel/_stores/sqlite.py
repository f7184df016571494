"""Opens the private SQLite files that several processes write to."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

FORMAT_VERSION = 1
_BUSY_SECONDS = 20


def create_private(path: Path) -> None:
    """Create an empty database file that only its owner can read, unless it exists."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Only if new: closing any descriptor of a database drops this process's locks on it.
    if not path.exists():
        path.touch(0o600)


@contextmanager
def transaction(path: Path, schema: Sequence[str]) -> Iterator[sqlite3.Connection]:
    """Open the database in a write transaction, which is committed unless the block raises.

    There is one writer at a time, across processes. The statements of `schema` run each time, so
    they must be safe to repeat.
    """
    create_private(path)
    with closing(sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)) as database:
        try:
            database.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            error.add_note(f"in {path}")
            raise
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"{path} was written by a newer fullsend-otel")
        for statement in schema:
            database.execute(statement)
        if version < FORMAT_VERSION:
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        yield database
        database.execute("COMMIT")

"""Puts run directories into a temporary database that has the budget store's three tables.

One set of queries then serves both, and memory does not grow with the number of runs.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from itertools import islice

import msgspec

from fullsend_otel._config.prices import provider_of
from fullsend_otel._reports.loading import LoadedRun, load
from fullsend_otel._stores.run_directory import RunDirectory
from fullsend_otel._stores.run_record import LabelRow, ModelRow, RunRow, rows_of

_RUN_COLUMNS = (*RunRow._fields, "path", "upstream_run", "rank")
# Each table's columns and key.
_TABLES = {
    "fullsend_runs": (_RUN_COLUMNS, "run_id"),
    "fullsend_run_models": (ModelRow._fields, "run_id, model"),
    "fullsend_run_labels": (LabelRow._fields, "run_id, label"),
}
_INSERT_RUN, _INSERT_MODEL, _INSERT_LABEL = (
    f"INSERT OR IGNORE INTO {table} VALUES ({','.join('?' * len(columns))})"
    for table, (columns, _) in _TABLES.items()
)
# Reading some files and then writing their rows is quicker than taking turns.
_BATCH = 200


class Scratch:
    """A temporary SQLite database of runs, with one copy of each."""

    def __init__(self, whole_metrics: bool) -> None:
        """Make the tables. With `whole_metrics`, a run's summary is all of its metrics.json."""
        self._whole_metrics = whole_metrics
        # With no name, SQLite moves to a private file once its cache is full, and deletes that.
        self.db = sqlite3.connect("")
        for table, (columns, key) in _TABLES.items():
            self.db.execute(f"CREATE TABLE {table} ({','.join(columns)}, PRIMARY KEY ({key}))")
        self.db.execute(
            "CREATE UNIQUE INDEX copies ON fullsend_runs (upstream_run) WHERE upstream_run NOT NULL"
        )

    def read(self, directories: Iterator[RunDirectory]) -> int:
        """Add the runs in `directories`, and return how many of them could not be read."""
        unreadable = 0
        while batch := [load(directory) for directory in list(islice(directories, _BATCH))]:
            runs = list(filter(None, batch))
            unreadable += len(batch) - len(runs)
            for run, rows in [(run, rows_of(run.summary.own_part())) for run in runs]:
                self._add(run, *rows)
        return unreadable

    def name_providers(self) -> None:
        """Fill in each model's provider from the price list, where a run did not record it."""
        self.db.create_function("provider_of", 1, provider_of)
        self.db.execute(
            "UPDATE fullsend_run_models SET provider = provider_of(model) WHERE provider = ''"
        )

    def _add(
        self, run: LoadedRun, row: RunRow, models: list[ModelRow], labels: list[LabelRow]
    ) -> None:
        """Insert a run's rows. Of two copies of one run, only the higher in rank is kept."""
        if self._whole_metrics:
            row = row._replace(summary=run.summary.own_part().as_json().decode())
        upstream_run = run.summary.upstream_run or None
        values = (*row, bytes(run.directory.path), upstream_run, msgspec.json.encode(run.rank))
        while not self.db.execute(_INSERT_RUN, values).rowcount:
            query = "SELECT run_id, rank FROM fullsend_runs WHERE run_id = ? OR upstream_run = ?"
            copy, rank = self.db.execute(query, (row.run_id, upstream_run)).fetchone()
            if tuple(msgspec.json.decode(rank)) >= run.rank:
                return
            for table in _TABLES:
                self.db.execute(f"DELETE FROM {table} WHERE run_id = ?", [copy])
        self.db.executemany(_INSERT_MODEL, models)
        self.db.executemany(_INSERT_LABEL, labels)

"""The one thread of a process that takes all its runs' claims to a store, many in a transaction."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import sqlalchemy as sa

from fullsend_otel._budgets.database import RELEASED, BadData, Database, StoreError, milliseconds
from fullsend_otel._budgets.history import save_summaries
from fullsend_otel._budgets.ledger import Answer, Claim, Step, answer_claims
from fullsend_otel._budgets.orders import Orders
from fullsend_otel._core.shared_budget import Account
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._log import log
from fullsend_otel._stores.run_record import RunRecord

# How often each run is asked if it has something to book.
LOOK_SECONDS = 0.125
_MAX_CLAIMS = 200
_LINGER_SECONDS = 1


class Submission(NamedTuple):
    """A claim, and the run's summary if the store is to keep that with it."""

    claim: Claim
    summary: RunRecord | None = None


class Client(Protocol):
    """A run, as the worker sees it. None of its methods may block."""

    run_id: str
    stop_request: StopRequest | None

    @property
    def accounts(self) -> list[Account]:
        """The accounts whose freezes stop the run."""

    @property
    def order_seconds(self) -> float:
        """The seconds that may pass before the worker asks whether the run has been stopped."""

    @property
    def is_done(self) -> bool:
        """Whether the run will have nothing more for the store."""

    def next_submission(self) -> Submission | None:
        """Return what the run has for the store now, if anything."""

    def answered(
        self, submission: Submission, answer: Answer | StoreError, asked_at: float
    ) -> None:
        """Take in the store's answer, or its failure."""


class Worker:
    """Serves the runs of this process that use one store. Its thread lasts while there are any."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        # Each with the time at which it last heard whether it is stopped. They take turns.
        self._clients: dict[Client, float] = {}
        self._is_running = False
        # A process with many runs, as a service is, keeps its connection while it is busy.
        self._served = 0
        self._claimed_at = 0.0
        self._hurry = threading.Event()

    def add(self, client: Client) -> None:
        """Serve a run until it is done, and ask it at once for what it has."""
        with self._lock:
            self._clients.setdefault(client, time.monotonic())
            if not self._is_running:
                threading.Thread(target=self._work, name="fullsend-booking", daemon=True).start()
                self._is_running = True
        self._hurry.set()

    def _work(self) -> None:
        while True:
            self._hurry.wait(LOOK_SECONDS)
            self._hurry.clear()
            with self._lock:
                self._clients = {each: at for each, at in self._clients.items() if not each.is_done}
                clients = list(self._clients)
            try:
                self._serve(clients)
            except Exception as error:  # The thread must go on, or no run would be booked again.
                log.warning(f"booking in the shared budgets raised {type(error).__name__}")
            is_busy = time.monotonic() - self._claimed_at < _LINGER_SECONDS
            self._database.keep_connection(is_busy and self._served > 1)
            with self._lock:
                if not (self._clients or is_busy):
                    self._is_running = False
                    return

    def _serve(self, clients: Sequence[Client]) -> None:
        submissions = [
            (client, submission) for client in clients if (submission := client.next_submission())
        ]
        for first in range(0, len(submissions), _MAX_CLAIMS):
            self._submit(submissions[first : first + _MAX_CLAIMS])
        now = time.monotonic()
        if any(now - self._clients[client] > client.order_seconds for client in clients):
            self._clients.update(dict.fromkeys(clients, now))
            with suppress(StoreError):  # The next renewal will warn.
                self._ask_for_orders(clients)

    def _submit(self, submissions: Sequence[tuple[Client, Submission]]) -> None:
        asked_at = time.time()
        answers: list[Answer | StoreError] = []
        try:
            answers += self._database.transact(
                lambda db: _store(db, [each for _, each in submissions])
            )
        except StoreError as error:
            if isinstance(error, BadData) and len(submissions) > 1:  # It may be one run's fault.
                for each in submissions:
                    self._submit([each])
                return
            answers = [error] * len(submissions)
        self._claimed_at = time.monotonic()
        for (client, submission), answer in zip(submissions, answers, strict=True):
            if submission.claim.step is Step.ADMIT and not submission.summary:
                self._served += 1
            self._clients[client] = time.monotonic()
            client.answered(submission, answer, asked_at)

    def _ask_for_orders(self, clients: Sequence[Client]) -> None:
        targets = {client.run_id for client in clients}
        targets |= {account.budget.id for client in clients for account in client.accounts}
        orders = self._database.read(lambda db: Orders(db, targets))
        for client in clients:
            client.stop_request = client.stop_request or orders.for_run(
                client.run_id, client.accounts
            )


def _store(db: sa.Connection, submissions: Sequence[Submission]) -> list[Answer]:
    now = time.time()
    answers = answer_claims(db, [submission.claim for submission in submissions], now)
    summaries = []
    for claim, summary in submissions:
        is_last = claim.step in (Step.SETTLE, Step.WITHDRAW)
        if summary:
            summaries.append(
                (summary, RELEASED if is_last else milliseconds(now + claim.lease_seconds))
            )
    save_summaries(db, summaries)
    return answers


_workers: dict[Database, Worker] = {}


def worker_for(database: Database) -> Worker:
    """Return this process's worker for a store."""
    return _workers.get(database) or _workers.setdefault(database, Worker(database))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)

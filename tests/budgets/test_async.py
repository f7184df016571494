"""`async with Run(budgets=...)` leaves the event loop free, and a cancelled one holds nothing."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import Context

import pytest

from fullsend_otel import Run

from support import wait_for
from support.budgets import define, has, spend

SETTINGS = "store: sqlite:///store\nwait_seconds: 600"


@contextmanager
def busy_store():
    with closing(sqlite3.connect("store", isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        yield


async def spend_a_dollar(started=None, go=None):
    async with Run("test", max_cost_usd=1) as run:
        async for iteration in run:
            if started:
                started.set()
                await go.wait()
            iteration.record(cost_usd=1)
            iteration.succeed()
    return run.result


@pytest.fixture(autouse=True)
def one_dollar_spent(budgets_file):
    define("{name: all, max_cost_usd: 3}", settings=SETTINGS)
    spend(1, max_cost_usd=1)


def test_other_tasks_go_on_while_the_store_is_busy_at_the_start_and_the_end():
    """Only the event loop frees the store, so a run that blocked it would fail to use the store."""

    async def main():
        started, go = asyncio.Event(), asyncio.Event()
        with busy_store():
            task = asyncio.create_task(spend_a_dollar(started, go))
            await asyncio.sleep(0.3)
            assert not started.is_set()
        await started.wait()
        with busy_store():
            go.set()
            await asyncio.sleep(0.3)
            assert not task.done()
        return await task

    assert asyncio.run(main()).outcome == "complete"
    assert has(spent_usd=2, reserved_usd=0, runs=2)


def test_a_cancelled_wait_for_reservations_ends_and_takes_nothing(caplog):
    async def main():
        task = asyncio.create_task(spend_a_dollar())
        while "waiting up to" not in caplog.text:
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with Run("holder", max_cost_usd=2):
        Context().run(asyncio.run, main())  # beside the holder, and not inside it
    wait_for(lambda: not _admitting())
    assert has(reserved_usd=0, runs=2)


@pytest.mark.parametrize("loop_ends", [False, True], ids=["loop goes on", "loop ends"])
def test_an_admission_that_comes_after_the_cancellation_is_withdrawn(loop_ends):
    async def main():
        with busy_store():
            task = asyncio.create_task(spend_a_dollar())
            await asyncio.sleep(0.3)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        while _admitting() and not loop_ends:
            await asyncio.sleep(0.01)

    asyncio.run(main())
    wait_for(lambda: not _admitting())
    assert has(reserved_usd=0, runs=1)


def test_runs_that_wait_do_not_keep_others_from_ending():
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with Run("holder", max_cost_usd=2):
            waiting = [asyncio.create_task(spend_a_dollar(), context=Context()) for _ in range(2)]
            await asyncio.sleep(0.3)
        return await asyncio.gather(*waiting)

    define("{name: all, max_cost_usd: 3}", settings=SETTINGS.replace("600", "20"))
    assert [result.outcome for result in asyncio.run(main())] == ["complete", "complete"]


def _admitting():
    return any(thread.name.startswith("fullsend-admission") for thread in threading.enumerate())

"""The store lets one run resume a packed one."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fullsend_otel._budgets.database import database_at
from fullsend_otel._budgets.orders import claim_resume, release_resume

STOPPED = "fs-cla-0123456789ab"


def test_of_runs_that_claim_at_once_one_wins_and_only_it_can_give_up(store):
    database = database_at(store)
    assert claim_resume(database, STOPPED, "") == ""
    with ThreadPoolExecutor(4) as pool:
        (winner,) = set(pool.map(partial(claim_resume, database, STOPPED), "abcd"))
    release_resume(database, STOPPED, "another")
    assert claim_resume(database, STOPPED, "") == winner != ""
    release_resume(database, STOPPED, winner)
    assert claim_resume(database, STOPPED, "later") == "later"

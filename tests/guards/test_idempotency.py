"""An idempotent function acts once for each intent, across threads, processes and crashes."""

import asyncio
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fullsend_otel import ActionUnknown, Run, idempotent

from support import events, python, spans

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=[None, "actions.sqlite"], ids=["memory", "sqlite"])
def store(request):
    return request.param


def test_the_same_intent_acts_once_however_it_is_spelled(store):
    acted = []

    @idempotent(store=store)
    def send(to, headers, urgent=False):
        acted.append(to)
        return {"id": len(acted)}

    with Run("test") as run, run.iteration():
        assert send("SECRET", {"a": 1, "b": 2}) == {"id": 1}
        assert send(headers={"b": 2, "a": 1}, to="SECRET", urgent=False) == {"id": 1}
        assert send("other", {}) == {"id": 2}
    assert events() == ["fullsend.action_replayed"]
    assert "SECRET" not in str(spans())


def test_the_function_gets_the_key_and_the_caller_may_choose_it(store):
    @idempotent(store=store)
    def charge(amount, *, idempotency_key):
        return [amount, idempotency_key]

    assert len(charge(5)[1]) == 64
    assert charge(5)[1] != charge(6)[1]
    assert (
        charge(5, idempotency_key="order-1")
        == charge(9, idempotency_key="order-1")
        == [5, "order-1"]
    )


def test_a_key_function_serves_arguments_that_are_not_json(store):
    def post(client, text):
        return next(client)

    with pytest.raises(TypeError, match=r"argument client of .*post is not JSON"):
        idempotent(store=store)(post)(iter([1]), "hello")
    keyed, client = idempotent(store=store, key=lambda client, text: text)(post), iter([1, 2])
    assert [keyed(client, "a"), keyed(client, "a"), keyed(client, "b")] == [1, 1, 2]


def test_both_sides_of_the_time_to_live(store):
    now, counter = [100.0], iter(range(9))
    act = idempotent(store=store, ttl_seconds=10, clock=lambda: now[0])(lambda: next(counter))
    assert act() == 0
    now[0] = 109.999
    assert act() == 0
    now[0] = 110
    assert act() == 1


def test_concurrent_threads_and_tasks_act_once(store):
    acted = []

    @idempotent(store=store)
    def slow():
        time.sleep(0.05)
        return acted.append("thread")

    @idempotent(store=store)
    async def slow_async():
        await asyncio.sleep(0.05)
        acted.append("task")
        return 7

    async def main():
        return await asyncio.gather(*(slow_async() for _ in range(8)))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: slow(), range(8))) == [None] * 8
    assert asyncio.run(main()) == [7] * 8
    assert acted == ["thread", "task"]


def test_a_plain_failure_may_be_repeated_but_a_timeout_is_unknown(store):
    outcomes = iter([ValueError, TimeoutError, None])

    @idempotent(store=store, ttl_seconds=1e-9)
    def act():
        if error := next(outcomes):
            raise error
        return "done"

    for error in (ValueError, TimeoutError, ActionUnknown, ActionUnknown):
        with pytest.raises(error) as caught:
            act()
    caught.value.forget()
    assert act() == "done"


def wrapped_reset():
    error = RuntimeError()
    error.__cause__ = ConnectionResetError()
    return error


@pytest.mark.parametrize(
    "error",
    [subprocess.TimeoutExpired("gh", 1), type("ReadTimeout", (Exception,), {})(), wrapped_reset()],
)
def test_other_libraries_timeouts_are_unknown_too(error):
    @idempotent
    def act():
        raise error

    for expected in (type(error), ActionUnknown):
        with pytest.raises(expected):
            act()


def test_10_and_10_point_0_are_one_intent():
    counter = iter(range(9))
    pay = idempotent(lambda amount: next(counter))
    assert [pay(10), pay(10.0), pay(10.5)] == [0, 0, 1]


def test_an_action_that_calls_itself_does_not_hang(store):
    @idempotent(store=store)
    def act():
        return act()

    with pytest.raises(RuntimeError, match="calls itself"):
        act()


def test_a_result_that_is_not_json_is_never_repeated(store):
    act = idempotent(store=store)(lambda: object())
    with pytest.raises(TypeError, match="has acted, but its result is not JSON"):
        act()
    with pytest.raises(ActionUnknown):
        act()


ACTION = """
    from fullsend_otel import idempotent
    @idempotent(store="actions.sqlite")
    def act():
        with open("acted", "a") as file: file.write("x")
        {body}
        return os.getpid()
    print(act())
"""


def test_concurrent_processes_act_once():
    argv = python(ACTION.format(body="time.sleep(0.3)"))
    with ThreadPoolExecutor(6) as pool:
        answers = set(pool.map(lambda _: subprocess.check_output(argv), range(6)))
    assert len(answers) == 1
    assert Path("acted").read_text() == "x"


def test_an_action_that_died_midway_is_unknown():
    argv = python(ACTION.format(body="os.kill(os.getpid(), 9)"))
    first, second = (subprocess.run(argv, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == -9
    assert ("ActionUnknown" in second.stderr) is True
    assert Path("acted").read_text() == "x"


def test_two_scripts_with_one_store_both_act():
    for script in ("one.py", "two.py", "one.py"):
        interpreter, _, source = python(ACTION.format(body="pass"))
        Path(script).write_text(source)
        subprocess.run([interpreter, script], check=True)
    assert Path("acted").read_text() == "xx"

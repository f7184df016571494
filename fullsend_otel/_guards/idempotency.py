"""The `idempotent` decorator, which keeps an agent's retries from repeating a side effect."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import inspect
import json
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast, overload

from fullsend_otel._core import run_events
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import amount
from fullsend_otel._run.context import announce_here
from fullsend_otel._stores.files import try_lock, unlock
from fullsend_otel._stores.sqlite import transaction

P = ParamSpec("P")
T = TypeVar("T")
_KEY_ARGUMENT = "idempotency_key"
_POLL_SECONDS = 0.01
# The class names of errors after which a call may or may not have acted.
_UNCERTAIN_ERRORS = re.compile("^OSError$|Timeout|TimedOut|Deadline|Connection|Transport")
# The calls that the current code is inside.
_acting: ContextVar[tuple[_Call, ...]] = ContextVar("fullsend-otel-acting", default=())


class ActionUnknown(Exception):
    """An earlier call with this key started and never finished, so it may or may not have acted."""

    def __init__(
        self, message: str, key: str = "", forget: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(message)
        self.key = key
        self._forget = forget

    def forget(self) -> None:
        """Let the next call with this key run.

        Use it once you have found that the earlier call did not act, or that a repeat is safe.
        """
        self._forget()


@overload
def idempotent(function: Callable[P, T], /) -> Callable[P, T]: ...
@overload
def idempotent(
    *,
    store: str | os.PathLike[str] | None = ...,
    ttl_seconds: float | None = ...,
    key: Callable[..., str] | None = ...,
    name: str | None = ...,
    unknown_on: tuple[type[Exception], ...] | None = ...,
    clock: Callable[[], float] = ...,
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def idempotent(
    function: Callable[..., Any] | None = None,
    /,
    *,
    store: str | os.PathLike[str] | None = None,
    ttl_seconds: float | None = None,
    key: Callable[..., str] | None = None,
    name: str | None = None,
    unknown_on: tuple[type[Exception], ...] | None = None,
    clock: Callable[[], float] = time.time,
) -> Any:
    """Make a function, sync or async, act once for each intent; a repeat gets the stored result.

    The intent is `name` (by default the function's) and the arguments, or else what `key` makes of
    them, or else the caller's `idempotency_key=`. A function with that parameter gets the key.
    `store` is an SQLite file, without which results last as long as the process.

    A call that raises may be made again, except after a crash, a cancellation or `unknown_on`, by
    default any timeout or I/O fault. Then it may have acted, and a repeat raises `ActionUnknown`.
    """
    ttl = math.inf if ttl_seconds is None else amount("ttl_seconds", ttl_seconds)
    if not ttl:
        raise ConfigError("ttl_seconds must be above 0; None keeps results for ever")
    if function is not None and not callable(function):
        raise ConfigError("idempotent takes its settings by name, as in store=")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        action = _Action(
            name=name or _name_of(function),
            signature=inspect.signature(function),
            store=_open_store(store),
            key_function=key,
            ttl=ttl,
            unknown_on=unknown_on,
            clock=clock,
        )

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            once = action.prepare(args, kwargs)
            while not (release := action.store.try_hold(once.slot)):
                time.sleep(_POLL_SECONDS)
            with action.guard(once, release):
                if once.result is None:
                    action.store_result(once, function(*once.bound.args, **once.bound.kwargs))
            return once.value()

        @functools.wraps(function)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            once = action.prepare(args, kwargs)
            while not (release := action.store.try_hold(once.slot)):
                await asyncio.sleep(_POLL_SECONDS)
            with action.guard(once, release):
                if once.result is None:
                    action.store_result(once, await function(*once.bound.args, **once.bound.kwargs))
            return once.value()

        return call_async if inspect.iscoroutinefunction(function) else call

    return decorate(function) if function else decorate


@dataclass
class _Call:
    """One call of an idempotent function."""

    bound: inspect.BoundArguments
    key: str
    # The key's place in the store, which several functions may share.
    slot: str
    # The function has returned, so it has acted even if its result cannot be stored.
    returned: bool = False
    over: bool = False
    # As JSON.
    result: str | None = None

    def value(self) -> Any:
        """Return the result from its JSON, the first time too, so that a repeat looks the same."""
        return json.loads(cast(str, self.result))


@dataclass
class _Action:
    """An idempotent function's settings and store, shared by its sync and async wrappers."""

    name: str
    signature: inspect.Signature
    store: MemoryActions | SqliteActions
    key_function: Callable[..., str] | None
    ttl: float
    unknown_on: tuple[type[Exception], ...] | None
    clock: Callable[[], float]

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        """Check a call's arguments, and work out its key."""
        takes_key = _KEY_ARGUMENT in self.signature.parameters
        given = kwargs.pop(_KEY_ARGUMENT, None)
        bound = self.signature.bind_partial(*args, **kwargs)
        given = bound.arguments.pop(_KEY_ARGUMENT, given)
        bound.apply_defaults()
        bound.arguments.pop(_KEY_ARGUMENT, None)
        if not given and self.key_function:
            given = self.key_function(*args, **kwargs)
            if not given:
                raise ValueError(f"the key function of {self.name} returned an empty key")
        key = str(given) if given else _digest([self.name, self._canonical(bound)])
        if takes_key:
            bound.arguments[_KEY_ARGUMENT] = key
        self.signature.bind(*bound.args, **bound.kwargs)  # a wrong call must not count as begun
        slot = _digest([self.name, key])
        if any(call.slot == slot and not call.over for call in _acting.get()):
            raise RuntimeError(
                f"{self.name} calls itself with the same key, and would wait for ever"
            )
        return _Call(bound, key, slot)

    def _canonical(self, bound: inspect.BoundArguments) -> dict[str, str]:
        canonical = {}
        for parameter, value in bound.arguments.items():
            try:
                plain = json.loads(json.dumps(value, allow_nan=False), parse_float=_number)
                canonical[parameter] = json.dumps(plain, sort_keys=True)
            except (TypeError, ValueError, RecursionError) as error:
                raise TypeError(
                    f"argument {parameter} of {self.name} is not JSON ({error}), so it cannot be "
                    f"part of a key; use key= or pass {_KEY_ARGUMENT}="
                ) from None
        return canonical

    @contextmanager
    def guard(self, call: _Call, release: Release) -> Iterator[None]:
        """Surround a call whose slot is locked, and `release` the lock afterwards.

        If an earlier call finished, `call.result` is set on entry. If the block fails and cannot
        have acted, the key is forgotten so that it can be tried again.
        """
        outer = _acting.get()
        _acting.set((*outer, call))
        try:
            if earlier := self.store.begin(call.slot, self.clock()):
                if earlier.result is None:
                    raise ActionUnknown(
                        f"an earlier call of {self.name} with this key never finished; find out "
                        "whether it acted, and call forget() on this error to allow another",
                        call.key,
                        functools.partial(self.store.forget, call.slot),
                    )
                call.result = earlier.result
                announce_here(run_events.action_replayed(self.name))
            try:
                yield
            except Exception as error:
                if not (call.returned or self._leaves_unknown(error)):
                    self.store.forget(call.slot)
                raise
        finally:
            call.over = True
            _acting.set(outer)
            release()

    def _leaves_unknown(self, error: BaseException) -> bool:
        """Return whether the function may have acted although it raised this error."""
        if self.unknown_on is not None:
            return isinstance(error, self.unknown_on)
        # By name, because HTTP clients and SDKs each have their own, with no base in common.
        kinds = (*type(error).__mro__, *type(error.__cause__).__mro__)
        return any(_UNCERTAIN_ERRORS.search(kind.__name__) for kind in kinds)

    def store_result(self, call: _Call, value: object) -> None:
        """Store what the function returned, as JSON, for later calls with the same key."""
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError(f"{self.name} has not acted: put @idempotent right above its async def")
        call.returned = True
        try:
            call.result = json.dumps(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(
                f"{self.name} has acted, but its result is not JSON ({error}) and is not stored"
            ) from None
        self.store.finish(call.slot, call.result, self.clock() + self.ttl)


def _open_store(path: str | os.PathLike[str] | None) -> MemoryActions | SqliteActions:
    if path is None:
        return MemoryActions()
    return SqliteActions(Path(os.path.expanduser(path)).absolute())


def _name_of(function: Callable[..., Any]) -> str:
    """Return the function's full name. In a script, it is the one that an import would give."""
    if not hasattr(function, "__qualname__"):
        raise ConfigError(f"a {type(function).__name__} has no name; give idempotent a name=")
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        main = sys.modules[module]
        spec = getattr(main, "__spec__", None)
        module = spec.name if spec else Path(getattr(main, "__file__", "__main__")).stem
    return f"{module}.{function.__qualname__}"


def _number(text: str) -> float:
    """Parse a JSON float, as an int if it is whole, so that 10.0 and 10 give the same key."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


# --------------------------------------------------------------------------------------------------
# Remembers which idempotent actions have started, and the results of those that finished.

Release = Callable[[], None]
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS actions (key TEXT PRIMARY KEY, result TEXT, expires_at REAL)",
    "CREATE INDEX IF NOT EXISTS actions_by_expiry ON actions (expires_at)",
)


class Earlier(NamedTuple):
    """The record of an action that has already started under some key."""

    # JSON, or None if the action started and never finished. That state does not expire.
    result: str | None = None
    expires_at: float = math.inf


class MemoryActions:
    """Remembers actions in this process's memory, for all of its threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: set[str] = set()
        self._actions: dict[str, Earlier] = {}
        self._prune_at = 64

    def try_hold(self, key: str) -> Release | None:
        """Lock `key` and return a function that unlocks it, or None if another caller has it."""
        with self._lock:
            if key in self._held:
                return None
            self._held.add(key)
        return lambda: self._held.discard(key)

    def begin(self, key: str, now: float) -> Earlier | None:
        """Record that the action starts, or return its earlier record if that has not expired."""
        with self._lock:
            if len(self._actions) > self._prune_at:
                self._actions = {k: a for k, a in self._actions.items() if now < a.expires_at}
                self._prune_at = 2 * len(self._actions) + 64
            if (earlier := self._actions.get(key)) and now < earlier.expires_at:
                return earlier
            self._actions[key] = Earlier()
        return None

    def finish(self, key: str, result: str, expires_at: float) -> None:
        """Store the action's result, as JSON, until `expires_at`."""
        with self._lock:
            self._actions[key] = Earlier(result, expires_at)

    def forget(self, key: str) -> None:
        """Drop an action that did not finish, so that it can be tried again."""
        with self._lock:
            if self._actions.get(key) == Earlier():
                del self._actions[key]


class SqliteActions:
    """Remembers actions in a SQLite file, across processes and restarts."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def try_hold(self, key: str) -> Release | None:
        """Lock `key` and return a function that unlocks it, or None if another caller has it."""
        # The kernel drops the lock with its holder, which tells a slow action from a dead one.
        path = self._path.with_name(f"{self._path.name}.locks") / key
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = try_lock(path)
        if lock is None:
            return None
        if os.fstat(lock.fileno()).st_nlink == 0:  # its last holder removed it as we opened it
            lock.close()
            return None

        def release() -> None:
            with suppress(OSError):
                path.unlink()
            unlock(lock)

        return release

    def begin(self, key: str, now: float) -> Earlier | None:
        """Record that the action starts, or return its earlier record if that has not expired."""
        with transaction(self._path, _SCHEMA) as database:
            database.execute("DELETE FROM actions WHERE expires_at <= ?", [now])
            row = database.execute("SELECT result FROM actions WHERE key = ?", [key]).fetchone()
            if row is None:
                database.execute("INSERT INTO actions (key) VALUES (?)", [key])
        return Earlier(row[0]) if row else None

    def finish(self, key: str, result: str, expires_at: float) -> None:
        """Store the action's result, as JSON, until `expires_at`."""
        with transaction(self._path, _SCHEMA) as database:
            database.execute("REPLACE INTO actions VALUES (?, ?, ?)", [key, result, expires_at])

    def forget(self, key: str) -> None:
        """Drop an action that did not finish, so that it can be tried again."""
        with transaction(self._path, _SCHEMA) as database:
            database.execute("DELETE FROM actions WHERE key = ? AND result IS NULL", [key])

"""Carries out an exchange's commands: one driver that blocks, and one for async code.

The proxy and each HTTP client bring only a transport, which does the I/O in their own way.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod

from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.protocol import (
    Answer,
    ClientLeft,
    Command,
    Count,
    Event,
    Failed,
    Head,
    Read,
    Relay,
    Send,
    StartReply,
    Wait,
)
from fullsend_otel._waiting import event_loop_caller

_ForClient = Answer | StartReply | Relay
_IO = (Count, Wait, Send, Read)


class Transport(ABC):
    """The blocking I/O of one request. Each command's class says what its result is."""

    @abstractmethod
    def count(self, command: Count) -> bytes:
        """Carry out a `Count`."""

    @abstractmethod
    def send(self, command: Send) -> Head:
        """Carry out a `Send`."""

    @abstractmethod
    def read(self, seconds: float) -> bytes | Head | None:
        """Carry out a `Read`."""

    @abstractmethod
    def outcome(self, error: BaseException) -> ClientLeft | Failed:
        """Say what an error in one of these methods means for the request."""

    def wait(self, woken: threading.Event, seconds: float) -> bool:
        """Carry out a `Wait`."""
        return woken.wait(seconds)


class AsyncTransport(ABC):
    """The I/O of one request, in async code."""

    @abstractmethod
    async def count(self, command: Count) -> bytes:
        """Carry out a `Count`."""

    @abstractmethod
    async def send(self, command: Send) -> Head:
        """Carry out a `Send`."""

    @abstractmethod
    async def read(self, seconds: float) -> bytes | Head | None:
        """Carry out a `Read`."""

    @abstractmethod
    def outcome(self, error: BaseException) -> ClientLeft | Failed:
        """Say what an error in one of these methods means for the request."""


class Driver:
    """Drives an exchange with blocking I/O. Call `start`, and then `read` until it is empty.

    A transport's error is raised once the exchange has heard of it. If the exchange is then
    `abandoned`, one more `read` gets the reply's usage.
    """

    def __init__(self, exchange: Exchange, transport: Transport) -> None:
        self.exchange = exchange
        self._transport = transport

    def start(self) -> Answer | StartReply:
        """Admit and send the request, and return how the client's reply starts."""
        first = self._run(self.exchange.advance())
        assert isinstance(first, Answer | StartReply)
        return first

    def read(self) -> bytes:
        """Return the next part of the client's reply, or nothing at its end. May raise `Cut`."""
        relay = self._run(self.exchange.next_command())
        return relay.data if isinstance(relay, Relay) else b""

    def _run(self, command: Command | None) -> _ForClient | None:
        """Carry out commands until one is for the client."""
        try:
            while isinstance(command, _IO):
                command = self.exchange.advance(self._carry_out(command))
        except BaseException as error:
            self.exchange.advance(self._transport.outcome(error))
            raise
        return command

    def _carry_out(self, command: Count | Wait | Send | Read) -> Event:
        match command:
            case Read():
                return self._transport.read(command.seconds)
            case Send():
                return self._transport.send(command)
            case Count():
                return self._transport.count(command)
            case Wait():
                return self._wait(command)

    def _wait(self, command: Wait) -> bool:
        woken = threading.Event()
        cancel = command.on_change(woken.set)
        try:
            if command.for_store:
                woken.wait(command.seconds)
            is_answered = command.for_store and woken.is_set()
            return self._transport.wait(woken, command.seconds) or is_answered
        finally:
            cancel()


class AsyncDriver:
    """Drives an exchange as `Driver` does, on asyncio or trio."""

    def __init__(self, exchange: Exchange, transport: AsyncTransport) -> None:
        self.exchange = exchange
        self._transport = transport

    async def start(self) -> Answer | StartReply:
        """Admit and send the request, and return how the client's reply starts."""
        first = await self._run(self.exchange.advance())
        assert isinstance(first, Answer | StartReply)
        return first

    async def read(self) -> bytes:
        """Return the next part of the client's reply, or nothing at its end. May raise `Cut`."""
        relay = await self._run(self.exchange.next_command())
        return relay.data if isinstance(relay, Relay) else b""

    async def _run(self, command: Command | None) -> _ForClient | None:
        try:
            while isinstance(command, _IO):
                command = self.exchange.advance(await self._carry_out(command))
        except BaseException as error:
            self.exchange.advance(self._transport.outcome(error))
            raise
        return command

    async def _carry_out(self, command: Count | Wait | Send | Read) -> Event:
        match command:
            case Read():
                return await self._transport.read(command.seconds)
            case Send():
                return await self._transport.send(command)
            case Count():
                return await self._transport.count(command)
            case Wait():
                return await self._wait(command)

    async def _wait(self, command: Wait) -> bool:
        import anyio

        woken, call_soon = anyio.Event(), event_loop_caller()
        cancel = command.on_change(lambda: call_soon(woken.set))
        try:
            with anyio.move_on_after(command.seconds):
                await woken.wait()
        finally:
            cancel()
        return woken.is_set()

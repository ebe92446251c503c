"""The client's end of a bidirectional stream: send commands, receive replies."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

import grpc
from google.protobuf.message import Message

from draftwire.channels import Endpoint
from draftwire.errors import Code, DraftwireError

Command = TypeVar("Command")
Reply = TypeVar("Reply")

MAX_UNSENT_BYTES = 64 << 20


class Call:
    """A call whose writes never block. A peer that stops reading ends it once the backlog is too large."""

    def __init__(self, endpoint: Endpoint, method: Any) -> None:
        self._endpoint = endpoint
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._queued = self._sent = 0  # bytes; each has one writer
        self._call = method(self._requests(), metadata=endpoint.metadata)

    def _requests(self) -> Iterator[Message]:
        while (message := self._outbox.get()) is not None:
            self._sent += message.ByteSize()
            yield message

    def unsent_bytes(self) -> int:
        return self._queued - self._sent

    def write(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._queued += message.ByteSize()
            if self.unsent_bytes() > MAX_UNSENT_BYTES:
                self.cancel()
                return
            self._outbox.put(message)

    def responses(self) -> Iterator[Any]:
        """Yield the responses, and then raise the reason why the call ended."""
        try:
            with self._endpoint.errors():
                yield from self._call
        finally:
            self.cancel()
        raise DraftwireError(f"{self._endpoint.address} ended the stream", Code.UNAVAILABLE)

    def cancel(self) -> None:
        self._call.cancel()
        self._outbox.put(None)


class Stream(Generic[Command, Reply]):
    """A stream of commands and replies. A row's error is a reply; only the stream's own failure is raised."""

    def __init__(
        self,
        call: Call,
        write: Callable[[Iterable[Command]], Iterable[Message]],
        read: Callable[[Any], Iterable[Reply]],
    ) -> None:
        self._call, self._write = call, write
        self._replies: queue.SimpleQueue[Reply | DraftwireError] = queue.SimpleQueue()
        threading.Thread(target=self._receive_all, args=(read,), name="draftwire-stream", daemon=True).start()

    def _receive_all(self, read: Callable[[Any], Iterable[Reply]]) -> None:
        try:
            for response in self._call.responses():
                for reply in read(response):
                    self._replies.put(reply)
        except DraftwireError as error:
            self._replies.put(error)

    def send(self, *commands: Command) -> None:
        """Send the commands together, and return at once."""
        self._call.write(self._write(commands))

    def receive(self, timeout: float | None = None) -> Reply:
        """Return the next reply. A timeout raises DEADLINE_EXCEEDED and leaves the stream usable."""
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            raise DraftwireError(f"no reply within {timeout} s", Code.DEADLINE_EXCEEDED) from None
        if isinstance(reply, DraftwireError):
            self._replies.put(reply)
            raise reply
        return reply

    def close(self) -> None:
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(Generic[Command, Reply]):
    """`Stream` for asyncio. `receive` may be cancelled or timed out without harm to the stream."""

    def __init__(
        self,
        endpoint: Endpoint,
        method: Any,
        write: Callable[[Iterable[Command]], Iterable[Message]],
        read: Callable[[Any], Iterable[Reply]],
    ) -> None:
        self._endpoint, self._write, self._read = endpoint, write, read
        self._outbox: asyncio.Queue[Message] = asyncio.Queue()
        self._replies: deque[Reply] = deque()
        self._reading: asyncio.Task[Any] | None = None
        self._call = method(self._requests(), metadata=endpoint.metadata)

    async def _requests(self) -> Any:
        while True:
            yield await self._outbox.get()

    def send(self, *commands: Command) -> None:
        for message in self._write(commands):
            self._outbox.put_nowait(message)

    async def receive(self) -> Reply:
        while not self._replies:
            self._reading = self._reading or asyncio.create_task(self._call.read())
            with self._endpoint.errors():
                response = await asyncio.shield(self._reading)
            if response is grpc.aio.EOF:
                raise DraftwireError(f"{self._endpoint.address} ended the stream", Code.UNAVAILABLE)
            self._reading = None
            self._replies.extend(self._read(response))
        return self._replies.popleft()

    def close(self) -> None:
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

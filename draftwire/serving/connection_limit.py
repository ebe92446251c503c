"""Limits an HTTP port's connections. asyncio has no limit, and without open files every port's accepts would fail."""

import contextlib
import socket
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

PeerAddress = tuple[str, int]


class _TrackedSocket(socket.socket):
    """An accepted socket. Until it closes, it is in one of the limiter's groups, each of them oldest first."""

    def __init__(self, accepted: socket.socket, peer: PeerAddress, group: dict[PeerAddress, "_TrackedSocket"]) -> None:
        super().__init__(fileno=accepted.detach())
        self.peer, self.group = peer, group
        group[peer] = self

    def move(self, group: dict[PeerAddress, "_TrackedSocket"]) -> None:
        if self.group.pop(self.peer, None):
            self.group = group
            group[self.peer] = self

    def disconnect(self) -> None:
        """Shut the socket down. The event loop then reads the end of the stream, and closes it."""
        self.move({})
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.move({})
        super().close()


class ConnectionLimiter(socket.socket):
    """A listening socket with a limit on connections. Past it, a new one replaces a silent one.

    That is the oldest of those that have sent no request, or of the idle ones if they are more. So a flood of either
    kind leaves half of the places to the other. A connection that is being answered is never dropped.
    """

    def __init__(self, listener: socket.socket, max_connections: int) -> None:
        super().__init__(fileno=listener.detach())
        self._max_connections = max_connections
        self._new: dict[PeerAddress, _TrackedSocket] = {}
        self._idle: dict[PeerAddress, _TrackedSocket] = {}
        self._answering: dict[PeerAddress, _TrackedSocket] = {}
        self._just_disconnected = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._just_disconnected:  # one in each turn of the loop, so that its file is freed first
            self._just_disconnected = False
            raise BlockingIOError
        accepted, peer = super().accept()
        connection = _TrackedSocket(accepted, peer[:2], self._new)
        if len(self._new) + len(self._idle) + len(self._answering) > self._max_connections:
            longer = self._idle if len(self._idle) >= len(self._new) else self._new
            next(iter(longer.values())).disconnect()
            self._just_disconnected = True
        return connection, peer

    def track(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            peer = tuple(scope["client"] or ())
            connection = self._new.get(peer) or self._idle.get(peer)
            if connection is None:  # it was dropped with its request on the way
                await app(scope, receive, send)
                return
            connection.move(connection.group)
            is_unfinished = True

            async def received() -> Message:
                message = await receive()
                if message["type"] == "http.request":
                    connection.move(connection.group if message.get("more_body") else self._answering)
                return message

            async def sent(message: Message) -> None:
                nonlocal is_unfinished
                await send(message)
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    is_unfinished = False
                    connection.move(self._idle)

            await app(scope, received, sent)
            if is_unfinished:  # the answer was given up, and closing would wait for its reader
                connection.disconnect()

        return watched

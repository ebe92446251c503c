"""A limit on an HTTP port's connections. asyncio has none, and out of open files it fails every port's accepts."""

import contextlib
import socket
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

Peer = tuple[str, int]


class _Connection(socket.socket):
    """An accepted socket. Until it closes it stands in one of the door's lines, each of them oldest first."""

    def __init__(self, accepted: socket.socket, peer: Peer, line: dict[Peer, "_Connection"]) -> None:
        super().__init__(fileno=accepted.detach())
        self.peer, self.line = peer, line
        line[peer] = self

    def move(self, line: dict[Peer, "_Connection"]) -> None:
        if self.line.pop(self.peer, None):
            self.line = line
            line[self.peer] = self

    def cut(self) -> None:
        """The event loop then reads the end of the stream, and closes the socket."""
        self.move({})
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.move({})
        super().close()


class Door(socket.socket):
    """A listening socket that holds so many connections. Past that, a newcomer takes a silent one's place.

    That is the longest silent of the strangers, or of the clients between two requests if those are more. So a flood
    of either kind leaves the other half of the places. A connection that is being answered is never cut.
    """

    def __init__(self, listener: socket.socket, most: int) -> None:
        super().__init__(fileno=listener.detach())
        self._most = most
        self._strangers: dict[Peer, _Connection] = {}
        self._idle: dict[Peer, _Connection] = {}
        self._answering: dict[Peer, _Connection] = {}
        self._just_cut = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._just_cut:  # one cut in a turn of the loop, so that files are freed and newcomers heard in between
            self._just_cut = False
            raise BlockingIOError
        accepted, peer = super().accept()
        connection = _Connection(accepted, peer[:2], self._strangers)
        if len(self._strangers) + len(self._idle) + len(self._answering) > self._most:
            longer = self._idle if len(self._idle) >= len(self._strangers) else self._strangers
            next(iter(longer.values())).cut()
            self._just_cut = True
        return connection, peer

    def watching(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            peer = tuple(scope["client"] or ())
            connection = self._strangers.get(peer) or self._idle.get(peer)
            if connection is None:  # it was cut with its request on the way
                await app(scope, receive, send)
                return
            connection.move(connection.line)

            async def received() -> Message:
                message = await receive()
                if message["type"] == "http.request":
                    connection.move(connection.line if message.get("more_body") else self._answering)
                return message

            async def sent(message: Message) -> None:
                await send(message)
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    connection.move(self._idle)  # an answer that does not get this far closes its connection

            await app(scope, received, sent)

        return watched

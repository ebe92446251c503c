"""A loopback TCP proxy that delays traffic, or swallows it like a cut cable. The tests use it too."""

import asyncio
import contextlib
import threading

from draftwire.inputs.address import Address


class Proxy:
    def __init__(self, upstream: str, delay: float = 0.0) -> None:
        """`delay` is in seconds, each way."""
        self.upstream, self.delay, self.cut = Address.parse(upstream), delay, False
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._connect, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(*self.upstream)
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def deliver(data: bytes) -> None:
            if not writer.is_closing():
                writer.write(data)

        with contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if not self.cut:
                    self._loop.call_later(self.delay, deliver, data)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._server.close)

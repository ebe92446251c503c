"""A loopback TCP proxy that delays traffic, or swallows it like a cut cable."""

import asyncio
import contextlib

from draftwire.address import Address
from support.servers import on_loop


class Proxy:
    def __init__(self, upstream, delay=0.0):
        self.upstream, self.delay, self.cut = Address.parse(upstream), delay, False
        self._server = on_loop(asyncio.start_server(self._connect, "127.0.0.1", 0)).result()
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def _connect(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(*self.upstream)
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if not self.cut:
                    asyncio.get_running_loop().call_later(
                        self.delay, lambda data=data: writer.is_closing() or writer.write(data)
                    )

    def stop(self):
        self._server.get_loop().call_soon_threadsafe(self._server.close)

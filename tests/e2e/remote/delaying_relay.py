"""A TCP relay that delays all that it passes on, so that a request and a close can cross on the way."""

import asyncio
import socket
import struct
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

ONE_WAY_SECONDS = 0.025


def reset(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()


async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Passes on the bytes of one direction, and then its FIN or its reset."""
    # Each item has the time when it is due. No bytes are a FIN, and `None` is a reset.
    on_the_way: asyncio.Queue[tuple[float, bytes | None]] = asyncio.Queue()

    async def take() -> None:
        while True:
            try:
                data = await reader.read(65536)
            except OSError:
                data = None
            on_the_way.put_nowait((time.monotonic() + ONE_WAY_SECONDS, data))
            if not data:
                return

    async def deliver() -> None:
        while True:
            due, data = await on_the_way.get()
            await asyncio.sleep(due - time.monotonic())
            if data is None:
                return reset(writer)
            if not data:
                with suppress(OSError):
                    writer.write_eof()
                return
            writer.write(data)

    await asyncio.gather(take(), deliver())


@asynccontextmanager
async def delaying_relay(port: int) -> AsyncIterator[int]:
    """Yields a port that leads to this one."""

    async def relay(near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs a handler that is cancelled when the loop ends.
        with suppress(asyncio.CancelledError, OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(carry(near_reader, far_writer), carry(far_reader, near_writer))
            far_writer.close()
        near_writer.close()

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as listener:
        yield listener.sockets[0].getsockname()[1]

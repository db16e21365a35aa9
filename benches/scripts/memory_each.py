"""Measures the memory that one more client stream or pooled remote session takes. Prints a Markdown table.

    benches/run memory

It needs Linux, Python 3.11 and 16,000 descriptors. Each row has a proxy of its own, whose anonymous memory is read
once it has settled. The kernel's memory for the sockets is not included.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass

from load import usage
from load.backends import HttpBackend
from load.client import Caller, Connection
from measuring import call_all, settle, temporary_rig
from rig import Proxy

# The first few are not counted, since they also pay for what is set up only once.
UNCOUNTED = 200
COUNTED = 2000
TOTAL = UNCOUNTED + COUNTED


async def open_legacy_stream(proxy: Proxy, held: ExitStack, _number: int) -> None:
    stream = held.enter_context(await Connection.open(proxy.port))
    caller = await Caller().initialize(stream)
    assert (await stream.begin(caller.listen())).status == 200


async def open_modern_stream(proxy: Proxy, held: ExitStack, _number: int) -> None:
    stream = held.enter_context(await Connection.open(proxy.port))
    assert (await stream.begin(Caller().listen())).status == 200


async def open_session(proxy: Proxy, _held: ExitStack, number: int) -> None:
    # The default thread has the session that listed the server, which would otherwise be one too many.
    caller = Caller(thread=f"t{number}" if number else "default")
    with await Connection.open(proxy.port) as connection:
        await call_all([connection], iter([caller.call("s__tool0", {"nonce": "small"})]))


@dataclass
class Row:
    name: str
    open_one: Callable[[Proxy, ExitStack, int], Awaitable[None]]
    # This metric shows that all are still open.
    gauge: str


ROWS = [
    Row("A legacy client's GET stream", open_legacy_stream, "requests_in_flight"),
    Row("A modern client's `subscriptions/listen`", open_modern_stream, "requests_in_flight"),
    Row("A pooled session with a legacy HTTP server", open_session, "sessions"),
]


async def kib_each(row: Row, proxy: Proxy, held: ExitStack) -> float:
    async def memory_after(numbers: range) -> int:
        for number in numbers:
            await row.open_one(proxy, held, number)
        await settle()
        return usage.memory(proxy)

    before = await memory_after(range(UNCOUNTED))
    after = await memory_after(range(UNCOUNTED, TOTAL))
    assert proxy.metric(f"mcp_sidecar_{row.gauge}") == TOTAL
    return (after - before) / COUNTED / 1024


async def main() -> None:
    usage.allow_many_sockets()
    with temporary_rig() as rig, ExitStack() as held:
        servers = {"s": HttpBackend(rig, "server", "legacy").entry()}
        # The default for maxConnections needs more descriptors, and a proxy short of them lowers maxSessions.
        config = {"mcpServers": servers, "sidecar": {"maxSessions": TOTAL, "maxConnections": 2 * TOTAL}}
        proxies = [rig.proxy(config, name=f"proxy{number}") for number in range(len(ROWS))]
        sizes = await asyncio.gather(*(kib_each(row, proxy, held) for row, proxy in zip(ROWS, proxies, strict=True)))
    print("| Held open | Memory for each |\n|---|--:|")
    for row, kib in zip(ROWS, sizes, strict=True):
        print(f"| {row.name} | {kib:.1f} KiB |")


if __name__ == "__main__":
    asyncio.run(main())

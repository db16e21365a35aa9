#!/usr/bin/env -S python3 -B
"""Measures the cost of a call, and resident memory, at the usual size and at ten times it. Prints a Markdown table.

    cargo build --release
    MCP_SIDECAR_BIN=target/release/mcp-sidecar tests/e2e/growth.py

It needs Linux, Python 3.11 and 16,000 descriptors. The figure for a call is the proxy's own CPU time, and the median
of rounds that alternate between the two sizes. Calls are a legacy client's, to legacy HTTP servers.
"""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from load import usage
from load.backends import HttpBackend
from load.client import Caller, Connection
from rig import Rig

SERVERS, TOOLS_EACH, SESSIONS_EACH, STREAMS = 20, 50, 10, 500
CONNECTIONS, ROUNDS, CALLS_A_ROUND = 16, 7, 2000


class Deployment:
    """A proxy that is grown in stages, and its column of the table."""

    def __init__(self, rig: Rig, connections: ExitStack, scale: int) -> None:
        backend = HttpBackend(rig, f"server{scale}", "legacy", f"--tools={TOOLS_EACH}")
        self.servers = {f"s{number}": backend.entry() for number in range(SERVERS * scale)}
        self.sessions, self.streams = len(self.servers) * SESSIONS_EACH, STREAMS * scale
        self.connections = connections
        self.column = {
            "Servers": f"{len(self.servers):,}",
            "Tools": f"{len(self.servers) * TOOLS_EACH:,}",
            "Pooled HTTP sessions": f"{self.sessions:,}",
            "Open client streams": f"{self.streams:,}",
        }
        self.proxy, self.resident = rig.proxy({"mcpServers": {}}, name=f"empty{scale}"), 0
        self.note_memory("Memory with no servers")
        self.proxy.process.terminate()
        # The default for maxConnections needs more descriptors, and a proxy short of them lowers maxSessions.
        max_connections = self.streams + 2 * CONNECTIONS
        settings = {"maxSessions": self.sessions, "maxConnections": max_connections, "discoveryWait": "60s"}
        self.proxy = rig.proxy({"mcpServers": self.servers, "sidecar": settings}, name=f"proxy{scale}")

    async def grow(self) -> None:
        self.callers = [await self.connect() for _ in range(CONNECTIONS)]
        client = await Caller().initialize(self.callers[0])
        listed = (await self.callers[0].ask(client.rpc("tools/list", {}))).reply["result"]["tools"]
        assert len(listed) == len(self.servers) * TOOLS_EACH
        self.note_memory("Added by servers and tools")

        # Each server's first session is the one that listed it.
        threads = ["default", *(f"t{number}" for number in range(1, SESSIONS_EACH))]
        self.spread = [
            replace(client, thread=thread).call(f"{server}__tool{tool}", {"nonce": "small"})
            for tool, thread in enumerate(threads)
            for server in self.servers
        ]
        await self.call(iter(self.spread))
        assert self.proxy.metric("mcp_sidecar_sessions") == self.sessions
        self.note_memory("Added by sessions")

        for number in range(self.streams):
            stream = await self.connect()
            caller = await Caller().initialize(stream) if number % 2 else Caller()
            assert (await stream.begin(caller.listen())).status == 200
        assert self.proxy.metric("mcp_sidecar_requests_in_flight") == self.streams
        self.note_memory("Added by streams, half of each era")

    async def connect(self) -> Connection:
        return self.connections.enter_context(await Connection.open(self.proxy.port))

    def note_memory(self, row: str) -> None:
        before, self.resident = self.resident, usage.memory(self.proxy, "VmRSS")
        self.column[row] = f"{(self.resident - before) / usage.MIB:.1f} MiB"

    async def call(self, requests: Iterator[bytes]) -> None:
        async def work(connection: Connection) -> None:
            for request in requests:
                response = await connection.ask(request)
                assert response.text == "small", response

        await asyncio.gather(*map(work, self.callers))

    async def microseconds_a_call(self, is_spread: bool) -> float:
        before = usage.cpu_nanoseconds(self.proxy)
        await self.call(islice(cycle(self.spread if is_spread else self.spread[:1]), CALLS_A_ROUND))
        return (usage.cpu_nanoseconds(self.proxy) - before) / CALLS_A_ROUND / 1000


async def measure(sizes: list[Deployment]) -> None:
    for size in sizes:
        await size.grow()
    for row, is_spread in [("CPU a call, on one session", False), ("CPU a call, over all sessions", True)]:
        rounds = [[await size.microseconds_a_call(is_spread) for size in sizes] for _ in range(ROUNDS)]
        for size, costs in zip(sizes, zip(*rounds, strict=True), strict=True):
            size.column[row] = f"{median(costs):.0f} µs"
    for size in sizes:
        size.resident = 0
        size.note_memory("Memory in all, after the calls")


async def main() -> None:
    usage.allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder, closing(Rig(Path(folder))) as rig, ExitStack() as connections:
        usual, tenfold = (Deployment(rig, connections, scale) for scale in (1, 10))
        await measure([usual, tenfold])
    print("| | Usual | Ten times |\n|---|--:|--:|")
    for row in usual.column:
        print(f"| {row} | {usual.column[row]} | {tenfold.column[row]} |")


if __name__ == "__main__":
    asyncio.run(main())

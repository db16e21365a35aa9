"""Measures a call and a change with 20 added profiles and with 2,000, all in use. Prints a Markdown table.

    cargo build --release
    MCP_SIDECAR_BIN=target/release/mcp-sidecar benches/scripts/run many_profiles

It needs Linux and Python 3.11. Each figure is the proxy's own CPU time, and the median of rounds that alternate
between the two sizes. Each profile has one HTTP server of its own, with ten tools.
"""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing
from itertools import count
from pathlib import Path
from statistics import median

from load import usage
from load.backends import HttpBackend
from load.client import Caller, Connection
from rig import Rig

SIZES, ROUNDS, CALLS_A_ROUND, CHANGES_A_ROUND = (20, 2000), 7, 2000, 50


class Deployment:
    def __init__(self, rig: Rig, size: int) -> None:
        self.size, self.serial = size, count()
        self.entry = HttpBackend(rig, f"server{size}", "modern", "--tools=10").entry()
        self.proxy = rig.proxy({"mcpServers": {}}, name=f"proxy{size}")

    def put(self, profile: int, version: int) -> None:
        server = {**self.entry, "headers": {"X-Version": str(version)}}
        self.proxy.admin("PUT", f"/profiles/p{profile}", {"mcpServers": {"s": server}})

    async def call(self, connection: Connection, profile: int, times: int) -> None:
        request = Caller().call("s__tool0", {"nonce": "small"}).replace(b"/mcp ", b"/mcp/p%d " % profile, 1)
        for _ in range(times):
            response = await connection.ask(request)
            assert response.text == "small", response

    async def fill(self) -> None:
        with await Connection.open(self.proxy.port) as connection:
            for profile in range(self.size):
                self.put(profile, 0)
                await self.call(connection, profile, 1)

    async def calls(self) -> int:
        with await Connection.open(self.proxy.port) as connection:
            await self.call(connection, 0, CALLS_A_ROUND)
        return CALLS_A_ROUND

    async def changes(self) -> int:
        for _ in range(CHANGES_A_ROUND):
            self.put(1, next(self.serial))
        return CHANGES_A_ROUND

    async def microseconds(self, work: Callable[["Deployment"], Awaitable[int]]) -> float:
        before = usage.cpu_nanoseconds(self.proxy)
        times = await work(self)
        return (usage.cpu_nanoseconds(self.proxy) - before) / times / 1000


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder, closing(Rig(Path(folder))) as rig:
        deployments = [Deployment(rig, size) for size in SIZES]
        for deployment in deployments:
            await deployment.fill()
        print(f"| Profiles | {SIZES[0]:,} | {SIZES[1]:,} |\n|---|--:|--:|")
        for row, work in [("CPU for a call", Deployment.calls), ("CPU for a change", Deployment.changes)]:
            rounds = [[await deployment.microseconds(work) for deployment in deployments] for _ in range(ROUNDS)]
            print(f"| {row} |", *(f"{median(costs):.0f} µs |" for costs in zip(*rounds, strict=True)))
        sizes = [usage.memory(deployment.proxy, "VmRSS") / usage.MIB for deployment in deployments]
        print("| Memory |", *(f"{size:.0f} MiB |" for size in sizes))


if __name__ == "__main__":
    asyncio.run(main())

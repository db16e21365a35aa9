"""Measures the cost of a call, and resident memory, at the usual size and at ten times it. Prints a Markdown table.

    cargo build --release
    MCP_SIDECAR_BIN=target/release/mcp-sidecar benches/scripts/run growth

It needs Linux, Python 3.11 and 16,000 descriptors. The figure for a call is the proxy's own CPU time, and the median
of rounds that alternate between the two sizes. Calls are a legacy client's, to legacy HTTP servers.

The deployment is made of groups: one at the usual size, and ten at the larger. A group has 20 servers, half of them
templates, and 9 tenants who use them. Each tenant has a key and a profile of its own.
"""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median
from typing import Any

from load import usage
from load.backends import HttpBackend
from load.client import Caller, Connection
from measuring import ROUNDS, call_all, microseconds_a_call, settle, temporary_rig
from rig import Rig

SERVERS_A_GROUP = 20
TENANTS_A_GROUP = 9
STREAMS_A_GROUP = 500
TOOLS_EACH = 50
CONNECTIONS = 16
CALLS_A_ROUND = 2000
# The proxy keeps each caller's merged list for this long.
CACHE_SECONDS = 60
# The allocator keeps some of what the busiest moment took.
MEMORY_SLACK = 16 * usage.MIB
# This key has no tenant, and lists the tools of every group.
OPERATOR_KEY = "the-key-of-the-operator-0123456789"
TEMPLATE = {"headers": {"X-User": "${caller:user}"}}


@dataclass
class Tenant:
    name: str
    servers: list[str]

    @property
    def caller(self) -> Caller:
        key = f"the-key-of-{self.name}-0123456789abcdef"
        return Caller(user=f"user-of-{self.name}", thread="work", credential=key, profile=self.name)


class Deployment:
    """A proxy that is grown in stages, and its column of the table."""

    def __init__(self, rig: Rig, groups: int) -> None:
        entry = HttpBackend(rig, f"server{groups}", "legacy", f"--tools={TOOLS_EACH}").entry()
        self.servers: dict[str, Any] = {}
        self.tenants: list[Tenant] = []
        for group in range(groups):
            self.add_group(group, entry)
        # Each server has a session for each of its tenants, and the one that listed it for the operator.
        self.sessions = len(self.servers) * (TENANTS_A_GROUP + 1)
        self.streams = STREAMS_A_GROUP * groups
        self.connections = ExitStack()
        self.column = {
            "Servers, half of them templates": f"{len(self.servers):,}",
            "Tools": f"{len(self.servers) * TOOLS_EACH:,}",
            "Tenants, each with a profile": f"{len(self.tenants):,}",
            "Pooled HTTP sessions": f"{self.sessions:,}",
            "Open client streams": f"{self.streams:,}",
        }
        empty = rig.proxy({"mcpServers": {}}, name=f"empty{groups}")
        self.column["Memory with no servers"] = in_mib(usage.memory(empty, "VmRSS"))
        # Growth leaves out the executable's pages, which the kernel drops and reads again as it likes.
        self.resident = usage.memory(empty)
        empty.process.terminate()
        self.proxy = rig.proxy({"mcpServers": self.servers, "sidecar": self.settings()}, name=f"proxy{groups}")

    def add_group(self, group: int, entry: dict[str, Any]) -> None:
        names = [f"g{group}s{number}" for number in range(SERVERS_A_GROUP)]
        for name, variant in zip(names, cycle([entry | TEMPLATE, entry])):
            self.servers[name] = variant
        self.tenants += [Tenant(f"g{group}t{number}", names) for number in range(TENANTS_A_GROUP)]

    def settings(self) -> dict[str, Any]:
        keys = [{"key": tenant.caller.credential, "tenant": tenant.name} for tenant in self.tenants]
        return {
            "auth": {"keys": [{"key": OPERATOR_KEY}, *keys]},
            "profiles": {tenant.name: {"tenant": tenant.name, "servers": tenant.servers} for tenant in self.tenants},
            "maxSessions": self.sessions,
            # The default needs more descriptors, and a proxy short of them lowers maxSessions.
            "maxConnections": self.streams + 2 * CONNECTIONS,
            "discoveryWait": "60s",
        }

    async def grow(self) -> None:
        self.callers = [await self.connect() for _ in range(CONNECTIONS)]
        await self.list_tools()
        await self.note_growth("Added by servers and tools")
        await self.use_profiles()
        await self.note_growth("Added by the profiles' tables of tools", len(self.tenants))
        self.resident_unused = self.resident
        await self.open_sessions()
        await self.note_growth("Added by sessions", self.sessions - len(self.servers) - len(self.tenants))
        await self.open_streams()
        await self.note_growth("Added by streams, half of each era", self.streams)

    async def list_tools(self) -> None:
        operator = await Caller(credential=OPERATOR_KEY).initialize(self.callers[0])
        response = await self.callers[0].ask(operator.rpc("tools/list", {}))
        assert len(response.reply["result"]["tools"]) == len(self.servers) * TOOLS_EACH

    async def use_profiles(self) -> None:
        """A profile's table is built by its first call, and then stays. The server called is no template."""
        for tenant in self.tenants:
            caller = await tenant.caller.initialize(self.callers[0])
            await call_all(self.callers, iter([caller.call(f"{tenant.servers[1]}__tool0", {"nonce": "small"})]))

    async def open_sessions(self) -> None:
        # There is one call for each session of a tenant.
        self.calls: list[bytes] = []
        for tenant in self.tenants:
            caller = await tenant.caller.initialize(self.callers[0])
            self.calls += [caller.call(f"{server}__tool0", {"nonce": "small"}) for server in tenant.servers]
        await call_all(self.callers, iter(self.calls))
        assert self.proxy.metric("mcp_sidecar_sessions") == self.sessions

    async def open_streams(self) -> None:
        for number, tenant in zip(range(self.streams), cycle(self.tenants)):
            stream = await self.connect()
            caller = await tenant.caller.initialize(stream) if number % 2 else tenant.caller
            assert (await stream.begin(caller.listen())).status == 200
        assert self.proxy.metric("mcp_sidecar_requests_in_flight") == self.streams

    async def shrink(self) -> None:
        self.column["Memory in all, after the calls"] = in_mib(usage.memory(self.proxy, "VmRSS"))
        self.connections.close()
        self.proxy.admin("DELETE", "/sessions")
        await asyncio.sleep(CACHE_SECONDS)
        await settle()
        self.left = usage.memory(self.proxy) - self.resident_unused
        self.column["Left of sessions and streams, a minute after they close"] = in_mib(self.left)

    async def connect(self) -> Connection:
        return self.connections.enter_context(await Connection.open(self.proxy.port))

    async def note_growth(self, row: str, count: int | None = None) -> None:
        await settle()
        resident = usage.memory(self.proxy)
        added = resident - self.resident
        self.resident = resident
        self.column[row] = in_mib(added)
        if count:
            self.column[row] += f", {added / count / 1024:.1f} KiB each"

    async def microseconds_a_call(self, is_spread: bool) -> float:
        calls = self.calls if is_spread else self.calls[:1]
        requests = list(islice(cycle(calls), CALLS_A_ROUND))
        return await microseconds_a_call([self.proxy], self.callers, requests)


def in_mib(size: int) -> str:
    return f"{size / usage.MIB:.1f} MiB"


async def measure(sizes: list[Deployment]) -> None:
    await asyncio.gather(*(size.grow() for size in sizes))
    for row, is_spread in [("CPU a call, on one session", False), ("CPU a call, over all sessions", True)]:
        rounds = [[await size.microseconds_a_call(is_spread) for size in sizes] for _ in range(ROUNDS)]
        for size, costs in zip(sizes, zip(*rounds, strict=True), strict=True):
            size.column[row] = f"{median(costs):.0f} µs"
    await asyncio.gather(*(size.shrink() for size in sizes))


async def main() -> None:
    usage.allow_many_sockets()
    with temporary_rig() as rig:
        usual = Deployment(rig, groups=1)
        tenfold = Deployment(rig, groups=10)
        await measure([usual, tenfold])
    print("| | Usual | Ten times |\n|---|--:|--:|")
    for row in usual.column:
        print(f"| {row} | {usual.column[row]} | {tenfold.column[row]} |")
    assert max(usual.left, tenfold.left) <= MEMORY_SLACK, "the memory has not come back"


if __name__ == "__main__":
    asyncio.run(main())

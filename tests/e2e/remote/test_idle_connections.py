"""Calls that are made just as a server gives up an idle connection, across a link with a round trip of 50 ms.

The servers that wait 2 s and 5 s are tried by default. Those that wait 60 s need at least:

    SOAK_SECONDS=360 tests/e2e/run -s remote/test_idle_connections.py
"""

import asyncio
import os
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import cycle, product
from typing import Literal, get_args

import pytest

from load.client import Caller, Connection
from remote.delaying_relay import delaying_relay
from rig import Rig
from servers.closing_server import ClosingServer, Ending

SECONDS = max(float(os.environ.get("SOAK_SECONDS", 0)), 30)
# When a call is made, in ms from the moment at which the server gives up. The first six span the range by themselves.
OFFSETS = [-12, 12, -36, 36, -60, 60, 0, -24, 24, -48, 48]
LIMITS = [limit for limit in (2, 5, 60) if 6 * limit <= SECONDS]
# Two calls at once take two connections, and leave them with edges that are further apart than the offsets reach.
PAIR = [0.0, 0.15]
OWN_FOR_EACH_CALL = 20

# The connection at whose edge calls are made. A `quiet` lane leaves the proxy alone for long enough to reach its bound.
Aim = Literal["longest-idle", "last-used", "quiet"]


@dataclass
class Lane:
    """One server and its caller. The proxy learns about each server apart."""

    server: ClosingServer
    aim: Aim
    calls: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    # What the proxy did by itself in each pause between calls.
    own_connections: list[int] = field(default_factory=list)
    own_probes: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        header = "stated" if self.server.states_limit else "unstated"
        return f"{self.server.limit}s-{self.server.ending}-{header}-{self.aim}"

    async def run(self, port: int) -> None:
        end = time.monotonic() + SECONDS
        durations = [0.0] if self.aim == "quiet" else PAIR
        await self.call(port, durations, "first")
        for offset in cycle(OFFSETS):
            if self.faults or time.monotonic() >= end:
                break
            moment = end if self.aim == "quiet" else self.edge() + offset / 1000
            await self.pause(moment, OWN_FOR_EACH_CALL * len(durations))
            await self.call(port, durations, f"at {offset:+} ms")
        if not self.faults and self.server.runs != Counter(self.calls):
            self.faults.append(f"the calls {self.calls} ran as {self.server.runs}")

    def edge(self) -> float:
        now = time.monotonic()
        edges = [since + self.server.limit for since in self.server.idle_since.values()]
        ahead = [edge for edge in edges if edge > now + max(OFFSETS) / 1000] or [now + self.server.limit]
        return min(ahead) if self.aim == "longest-idle" else max(ahead)

    async def pause(self, moment: float, bound: int) -> None:
        connections, probes = self.server.connections, self.server.probes
        await asyncio.sleep(moment - time.monotonic())
        connections, probes = self.server.connections - connections, self.server.probes - probes
        self.own_connections.append(connections)
        self.own_probes.append(probes)
        if max(connections, probes) > bound:
            self.faults.append(f"{connections} connections and {probes} probes in one pause, for a bound of {bound}")

    async def call(self, port: int, durations: list[float], when: str) -> None:
        async def one(seconds: float) -> None:
            self.calls.append(id := str(len(self.calls)))
            with await Connection.open(port) as connection:
                response = await connection.ask(Caller().call(f"{self.name}__record", {"id": id, "seconds": seconds}))
            # A notice would be a second block, and would mean that the session went with a connection.
            if response.text != "Recorded" or len(response.reply["result"]["content"]) > 1:
                self.faults.append(f"call {id}, {when}: {response.reply.get('result', response.reply)}")

        await asyncio.gather(*map(one, durations))


async def run_all(rig: Rig, lanes: list[Lane]) -> None:
    async with AsyncExitStack() as stack:
        servers = {}
        for lane in lanes:
            port = await stack.enter_async_context(lane.server.listening())
            port = await stack.enter_async_context(delaying_relay(port))
            servers[lane.name] = {"url": f"http://127.0.0.1:{port}/mcp", "protocol": "legacy", "callTimeout": "10s"}
        proxy = await asyncio.to_thread(rig.proxy, {"mcpServers": servers})
        # It must end while the servers can still answer it.
        stack.push_async_callback(asyncio.to_thread, rig.close)

        async def run_after(lane: Lane, seconds: float) -> None:
            await asyncio.sleep(seconds)
            await lane.run(proxy.port)

        # Lanes that all called at once would delay each other past the edge.
        await asyncio.gather(*(run_after(lane, place / len(lanes)) for place, lane in enumerate(lanes)))


# On a busy machine the calls would miss the moment that they aim at.
@pytest.mark.alone
def test_no_call_is_lost_to_an_idle_connection_and_the_proxy_opens_few_by_itself(rig: Rig) -> None:
    variants = product(LIMITS, get_args(Ending), (False, True), get_args(Aim))
    lanes = [Lane(ClosingServer(limit, ending, states_limit), aim) for limit, ending, states_limit, aim in variants]

    asyncio.run(run_all(rig, lanes))

    for lane in lanes:
        print(f"{lane.name}: {len(lane.calls)} calls, connections {lane.own_connections}, probes {lane.own_probes}")
    faults = [f"{lane.name}: {fault}" for lane in lanes for fault in lane.faults]
    assert not faults, "\n".join(faults)
    assert not [lane.name for lane in lanes if lane.aim == "quiet" and not any(lane.own_connections)], "none kept warm"

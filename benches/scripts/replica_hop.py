"""Measures a call that one replica passes to another, against one that lands at its home. Prints a Markdown table.

    benches/run replicas

It needs Linux, PostgreSQL and Python 3.11. Each figure is the replicas' own CPU time, and the median of rounds that
alternate between the two ways. Calls are a legacy client's, to a stdio server.
"""

import asyncio
from contextlib import ExitStack
from statistics import median

from load.backends import stdio_entry
from load.client import Caller, Connection
from measuring import ROUNDS, call_all, microseconds_a_call, temporary_rig
from rig import Proxy, until
from rig.postgres import running_postgres

CALLS_A_ROUND = 1000
HOPS = "mcp_sidecar_hops_total"


async def compare(home: Proxy, other: Proxy, width: int) -> None:
    """Prints the row for so many connections."""
    with ExitStack() as stack:
        to_home = [stack.enter_context(await Connection.open(home.port)) for _ in range(width)]
        to_other = [stack.enter_context(await Connection.open(other.port)) for _ in range(width)]
        # A user's home is the replica that her first request lands on.
        caller = await Caller(f"user{width}").initialize(to_home[0])
        requests = [caller.call("s__tool0", {"nonce": "small"}, id=number) for number in range(CALLS_A_ROUND)]
        # The first calls start the server, and open the connections between the replicas.
        await call_all(to_home, iter(requests))
        await call_all(to_other, iter(requests))

        hops_before = other.metric(HOPS)
        local_costs, passed_costs = [], []
        for _ in range(ROUNDS):
            local_costs.append(await microseconds_a_call([home], to_home, requests))
            passed_costs.append(await microseconds_a_call([home, other], to_other, requests))
        assert other.metric(HOPS) - hops_before == ROUNDS * CALLS_A_ROUND
        assert home.metric(HOPS) == 0

    local = median(local_costs)
    passed = median(passed_costs)
    print(f"| {width} | {local:.0f} µs | {passed:.0f} µs | {passed / local:.2f} |")


async def main() -> None:
    with temporary_rig() as rig, running_postgres(rig) as database:
        settings = {"store": database.url, "stateName": "bench"}
        config = {"mcpServers": {"s": stdio_entry("s", "legacy")}, "sidecar": settings}
        home = rig.proxy(config, name="home")
        other = rig.proxy(config, name="other")
        until(lambda: home.metric("mcp_sidecar_store_up") and other.metric("mcp_sidecar_store_up"), "the store")

        print("| Connections | CPU for a local call | For a passed one, of both replicas | Ratio |\n|--:|--:|--:|--:|")
        for width in (1, 16):
            await compare(home, other, width)


if __name__ == "__main__":
    asyncio.run(main())

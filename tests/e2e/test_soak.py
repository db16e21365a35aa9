"""Two soaks. In the first, calls with side effects come from many scopes and both eras, while everything that can go
wrong does. In the second, a well-behaved user shares the proxy with a hostile neighbour.

The short forms run by default. The long ones:

    SOAK_SECONDS=600 SOAK_CALLS=100000 tests/e2e/run -s test_soak.py

SOAK_SEED picks the first's calls and faults (their timing is the machine's). SOAK_WORKERS sets the proxy's `workers`.
"""

import asyncio
import os
import time
from random import Random
from threading import Event

from load import usage
from load.client import Connection
from rig import Proxy, Rig, http, until
from soak import audit, faults, hostile
from soak.stage import Stage
from soak.traffic import Client, Record
from soak.well_behaved import WellBehavedUser

SECONDS = float(os.environ.get("SOAK_SECONDS", 12))
CALLS = int(os.environ.get("SOAK_CALLS", 2000))
SEED = int(os.environ.get("SOAK_SEED", 1))
WORKERS = int(os.environ.get("SOAK_WORKERS", 1))
CLIENTS = 32
# The allocator keeps some of what the busiest moment took.
MEMORY_SLACK = 16 * usage.MIB

MUST_HAPPEN = {
    *(f"fault {fault.__name__}" for lane in faults.LANES for fault in lane),
    *(f"{era} {habit}" for era in ("legacy", "modern") for habit in ("plain", "hang_up", "retry", "race", "resume")),
    *(f"reply {outcome}" for outcome in ("ok", "tool_error", "rpc_error", "cancelled", "disabled")),
    "MCP_TOOL_TIMEOUT unknown",
    "MCP_CONNECTION_CLOSED unknown",
    "MCP_SERVER_UNAVAILABLE not_sent",
    "MCP_OVERLOADED not_sent",
    "progress",
}


async def soak(stage: Stage, record: Record) -> None:
    """Goes on past its time until all has happened that must, so a slow machine makes it longer and no weaker."""
    stop, seeds = Event(), Random(SEED)
    async with asyncio.TaskGroup() as group:
        for number in range(CLIENTS):
            group.create_task(Client(number, stage.proxy.port, Random(seeds.random()), record).run(stop))
        for lane in faults.LANES:
            group.create_task(
                asyncio.to_thread(faults.inflict, lane, stage, Random(seeds.random()), record.events, stop)
            )
        try:
            await asyncio.sleep(SECONDS)
            deadline = time.monotonic() + max(SECONDS, 60)
            while (missing := MUST_HAPPEN - set(record.events)) or len(record.calls) < CALLS:
                assert time.monotonic() < deadline, f"{len(record.calls)} calls, and none of {missing}"
                await asyncio.sleep(0.1)
        finally:
            stop.set()


def test_soak(rig: Rig) -> None:
    stage, record = Stage(rig, WORKERS), Record()
    proxy = stage.proxy
    began, memory_before = usage.at_rest(proxy), usage.memory(proxy)

    asyncio.run(soak(stage, record))
    until(lambda: proxy.metric("mcp_sidecar_calls_in_flight") == 0, "abandoned calls to end")
    stage.await_rest()
    ended, memory_after = usage.back_to(began, proxy), usage.memory(proxy)

    ran = audit.check_journal(stage, record)
    print(f"\nseed {SEED}, workers {WORKERS}: {len(record.calls)} calls, of which {ran} ran")
    print(*(f"{count:9} {event}" for event, count in sorted(record.events.items())), sep="\n")
    print(f"before: {began}, {memory_before / usage.MIB:.1f} MiB\nafter:  {ended}, {memory_after / usage.MIB:.1f} MiB")
    assert ended == began
    assert memory_after <= memory_before + MEMORY_SLACK
    assert "panicked" not in (rig.folder / "proxy.log").read_text()
    audit.check_metrics(stage, record)
    stage.await_service()


async def live_beside(neighbour: hostile.Neighbour, proxy: Proxy) -> WellBehavedUser:
    """Goes on past its time until each abuse has had its effect."""

    async def work() -> None:
        await user.work()
        # One reading may hold both a process and its successor. Those in two readings were there at the same time.
        processes = set(usage.children(proxy)) & set(usage.children(proxy))
        assert len(processes) <= hostile.MAX_SESSIONS + 4, "too many processes are still ending"
        assert (await asyncio.to_thread(http, "GET", f"{proxy.ops}/readyz"))[0] == 200

    with await Connection.open(proxy.port) as connection:
        user = WellBehavedUser(connection)
        await user.open_thread()
        await user.open_thread()
        await user.work()
        async with asyncio.TaskGroup() as group:
            abuse = group.create_task(neighbour.run())
            end = time.monotonic() + SECONDS
            while (missing := neighbour.without_effect()) or time.monotonic() < end:
                assert time.monotonic() < end + 120, f"{missing} had no effect"
                await work()
            # With the pool full and the neighbour's new threads waiting for room, she opens some of her own.
            # While all the neighbour's sessions are busy, an idle one of her own would give way, so she has none.
            for _ in range(2):
                while not await asyncio.to_thread(proxy.metric, "mcp_sidecar_queue_length", server="own"):
                    assert time.monotonic() < end + 120, "nobody waited for a session"
                async with user.busy(proxy.port):
                    await user.open_thread()
                await work()
            abuse.cancel()
    return user


def test_a_hostile_neighbour_costs_another_user_no_call_and_no_session(rig: Rig) -> None:
    proxy = hostile.start_proxy(rig, WORKERS)
    neighbour = hostile.Neighbour(proxy)

    user = asyncio.run(live_beside(neighbour, proxy))

    print(f"\nworkers {WORKERS}: the well-behaved user made {user.calls} calls")
    print(*(f"{count:9} {abuse}" for abuse, count in sorted(neighbour.effects.items())), sep="\n")
    assert proxy.metric("mcp_sidecar_evictions_total", reason="capacity") > 0
    assert proxy.metric("mcp_sidecar_queue_wait_seconds_count", server="shared") > 0
    gauges = ["calls_in_flight", "requests_in_flight", "bytes_in_flight", "queue_length"]
    until(lambda: not any(proxy.metric(f"mcp_sidecar_{gauge}") for gauge in gauges), "all room to be given back")
    assert "panicked" not in (rig.folder / "proxy.log").read_text()

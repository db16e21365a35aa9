"""Four soaks. In the first, calls with side effects come from many scopes and both eras, while everything that can go
wrong does. In the second, a well-behaved user shares the proxy with a hostile neighbour. In the third, three
replicas behind nginx are killed, added and rolled, and their PostgreSQL restarts. In the fourth, those replicas
are frozen past their leases while an operator makes changes and rotates the state key. In the first and the third,
some callers keep a count in their session, which must never restart without their being told.

The short forms run by default. The long ones:

    SOAK_SECONDS=600 SOAK_CALLS=100000 tests/e2e/run -s soak/test_soak.py

SOAK_SEED picks the calls and faults of all but the second (their timing is the machine's). SOAK_WORKERS sets the
proxy's `workers`.
"""

import asyncio
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from random import Random
from threading import Event

import pytest

from load import usage
from load.client import Connection
from rig import Proxy, Rig, http, until
from rig.postgres import running_postgres
from soak import audit, faults, fleet, freezing, hostile, resets
from soak.counting import CountingCaller, gather_callers
from soak.fleet import Fleet
from soak.roaming import RoamingClient
from soak.stage import BLOCKING, SERVERS, Stage
from soak.traffic import RESET, Client, Record
from soak.well_behaved import WellBehavedUser

SECONDS = float(os.environ.get("SOAK_SECONDS", 12))
FLEET_SECONDS = float(os.environ.get("SOAK_SECONDS", 32))
CALLS = int(os.environ.get("SOAK_CALLS", 2000))
SEED = int(os.environ.get("SOAK_SEED", 1))
WORKERS = int(os.environ.get("SOAK_WORKERS", 1))
CLIENTS = 32
FLEET_CLIENTS = 16
# So many callers keep a count on each of these servers.
COUNTERS = {"stdio-legacy": 2, "stdio-modern": 2, "http-legacy": 12, "http-refusing": 2}
FLEET_COUNTERS = {"stdio-legacy": 4, "http-legacy": 4}
# So many calls meet rolling restarts alone, before the other faults begin.
ROLLING_CALLS = 500
# The allocator keeps some of what the busiest moment took, and the proxy remembers which sessions callers have used.
MEMORY_SLACK = 32 * usage.MIB

MUST_HAPPEN = {
    *(f"fault {fault.__name__}" for lane in faults.LANES for fault in lane),
    *(f"{era} {habit}" for era in ("legacy", "modern") for habit in ("plain", "hang_up", "retry", "race", "resume")),
    *(f"reply {outcome}" for outcome in ("ok", "tool_error", "rpc_error", "cancelled", "disabled")),
    "MCP_TOOL_TIMEOUT unknown",
    "MCP_CONNECTION_CLOSED unknown",
    "MCP_SERVER_UNAVAILABLE not_sent",
    "MCP_OVERLOADED not_sent",
    "notice for a count on stdio-legacy",
    "notice for a count on http-legacy",
    "refusal for a count on http-legacy",
    "refusal for a count on http-refusing",
    "counts closed by API",
    "the stateless pool grew",
    "progress",
}
MUST_HAPPEN_TO_FLEET = {
    *(f"fault {fault.__name__}" for lane, _ in fleet.LANES for fault in lane),
    *(
        f"{era} {naming} {habit}"
        for era in ("legacy", "modern")
        for naming in ("header", "_meta")
        for habit in ("plain", "retry", "race", "resume", "recall")
    ),
    "keyed reply ok",
    "unkeyed reply ok",
    # These come of a dead home, and the second of a database that is down, too.
    "unkeyed MCP_SERVER_UNAVAILABLE not_sent",
    "keyed MCP_SERVER_UNAVAILABLE unknown",
    "keyed MCP_CONNECTION_CLOSED unknown",
    "retries that got a result after a failure",
    *(f"notice for a count on {server}" for server in FLEET_COUNTERS),
    "progress",
}


async def await_coverage(record: Record, seconds: float, must_happen: set[str]) -> None:
    """Goes on past its time until all has happened that must, so a slow machine makes a soak longer and no weaker."""
    await asyncio.sleep(seconds)
    deadline = time.monotonic() + max(seconds, 60)
    while (missing := must_happen - set(+record.events)) or len(record.calls) < CALLS:
        assert time.monotonic() < deadline, f"{len(record.calls)} calls, and none of {missing}"
        await asyncio.sleep(0.1)


def print_events(record: Record) -> None:
    print(*(f"{count:9} {event}" for event, count in sorted(record.events.items())), sep="\n")


def print_restarts(restarts: Counter[str]) -> None:
    print(f"{restarts.total()} counts restarted, after: {dict(restarts.most_common())}")


async def watch_pool(proxy: Proxy, record: Record, stop: Event) -> None:
    while not stop.is_set():
        if len(await asyncio.to_thread(proxy.admin, "GET", f"/sessions?server={BLOCKING}")) > 1:
            record.events["the stateless pool grew"] += 1
            return
        await asyncio.sleep(0.2)


async def soak(stage: Stage, record: Record) -> list[CountingCaller]:
    stop, seeds = Event(), Random(SEED)
    counters = await gather_callers(COUNTERS, SERVERS, stage.proxy.port, seeds, record)
    async with asyncio.TaskGroup() as group:
        group.create_task(watch_pool(stage.proxy, record, stop))
        for counter in counters:
            group.create_task(counter.run(stop, stage.proxy))
        for number in range(CLIENTS):
            group.create_task(Client(number, stage.proxy.port, Random(seeds.random()), record).run(stop))
        for lane in faults.LANES:
            group.create_task(
                asyncio.to_thread(faults.inflict, lane, stage, Random(seeds.random()), record.events, stop)
            )
        try:
            await await_coverage(record, SECONDS, MUST_HAPPEN)
        finally:
            stop.set()
    return counters


# Its timeouts are so short that a busy machine refuses the calls that it needs to see through.
@pytest.mark.alone
def test_soak(rig: Rig) -> None:
    stage, record = Stage(rig, WORKERS), Record()
    proxy = stage.proxy
    began, memory_before = usage.at_rest(proxy), usage.memory(proxy)

    counters = asyncio.run(soak(stage, record))
    until(lambda: proxy.metric("mcp_sidecar_calls_in_flight") == 0, "abandoned calls to end")
    stage.await_rest()
    ended, memory_after = usage.back_to(began, proxy), usage.memory(proxy)

    ran = audit.check_journal(stage.journal, SERVERS, record).total()
    print(f"\nseed {SEED}, workers {WORKERS}: {len(record.calls)} calls, of which {ran} ran")
    print_events(record)
    print_restarts(resets.check_counts(stage.journal, counters))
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
    until(lambda: not proxy.metric("mcp_sidecar_client_connections"), "the proxy to notice that she has hung up")
    asyncio.run(neighbour.collect_abandoned_results())
    gauges = ["calls_in_flight", "requests_in_flight", "bytes_in_flight", "queue_length"]
    until(
        lambda: not any(proxy.metric(f"mcp_sidecar_{gauge}") for gauge in gauges),
        "all room to be given back",
        usage.LETTING_GO_SECONDS,
    )
    assert "panicked" not in (rig.folder / "proxy.log").read_text()


@pytest.fixture
def replicas(rig: Rig) -> Iterator[Fleet]:
    with running_postgres(rig) as database:
        yield Fleet(rig, database, WORKERS)


@asynccontextmanager
async def roaming(
    clients: list[RoamingClient], counters: list[CountingCaller], may_overlap: bool
) -> AsyncIterator[None]:
    """The clients make calls during the block, and have finished them after it."""
    stop = Event()
    async with asyncio.TaskGroup() as group:
        for client in clients:
            group.create_task(client.run(stop, may_overlap))
        for counter in counters:
            group.create_task(counter.run(stop))
        try:
            yield
        finally:
            stop.set()


async def soak_replicas(replicas: Fleet, record: Record) -> list[CountingCaller]:
    seeds = Random(SEED)
    counters = await gather_callers(FLEET_COUNTERS, fleet.SERVERS, replicas.port, seeds, record)
    clients = [RoamingClient(number, replicas.port, Random(seeds.random()), record) for number in range(FLEET_CLIENTS)]
    # A key whose call still runs on a draining replica rightly gets `unknown` from the new home.
    async with roaming(clients, counters, may_overlap=False):
        while len(record.calls) < ROLLING_CALLS:
            await asyncio.to_thread(fleet.roll, replicas, Random())
    refused = {step.call.nonce for counter in counters for step in counter.steps if step.source == RESET}
    calls = [call for call in record.calls.values() if call.nonce not in refused]
    failed = [call for call in calls if not audit.ANSWERED.issuperset(call.outcomes)]
    assert not failed, f"a rolling restart failed calls: {record.events}"
    record.events["calls that met only rolling restarts"] = len(record.calls)

    # Faults wait for calls, so the clients go on until the last fault is over.
    async with roaming(clients, counters, may_overlap=True), asyncio.TaskGroup() as group:
        stop = Event()
        for lane, pauses in fleet.LANES:
            random = Random(seeds.random())
            group.create_task(asyncio.to_thread(faults.inflict, lane, replicas, random, record.events, stop, pauses))
        try:
            await await_coverage(record, FLEET_SECONDS, MUST_HAPPEN_TO_FLEET)
        finally:
            stop.set()

    await asyncio.to_thread(until, replicas.is_settled, "the replicas to settle")
    await asyncio.gather(*(client.await_service() for client in clients))
    return counters


def test_replicas_run_no_call_twice_whatever_is_killed(rig: Rig, replicas: Fleet) -> None:
    record = Record()

    counters = asyncio.run(soak_replicas(replicas, record))
    assert replicas.stdio_servers()
    for replica in list(replicas.replicas):
        replicas.remove(replica)
    until(lambda: not replicas.stdio_servers(), "the servers of all replicas, killed ones too, to end")

    runs = audit.check_journal(replicas.journal, fleet.SERVERS, record)
    calls = record.calls.values()
    answered = sum(not audit.ANSWERED.isdisjoint(call.outcomes) for call in calls)
    print(f"\nseed {SEED}, workers {WORKERS}: {len(calls)} calls, of which {runs.total()} ran, {answered} answered")
    print(f"{sum(len(call.outcomes) - 1 for call in calls)} retries, {replicas.started} replicas started")
    print_events(record)
    print_restarts(resets.check_counts(replicas.journal, counters, replicas.outages))
    assert answered > len(calls) / 2
    assert not [log for log in rig.folder.glob("replica-*.log") if "panicked" in log.read_text()]


@pytest.fixture
def operator(rig: Rig) -> Iterator[freezing.Operator]:
    with running_postgres(rig) as database:
        yield freezing.Operator(Fleet(rig, database, WORKERS, freezing.entries(rig)), Random(SEED), Record())


async def soak_frozen_replicas(operator: freezing.Operator) -> None:
    seeds, port = Random(SEED), operator.fleet.port
    clients = [RoamingClient(number, port, Random(seeds.random()), operator.record) for number in range(FLEET_CLIENTS)]
    end = time.monotonic() + SECONDS
    async with roaming(clients, [], may_overlap=True):
        await asyncio.to_thread(operator.rotate_key)
        while time.monotonic() < end:
            await asyncio.to_thread(operator.rotate_key)
    await asyncio.to_thread(until, operator.fleet.is_settled, "the replicas to settle")
    await asyncio.gather(*(client.await_service() for client in clients))


def test_frozen_replicas_miss_no_admin_change_and_no_key_rotation(rig: Rig, operator: freezing.Operator) -> None:
    """The database stays up, since a replica that wakes without it rightly serves with what it has."""
    replicas, record = operator.fleet, operator.record

    asyncio.run(soak_frozen_replicas(operator))
    for replica in list(replicas.replicas):
        replicas.remove(replica)
    until(lambda: not replicas.stdio_servers(), "the servers of all replicas to end")

    runs = audit.check_journal(replicas.journal, freezing.SERVERS, record)
    print(f"\nseed {SEED}, workers {WORKERS}: {len(record.calls)} calls, of which {runs.total()} ran")
    print_events(record)
    assert operator.rekey() == 0, "values were left under the previous key"
    assert not [log for log in rig.folder.glob("replica-*.log") if "panicked" in log.read_text()]

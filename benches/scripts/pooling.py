"""Measures what `stateless: true` saves and costs, with real servers. Prints Markdown tables.

    tests/e2e/install && cargo build --release
    MCP_SIDECAR_BIN=target/release/mcp-sidecar benches/scripts/run pooling [memory] [blocking] [throughput]

It needs Linux, Node, Python 3.11, 6 GiB of memory and about six minutes. Run no other Node meanwhile, since PSS
divides a page among all who share it. BENCH_CONVERSATIONS, BENCH_USERS, BENCH_POOL and BENCH_ROUNDS change the sizes.
"""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from direct import DirectSession, direct_session
from load import usage
from load.client import Caller, Connection
from measuring import ROUNDS, SCRIPTS, temporary_rig
from rig import E2E, TOOLS, Proxy

CONVERSATIONS = int(os.environ.get("BENCH_CONVERSATIONS", 200))
USERS = int(os.environ.get("BENCH_USERS", 50))
POOL_SIZE = int(os.environ.get("BENCH_POOL", 10))
WARM_UP_SECONDS, ROUND_SECONDS, BLOCKING_SECONDS = 2, 1, 10
# A pool that is not full by then is measured as it is, and the table shows its size.
GROWTH_SECONDS = 60
# A process that is still starting has yet to take its memory.
SETTLING_SECONDS = 2

MEMORY = {"command": str(E2E / "node_modules/.bin/mcp-server-memory"), "env": {"MEMORY_FILE_PATH": "/dev/null"}}
EVERYTHING = {"command": str(E2E / "node_modules/.bin/mcp-server-everything")}
PYTHON_SDK = {"command": str(TOOLS / "python/bin/python"), "args": ["-B", str(SCRIPTS / "pooling_server.py")]}
STATELESS, SHARED = {"stateless": True}, {"isolation": "shared"}


@dataclass
class Work:
    name: str
    entry: Mapping[str, Any]
    tool: str
    arguments: Mapping[str, Any]
    # The text of a correct reply contains this.
    expected: str

    async def call(self, connection: Connection, caller: Caller) -> None:
        response = await connection.ask(caller.call(f"s__{self.tool}", self.arguments))
        assert not response.failure and self.expected in response.text, response

    async def call_directly(self, session: DirectSession) -> None:
        result = await session.request("tools/call", {"name": self.tool, "arguments": self.arguments})
        assert not result.get("isError") and self.expected in result["content"][0]["text"], result


SMALL = Work("`server-memory`", MEMORY, "read_graph", {}, "entities")
BLOCKING = Work("Python SDK, blocks for 200 ms", PYTHON_SDK, "block", {"seconds": 0.2}, "completed")
KEEPING_UP = [
    Work("`server-everything`, quick", EVERYTHING, "echo", {"message": "hello"}, "hello"),
    Work(
        "`server-everything`, waits for 200 ms",
        EVERYTHING,
        "trigger-long-running-operation",
        {"duration": 0.2, "steps": 1},
        "completed",
    ),
    Work("Python SDK, quick", PYTHON_SDK, "echo", {"message": "hello"}, "hello"),
    Work("Python SDK, waits for 200 ms", PYTHON_SDK, "wait", {"seconds": 0.2}, "completed"),
]


@contextmanager
def proxy_for(work: Work, settings: Mapping[str, Any]) -> Iterator[Proxy]:
    with temporary_rig() as rig:
        # The last of 200 processes that are wanted at once waits long for its turn.
        yield rig.proxy({"mcpServers": {"s": {**work.entry, "callTimeout": 240, **settings}}})


def pss_mib(pid: int) -> float:
    """None of these servers has children."""
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0]) / 1024


async def hold_conversations(settings: Mapping[str, Any], at_once: int) -> tuple[int, float]:
    """The processes and their MiB right after the last reply, when a pool has given nothing back yet."""
    # The default thread has the session that listed the server, which would otherwise be one too many.
    threads = iter(["default", *(f"t{number}" for number in range(1, CONVERSATIONS))])

    async def converse(proxy: Proxy) -> None:
        with await Connection.open(proxy.port) as connection:
            for thread in threads:
                await SMALL.call(connection, Caller(thread=thread))

    with proxy_for(SMALL, settings) as proxy:
        await asyncio.gather(*(converse(proxy) for _ in range(at_once)))
        await asyncio.sleep(SETTLING_SECONDS)
        processes = usage.children(proxy)
        return len(processes), sum(map(pss_mib, processes))


async def hold_conversations_directly() -> float:
    """The MiB of a process for each conversation."""
    async with AsyncExitStack() as sessions:
        pids = []
        for _ in range(CONVERSATIONS):
            session = await sessions.enter_async_context(direct_session(SMALL.entry))
            await SMALL.call_directly(session)
            pids.append(session.pid)
        await asyncio.sleep(SETTLING_SECONDS)
        return sum(map(pss_mib, pids))


@dataclass
class Service:
    calls_a_second: float
    median_ms: float


async def time_crowd(users: Sequence[Callable[[], Awaitable[None]]], during: Awaitable[None]) -> Service:
    """Each user calls again as soon as she has a reply. Her first wait doesn't count, as the queue was still short."""
    waits: list[float] = []
    began, period = time.perf_counter(), asyncio.ensure_future(during)

    async def keep_calling(call: Callable[[], Awaitable[None]]) -> None:
        await call()
        while True:
            asked = time.perf_counter()
            await call()
            waits.append(time.perf_counter() - asked)
            if period.done():
                return

    await asyncio.gather(period, *map(keep_calling, users))
    rate = (len(users) + len(waits)) / (time.perf_counter() - began)
    return Service(rate, median(waits) * 1000)


async def serve_crowd(work: Work, proxy: Proxy, during: Awaitable[None]) -> Service:
    with ExitStack() as cleanup:
        connections = [cleanup.enter_context(await Connection.open(proxy.port)) for _ in range(USERS)]
        users = [partial(work.call, connection, Caller(f"u{number}")) for number, connection in enumerate(connections)]
        return await time_crowd(users, during)


async def start_server(work: Work, proxy: Proxy) -> None:
    with await Connection.open(proxy.port) as connection:
        await work.call(connection, Caller())


async def grow_pool(proxy: Proxy) -> float:
    """Returns the seconds from the users' arrival until all the processes were ready."""
    began, seconds = time.perf_counter(), 0.0

    async def growth() -> None:
        nonlocal seconds
        while (seconds := time.perf_counter() - began) < GROWTH_SECONDS:
            sessions = await asyncio.to_thread(proxy.admin, "GET", "/sessions")
            if sum(session["state"] in ("busy", "idle") for session in sessions) >= POOL_SIZE:
                return
            await asyncio.sleep(0.1)

    await serve_crowd(BLOCKING, proxy, growth())
    return seconds


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*titles: str) -> None:
    print_row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))


async def memory() -> None:
    print_head(f"{CONVERSATIONS} conversations with {SMALL.name}", "Processes", "PSS")
    print_row("Direct, one after another", CONVERSATIONS, f"{await hold_conversations_directly():,.0f} MiB")
    for name, settings in (("The default", {}), ("`stateless`", STATELESS)):
        for arrival, at_once in (("one after another", 1), ("all at once", CONVERSATIONS)):
            processes, mib = await hold_conversations(settings, at_once)
            print_row(f"{name}, {arrival}", processes, f"{mib:,.0f} MiB")


async def blocking() -> None:
    print_head(f"{USERS} users", "Direct: median wait", "Pool: median wait", "Processes", "Grown after", "Ratio")
    async with direct_session(BLOCKING.entry) as session:
        one = await time_crowd([partial(BLOCKING.call_directly, session)] * USERS, asyncio.sleep(BLOCKING_SECONDS))
    with proxy_for(BLOCKING, {**STATELESS, "maxSessions": POOL_SIZE}) as proxy:
        await start_server(BLOCKING, proxy)
        seconds = await grow_pool(proxy)
        pool = await serve_crowd(BLOCKING, proxy, asyncio.sleep(BLOCKING_SECONDS))
        processes = len(usage.children(proxy))
    waits = [f"{service.median_ms:,.0f} ms" for service in (one, pool)]
    print_row(BLOCKING.name, *waits, processes, f"{seconds:.1f} s", f"1/{one.median_ms / pool.median_ms:.1f}")


async def throughput() -> None:
    """The two proxies take turns, since the machine's speed drifts by more than they differ."""
    print_head(f"{USERS} users", "Shared: calls a second", "Stateless: calls a second", "Most processes", "Ratio")
    for work in KEEPING_UP:
        with proxy_for(work, SHARED) as shared, proxy_for(work, STATELESS) as stateless:
            rounds: list[list[Service]] = []
            processes = 0
            for proxy in (shared, stateless):
                await start_server(work, proxy)
            for seconds in (WARM_UP_SECONDS, *[ROUND_SECONDS] * ROUNDS):
                rounds.append([await serve_crowd(work, proxy, asyncio.sleep(seconds)) for proxy in (shared, stateless)])
                processes = max(processes, len(usage.children(stateless)))
        one, pool = (median(services[side].calls_a_second for services in rounds[1:]) for side in (0, 1))
        print_row(work.name, f"{one:,.0f}", f"{pool:,.0f}", processes, f"{pool / one:.2f}")


async def main() -> None:
    assert (E2E / "node_modules").exists(), "run tests/e2e/install first"
    tables = {table.__name__: table for table in (memory, blocking, throughput)}
    assert tables.keys() >= set(sys.argv[1:]), f"choose from {', '.join(tables)}"
    for name in sys.argv[1:] or tables:
        await tables[name]()
        print()


if __name__ == "__main__":
    asyncio.run(main())

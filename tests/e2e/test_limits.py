"""Past each limit a client gets a clear refusal, and a proxy under a memory cap lives and recovers."""

import asyncio
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import pytest

from load import usage
from load.backends import HttpBackend
from load.client import Caller, Connection, Response
from load.usage import MIB
from rig import Proxy, Rig, until

MEMORY_CAP = 96 * MIB
BYTE_LIMITS = {"maxMessageBytes": 8 * MIB, "maxBytesInFlight": 8 * MIB}
TOOL = "work__tool0"
SMALL_CALL = Caller().call(TOOL, {"nonce": "small"})


def capped_proxy(rig: Rig, **limits: int) -> Proxy:
    """RLIMIT_DATA counts all private memory, touched or not, so it is stricter than a container's limit."""
    usage.allow_many_sockets()
    config = {"mcpServers": {"work": HttpBackend(rig, "work", "modern").entry()}, "sidecar": limits}
    # Otherwise the allocator maps a gibibyte before the cap is set, and never asks for more.
    proxy = rig.proxy(config, env={"MIMALLOC_ARENA_RESERVE": "32MiB"})
    resource.prlimit(proxy.process.pid, resource.RLIMIT_CORE, (0, 0))
    resource.prlimit(proxy.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    return proxy


@asynccontextmanager
async def crowd(proxy: Proxy, size: int, window: int | None = None) -> AsyncIterator[list[Connection]]:
    async with asyncio.timeout(60):
        with ExitStack() as stack:
            yield [stack.enter_context(await Connection.open(proxy.port, window)) for _ in range(size)]


def assert_overloaded(response: Response, limit: str) -> None:
    assert response.status == 200, "any other status ends some clients' sessions"
    assert (response.failure["code"], response.failure["outcome"]) == ("MCP_OVERLOADED", "not_sent")
    assert response.failure["retryAfterMs"] > 0
    assert limit in response.text


def assert_recovers(proxy: Proxy, refusals: int) -> None:
    gauges = ["client_connections", "requests_in_flight", "bytes_in_flight"]
    until(lambda: not any(proxy.metric(f"mcp_sidecar_{gauge}") for gauge in gauges), "all room to be given back")
    # A reply that is dropped as it arrives ends its call, and is counted there.
    dropped = proxy.metric("mcp_sidecar_tool_calls_total", outcome="unknown")
    assert proxy.metric("mcp_sidecar_rejected_requests_total", reason="overloaded") + dropped == refusals
    result = proxy.call(TOOL, {"nonce": "large", "padding": " " * MIB, "size": MIB})["result"]
    assert result["content"][0]["text"] == "large".ljust(MIB)


def test_past_max_connections_a_client_gets_503(rig: Rig) -> None:
    proxy = capped_proxy(rig, maxConnections=100)

    async def flood() -> None:
        async with crowd(proxy, 100) as admitted:
            for _ in range(300):
                with await Connection.open(proxy.port) as extra:
                    refusal = await extra.ask(SMALL_CALL)
                assert (refusal.status, refusal.headers["retry-after"]) == (503, "1")
                assert b"maxConnections" in refusal.body
            assert {(await connection.ask(SMALL_CALL)).text for connection in admitted} == {"small"}

    asyncio.run(flood())
    assert_recovers(proxy, refusals=300)


def test_open_streams_count_against_max_requests(rig: Rig) -> None:
    proxy = capped_proxy(rig, maxRequests=500)

    async def flood() -> None:
        async with crowd(proxy, 501) as (extra, *streams):
            legacy = await Caller().initialize(extra)
            for number, stream in enumerate(streams):
                caller = await Caller().initialize(stream) if number % 2 else Caller()
                assert (await stream.begin(caller.listen())).headers["content-type"] == "text/event-stream"

            assert_overloaded(await extra.ask(SMALL_CALL), "maxRequests")
            assert_overloaded(await extra.ask(legacy.call(TOOL, {"nonce": "small"})), "maxRequests")
            assert (await extra.ask(Caller().listen())).reply["error"]["data"]["code"] == "MCP_OVERLOADED"
            refusal = await extra.ask(legacy.listen())
            assert refusal.status == 503
            assert "maxRequests" in refusal.text
            # A cancellation makes room, so it needs none.
            cancellation = {"method": "notifications/cancelled", "params": {"requestId": 1}}
            assert (await extra.ask(legacy.request("POST", cancellation))).status == 202

    asyncio.run(flood())
    assert_recovers(proxy, refusals=4)


async def send_large_bodies(proxy: Proxy) -> list[Response]:
    """More bytes than the cap, and all at once: no body is complete until the proxy has been sent most of each."""
    request = Caller().call(TOOL, {"nonce": "large", "padding": " " * 2 * MIB})
    async with crowd(proxy, 64) as senders:
        for sender in senders:
            sender.writer.write(request[:-1])
            await sender.writer.drain()
        return await asyncio.gather(*(sender.ask(request[-1:]) for sender in senders))


def test_large_bodies_past_max_bytes_in_flight_are_refused(rig: Rig) -> None:
    proxy = capped_proxy(rig, **BYTE_LIMITS)
    responses = asyncio.run(send_large_bodies(proxy))
    refusals = [response for response in responses if response.text != "large"]
    assert 0 < len(refusals) < len(responses)
    for refusal in refusals:
        assert refusal.reply["id"] == 1
        assert_overloaded(refusal, "maxBytesInFlight")
    assert_recovers(proxy, len(refusals))


def test_without_that_limit_the_same_bodies_exceed_the_cap(rig: Rig) -> None:
    proxy = capped_proxy(rig, maxBytesInFlight=1024 * MIB)
    with pytest.raises((ConnectionError, EOFError)):
        asyncio.run(send_large_bodies(proxy))
    assert proxy.process.wait(60) == -signal.SIGABRT
    assert "memory allocation of" in (rig.folder / "proxy.log").read_text()


# More than the kernel's send buffer takes off the proxy's hands.
LARGE_REPLY = Caller().call(TOOL, {"nonce": "large", "size": 6 * MIB})


def test_clients_that_do_not_read_hold_only_max_bytes_in_flight(rig: Rig) -> None:
    proxy = capped_proxy(rig, **BYTE_LIMITS)

    async def flood() -> None:
        async with crowd(proxy, 32, window=4096) as idlers:
            heads = [await idler.begin(LARGE_REPLY) for idler in idlers]
            for idler, head in zip(idlers[2:], heads[2:], strict=True):
                assert_overloaded(await idler.finish(head), "maxBytesInFlight")
            assert (await idlers[0].finish(heads[0])).text == "large"

    asyncio.run(flood())
    assert_recovers(proxy, refusals=30)


def test_large_replies_that_come_at_once_are_dropped_past_the_limit(rig: Rig) -> None:
    """The requests are small, so all are let in before the first reply takes any room."""
    proxy = capped_proxy(rig, **BYTE_LIMITS)
    request = Caller().call(TOOL, {"nonce": "large", "size": 6 * MIB, "seconds": 0.5})

    async def flood() -> int:
        async with crowd(proxy, 24, window=4096) as idlers:
            heads = await asyncio.gather(*(idler.begin(request) for idler in idlers))
            short = [
                (it, head) for it, head in zip(idlers, heads, strict=True) if int(head.headers["content-length"]) < MIB
            ]
            refusals = [await idler.finish(head) for idler, head in short]
        assert len(refusals) >= len(idlers) - 2
        assert all("maxBytesInFlight" in refusal.text for refusal in refusals)
        assert ("MCP_RESULT_TOO_LARGE", "unknown") in {(it.failure["code"], it.failure["outcome"]) for it in refusals}
        return len(refusals)

    assert_recovers(proxy, asyncio.run(flood()))

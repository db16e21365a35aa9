"""Past each limit a client gets a clear refusal, and a proxy under a memory cap lives and recovers."""

import asyncio
import json
import re
import resource
import signal
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import pytest

from load import usage
from load.backends import HttpBackend
from load.client import Caller, Connection, Response
from load.usage import MIB
from rig import DEMO, Proxy, Rig, until
from soak import unruly_server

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


def assert_dropped(response: Response) -> None:
    """The call has run, but there was no room for its reply."""
    assert (response.failure["code"], response.failure["outcome"]) == ("MCP_RESULT_TOO_LARGE", "unknown")
    assert "maxBytesInFlight" in response.text


def assert_recovers(proxy: Proxy, refusals: int, dropped: int = 0) -> None:
    gauges = ["client_connections", "requests_in_flight", "bytes_in_flight"]
    until(lambda: not any(proxy.metric(f"mcp_sidecar_{gauge}") for gauge in gauges), "all room to be given back")
    assert proxy.metric("mcp_sidecar_rejected_requests_total", reason="overloaded") == refusals
    assert proxy.metric("mcp_sidecar_tool_calls_total", outcome="unknown") == dropped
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


def large_reply(user: str) -> bytes:
    """More than the kernel's send buffer takes off the proxy's hands. Two are over `maxBytesInFlight`."""
    return Caller(user).call(TOOL, {"nonce": "large", "size": 5 * MIB})


def test_a_user_who_does_not_read_is_the_only_one_refused(rig: Rig) -> None:
    proxy = capped_proxy(rig, **BYTE_LIMITS)

    def small_requests(user: str) -> list[bytes]:
        return [Caller(user).call(TOOL, {"nonce": "small"}), Caller(user).rpc("tools/list", {})]

    async def flood() -> None:
        async with crowd(proxy, 2, window=4096) as idlers, crowd(proxy, 1) as (reader,):
            heads = [await idler.begin(large_reply("idler")) for idler in idlers]
            for _ in range(15):
                call, listing = [await reader.ask(request) for request in small_requests("idler")]
                assert_overloaded(call, "maxBytesInFlight")
                assert listing.reply["error"]["data"]["code"] == "MCP_OVERLOADED"

                call, listing = [await reader.ask(request) for request in small_requests("other")]
                assert call.text == "small"
                assert TOOL in [tool["name"] for tool in listing.reply["result"]["tools"]]
            for idler, head in zip(idlers, heads, strict=True):
                assert (await idler.finish(head)).text == "large"

    asyncio.run(flood())
    assert_recovers(proxy, refusals=30)


def test_a_reply_with_no_room_ends_its_call_as_unknown(rig: Rig) -> None:
    """She holds less than the limit, so her requests are let in. A second reply would take her too far past it."""
    proxy = capped_proxy(rig, **BYTE_LIMITS)
    request = Caller().call(TOOL, {"nonce": "large", "size": 6 * MIB})

    async def flood() -> None:
        async with crowd(proxy, 2, window=4096) as (idler, reader):
            head = await idler.begin(request)
            for _ in range(3):
                assert_dropped(await reader.ask(request))
            assert (await idler.finish(head)).text == "large"

    asyncio.run(flood())
    assert_recovers(proxy, refusals=0, dropped=3)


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
            failures = [await idler.finish(head) for idler, head in short]
        assert len(failures) >= len(idlers) - 1
        for failure in failures:
            assert_dropped(failure)
        return len(failures)

    assert_recovers(proxy, refusals=0, dropped=asyncio.run(flood()))


def test_memory_comes_back_after_a_burst_of_large_messages(rig: Rig) -> None:
    proxy = rig.proxy({"mcpServers": {"work": HttpBackend(rig, "work", "modern").entry()}})
    assert not proxy.call(TOOL, {"nonce": "small"})["result"]["isError"]
    before = usage.memory(proxy)
    request = Caller().call(TOOL, {"nonce": "large", "padding": " " * MIB, "size": 6 * MIB})

    async def burst() -> None:
        async with crowd(proxy, 16, window=1 << 16) as clients:
            heads = await asyncio.gather(*(client.begin(request) for client in clients))
            assert usage.memory(proxy) > before + 64 * MIB
            for client, head in zip(clients, heads, strict=True):
                assert (await client.finish(head)).text == "large"

    asyncio.run(burst())
    until(lambda: usage.memory(proxy) < before + 16 * MIB, "the memory to come back")


def test_users_with_tools_of_their_own_keep_no_copy_of_the_shared_ones(rig: Rig) -> None:
    users, shared_tools = 60, 2500
    shared = HttpBackend(rig, "shared", "modern", f"--tools={shared_tools}").entry()
    own = HttpBackend(rig, "own", "modern", "--tools=0", "--personal").entry()
    own["headers"] = {"X-User": "${caller:user}"}
    proxy = rig.proxy({"mcpServers": {"shared": shared, "own": own}, "sidecar": {"discoveryWait": "60s"}})

    async def list_as(user: int) -> int:
        with await Connection.open(proxy.port) as connection:
            response = await connection.ask(Caller(user=f"u{user}").rpc("tools/list", {}))
        tools = response.reply["result"]["tools"]
        assert len(tools) == shared_tools + 1
        return len(json.dumps(tools))

    size = asyncio.run(list_as(0))
    before = usage.memory(proxy)
    for user in range(1, users):
        asyncio.run(list_as(user))
    assert usage.memory(proxy) - before < users * size / 3


def test_under_a_low_descriptor_limit_the_proxy_warns_and_serves(rig: Rig) -> None:
    config = {"mcpServers": {"demo": DEMO}}
    proxy = rig.proxy(config, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    log = rig.folder / "proxy.log"
    warning = r"WARN.*the limit on open files is 128, so maxSessions is (\d+) and maxConnections is \d+"
    max_sessions = int(until(lambda: re.search(warning, log.read_text()), "the warning")[1])

    # If each of these threads kept its process, their pipes alone would be past the limit.
    for thread in range(50):
        result = proxy.call("demo__echo", {"text": "hello"}, headers={"X-Mcp-Thread": str(thread)})["result"]
        assert result["content"][0]["text"] == "hello"
    assert len(proxy.admin("GET", "/sessions")) == max_sessions


def test_a_server_that_announces_changes_without_end_is_listed_at_a_bounded_rate(rig: Rig) -> None:
    burst, seconds_per_listing = 10, 2
    began = time.monotonic()
    proxy = rig.proxy({"mcpServers": {"restless": unruly_server.COMMAND}})

    def listings() -> int:
        result = proxy.call("restless__act", {"restless": True})["result"]
        count: int = json.loads(result["content"][0]["text"])["listings"]
        # The first listing, at start, follows no announcement.
        assert count - 1 <= burst + (time.monotonic() - began) / seconds_per_listing
        return count

    until(lambda: listings() > burst + 3, "listings to go on after the burst")

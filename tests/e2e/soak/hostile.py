"""The hostile neighbour. Each of her abuses is repeated until the end, and tells whether it has had its effect."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from typing import Any

from load.client import Caller, Connection, Response
from load.usage import MIB
from rig import Proxy, Rig

from .unruly_server import COMMAND

USER = "mallory"
KEY = "mcp-sidecar/idempotencyKey"
MAX_SESSIONS, MAX_CONCURRENT_CALLS = 16, 4
# More than the kernel's send buffer takes off the proxy's hands.
LARGE = 5 * MIB
# The room that the proxy is given for the results of keyed calls.
STORED_BYTES = 32 * MIB


def start_proxy(rig: Rig, workers: int) -> Proxy:
    """No `perUser` limit is set: the well-behaved user has only the proxy's own fairness to rely on."""
    broken = rig.folder / "workspaces" / USER / "broken"
    broken.mkdir(parents=True)
    (broken / "BROKEN").touch()
    servers = {
        "own": COMMAND,
        "shared": COMMAND | {"isolation": "shared", "maxConcurrentCalls": MAX_CONCURRENT_CALLS},
        # Only timeouts show that a session is frozen. On a slow machine, these would fail anyone's calls.
        "hasty": COMMAND | {"callTimeout": 1, "connectTimeout": 2, "maxCallTime": 6},
    }
    settings = {
        "workers": workers,
        "workspaces": {"root": "workspaces"},
        "maxSessions": MAX_SESSIONS,
        "maxMessageBytes": 8 * MIB,
        "maxBytesInFlight": 16 * MIB,
        "idempotency": {"maxBytes": STORED_BYTES},
        "queueTimeout": 30,
    }
    return rig.proxy({"mcpServers": servers, "sidecar": settings})


def is_ok(response: Response) -> bool:
    return "result" in response.reply and not response.failure


class Neighbour:
    def __init__(self, proxy: Proxy) -> None:
        self.proxy, self.serials = proxy, itertools.count()
        self.effects: Counter[str] = Counter()
        self.unanswered: list[bytes] = []
        self.abuses = [
            self.start_in_a_broken_workspace,
            self.kill_sessions,
            self.leave_results_unread,
            self.stall_flooded_calls,
            self.open_stubborn_threads,
            self.crowd_the_shared_server,
            self.store_large_results,
            self.list_resources_in_new_threads,
            self.announce_changes,
            self.freeze_a_session,
        ]

    def without_effect(self) -> list[str]:
        return [abuse.__name__ for abuse in self.abuses if not self.effects[abuse.__name__]]

    async def run(self) -> None:
        """Does everything at once, until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            for abuse in self.abuses:
                group.create_task(self.repeat(abuse))

    async def collect_abandoned_results(self) -> None:
        """Repeats the calls that she hung up on. The proxy would hold their results for two minutes otherwise."""
        await asyncio.gather(*map(self.ask, list(self.unanswered)))

    async def repeat(self, abuse: Callable[[], Awaitable[bool]]) -> None:
        while True:
            had_effect = await abuse()
            self.effects[abuse.__name__] += had_effect
            await asyncio.sleep(0.05)

    async def start_in_a_broken_workspace(self) -> bool:
        return (await self.call("own", "broken", {})).failure.get("code") == "MCP_SERVER_UNAVAILABLE"

    async def kill_sessions(self) -> bool:
        return "sessions in a row" in (await self.call("own", "dying", {"die": True})).text

    async def leave_results_unread(self) -> bool:
        """Asks for more until she is refused. Then she lets go for a while, so that her other abuses get in."""
        request = Caller(USER).call("shared__act", {"size": LARGE})
        with ExitStack() as unread:
            while True:
                connection = unread.enter_context(await Connection.open(self.proxy.port, window=4096))
                head = await self.begin(connection, request)
                if int(head.headers["content-length"]) < LARGE:
                    refusal = await connection.finish(head)
                    break
            await asyncio.sleep(0.3)
        await asyncio.sleep(2)
        return "maxBytesInFlight" in refusal.text

    async def stall_flooded_calls(self) -> bool:
        request = Caller(USER, "flooded").call("own__act", {"flood": 800}, {"progressToken": 1})
        with ExitStack() as stalled:
            connections = [stalled.enter_context(await Connection.open(self.proxy.port, window=4096)) for _ in range(3)]
            heads = await asyncio.gather(*(connection.begin(request) for connection in connections))
            # The server does one thing at a time, so this answer comes after the floods.
            has_flooded = is_ok(await self.insist("own", "flooded", {}))
            await asyncio.sleep(1)
        return has_flooded and all(head.headers["content-type"] == "text/event-stream" for head in heads)

    async def open_stubborn_threads(self) -> bool:
        calls = [self.call("own", self.new_name(), {"stubborn": True}) for _ in range(MAX_SESSIONS + 1)]
        return all(map(is_ok, await asyncio.gather(*calls)))

    async def crowd_the_shared_server(self) -> bool:
        calls = [self.call("shared", "crowd", {"seconds": 0.02}) for _ in range(4 * MAX_CONCURRENT_CALLS)]
        return all(map(is_ok, await asyncio.gather(*calls)))

    async def store_large_results(self) -> bool:
        """Stores more than there is room for, so that her first result has to go."""

        async def call_with(key: str) -> Response:
            return await self.insist("shared", "keys", {"size": MIB}, {KEY: key})

        first = self.new_name()
        if not is_ok(await call_with(first)):
            return False
        stored = MIB
        while stored <= STORED_BYTES:
            responses = await asyncio.gather(*(call_with(self.new_name()) for _ in range(16)))
            stored += MIB * sum(map(is_ok, responses))
        return "no longer stored" in (await call_with(first)).text

    async def list_resources_in_new_threads(self) -> bool:
        thread = self.new_name()
        return f"/{USER}/{thread}/".encode() in (await self.ask(Caller(USER, thread).rpc("resources/list", {}))).body

    async def announce_changes(self) -> bool:
        """She listens for the changes, and a slow call keeps the session from giving way."""
        with await Connection.open(self.proxy.port) as stream:
            await stream.begin(Caller(USER, "restless").listen())
            return is_ok(await self.call("own", "restless", {"restless": True, "seconds": 2}))

    async def freeze_a_session(self) -> bool:
        """A keyed call goes on after its timeout, so the session is never idle, and only a probe can get rid of it."""
        await self.call("hasty", "frozen", {"freeze": True}, {KEY: self.new_name()})
        unresponsive = await asyncio.to_thread(
            self.proxy.metric, "mcp_sidecar_evictions_total", server="hasty", reason="unresponsive"
        )
        return unresponsive > 0

    def new_name(self) -> str:
        return f"n{next(self.serials)}"

    async def call(
        self, server: str, thread: str, arguments: Mapping[str, Any], meta: Mapping[str, Any] = {}
    ) -> Response:
        return await self.ask(Caller(USER, thread).call(f"{server}__act", arguments, meta))

    async def insist(
        self, server: str, thread: str, arguments: Mapping[str, Any], meta: Mapping[str, Any] = {}
    ) -> Response:
        """Calls until she is let in. Her other abuses often have her refused."""
        while (response := await self.call(server, thread, arguments, meta)).failure.get("code") == "MCP_OVERLOADED":
            await asyncio.sleep(0.1)
        return response

    async def ask(self, request: bytes) -> Response:
        with await Connection.open(self.proxy.port) as connection:
            return await connection.finish(await self.begin(connection, request))

    async def begin(self, connection: Connection, request: bytes) -> Response:
        """If this is cancelled, the request stays among the `unanswered`."""
        self.unanswered.append(request)
        head = await connection.begin(request)
        self.unanswered.remove(request)
        return head

"""The clients of the replicas. Each request has a connection of its own, and may land anywhere."""

import asyncio
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random
from threading import Event
from typing import Any

from load.client import Caller, Connection

from .audit import ANSWERED
from .fleet import SERVERS
from .traffic import AWAITED_TOOL, FOREVER, Call, Record, count_progress, outcome_of

USERS = 24
THREADS = 3
# One user leaves and another comes after so many calls, since only new users make their home on a new replica.
CALLS_PER_NEW_USER = 50
RETRY_PAUSE = 0.2


@dataclass(frozen=True)
class VersatileCaller(Caller):
    """Names its scope and its key either by `header` or by `_meta`."""

    naming: str = "header"
    key: str | None = None

    def request(self, verb: str, message: Mapping[str, Any] | None = None, extra: Mapping[str, str] = {}) -> bytes:
        if self.naming == "header":
            return super().request(verb, message, {**extra, **({"Idempotency-Key": self.key} if self.key else {})})
        return re.sub(rb"X-Mcp-(User|Thread): .*\r\n", b"", super().request(verb, message, extra))

    def call(self, tool: str, arguments: Mapping[str, Any], meta: Mapping[str, Any] = {}, id: int = 1) -> bytes:
        if self.naming == "_meta":
            named = {"user": self.user, "thread": self.thread, "idempotencyKey": self.key}
            meta = {**meta, **{f"mcp-sidecar/{name}": value for name, value in named.items() if value}}
        return super().call(tool, arguments, meta, id)


@dataclass
class Order:
    """What it takes to ask for a call, again and again."""

    call: Call
    caller: VersatileCaller
    arguments: dict[str, Any]
    meta: dict[str, Any]


class RoamingClient:
    def __init__(self, number: int, port: int, random: Random, record: Record) -> None:
        self.number, self.port, self.random, self.record = number, port, random, record
        self.serial = self.request_id = 0
        self.caller = VersatileCaller()
        self.keyed_orders: deque[Order] = deque(maxlen=100)

    async def run(self, stop: Event, may_overlap: bool) -> None:
        """With `may_overlap`, a key may be sent again while its call still runs."""
        habits = {self.plain: 50, self.retry: 25, self.recall: 10}
        habits |= {self.race: 8, self.resume: 7} if may_overlap else {}
        while not stop.is_set():
            with await Connection.open(self.port) as stream:
                async with asyncio.timeout(FOREVER):
                    await self.change_caller(stream)
                for habit in self.random.choices(list(habits), list(habits.values()), k=self.random.randint(1, 30)):
                    if stop.is_set():
                        break
                    async with asyncio.timeout(FOREVER):
                        await habit()
                    era = "legacy" if self.caller.session else "modern"
                    self.record.events[f"{era} {self.caller.naming} {habit.__name__}"] += 1

    async def change_caller(self, stream: Connection) -> None:
        """The standing stream is there for a drain to end. Nothing depends on what it says."""
        self.caller = VersatileCaller(self.pick_user(), naming=self.random.choice(["header", "_meta"]))
        if self.random.random() < 0.5:
            # If a fault breaks the handshake, the caller is a modern one.
            with suppress(KeyError, AssertionError), await Connection.open(self.port) as connection:
                self.caller = await self.caller.initialize(connection)
        stream.writer.write(self.caller.listen())

    def pick_user(self) -> str:
        return f"u{len(self.record.calls) // CALLS_PER_NEW_USER + self.random.randrange(USERS)}"

    async def plain(self) -> None:
        await self.ask(self.prepare(is_keyed=False))

    async def retry(self) -> None:
        """Sends a keyed call twice, and a few times more while it fails."""
        order = self.prepare()
        await self.ask(order)
        for _ in range(3):
            if await self.ask(order) in ANSWERED:
                break

    async def race(self) -> None:
        """Sends a keyed call to two replicas at once."""
        order = self.prepare()
        await asyncio.gather(self.ask(order), self.ask(order))

    async def resume(self) -> None:
        """Hangs up on a keyed call, and comes back for its result."""
        order = self.prepare()
        with await Connection.open(self.port) as connection:
            connection.writer.write(self.encode(order))
            await asyncio.sleep(self.random.choice([0, 0.005, 0.02]))
        order.call.outcomes.append("abandoned")
        await self.ask(order)

    async def recall(self) -> None:
        """Sends an old keyed call again, whose replica may be long gone. It may now be of the other era."""
        order = self.random.choice(self.keyed_orders) if self.keyed_orders else self.prepare()
        caller = replace(order.caller, session=self.caller.session, naming=self.caller.naming)
        await self.ask(replace(order, caller=caller))

    async def await_service(self) -> None:
        """Once the faults are over, keyed calls must run again."""
        self.caller = VersatileCaller(self.pick_user())
        async with asyncio.timeout(FOREVER):
            while await self.ask(self.prepare()) not in ANSWERED:
                pass

    def prepare(self, is_keyed: bool = True) -> Order:
        random, self.serial = self.random, self.serial + 1
        call = Call(f"{self.number}-{self.serial}", random.choice(list(SERVERS)), AWAITED_TOOL)
        self.record.calls[call.nonce] = call
        # One client that names its users in `_meta` serves many of them.
        user = self.pick_user() if self.caller.naming == "_meta" else self.caller.user
        key = f"key-{call.nonce}" if is_keyed else None
        caller = replace(self.caller, user=user, thread=f"t{random.randrange(THREADS)}", key=key)
        arguments = {
            "nonce": call.nonce,
            "scope": f"{caller.user}/{caller.thread}",
            "end": random.choices(["ok", "tool_error", "rpc_error"], [18, 1, 1])[0],
            # Most of the clients' time is spent in calls, so that each fault meets some.
            "seconds": random.choices([0, 0.03, 0.4], [40, 45, 15])[0],
        }
        order = Order(call, caller, arguments, {"progressToken": "token"} if random.random() < 0.2 else {})
        if is_keyed:
            self.keyed_orders.append(order)
            self.record.events["keys"] += 1
        return order

    def encode(self, order: Order) -> bytes:
        self.request_id += 1
        return order.caller.call(
            f"{order.call.server}__{order.call.tool}", order.arguments, order.meta, self.request_id
        )

    async def ask(self, order: Order) -> str:
        call, events = order.call, self.record.events
        source, outcome = await self.exchange(order)
        if outcome in ANSWERED and {*call.outcomes} - {"abandoned"} and ANSWERED.isdisjoint(call.outcomes):
            events["retries that got a result after a failure"] += 1
        call.outcomes.append(outcome)
        events[f"{'keyed' if order.caller.key else 'unkeyed'} {source} {outcome}"] += 1
        if outcome not in ANSWERED:
            await asyncio.sleep(RETRY_PAUSE)
        return outcome

    async def exchange(self, order: Order) -> tuple[str, str]:
        """Who has told of the outcome, and what it is."""
        request, id = self.encode(order), self.request_id
        with await Connection.open(self.port) as connection:
            try:
                response = await connection.ask(request)
            except (EOFError, ConnectionError):
                return "nginx", "broken_off"
        if response.status == 502:
            return "nginx", "bad_gateway"
        # A replica that has started while the database is down doesn't have the session key yet. It answers 503 to
        # the others' sessions, and they answer 404 to its own.
        if response.status in (404, 503) and order.caller.session:
            return str(response.status), "no_session"
        assert (response.status, response.reply["id"]) == (200, id), response
        self.record.events["progress"] += count_progress(order.call, response)
        # The failure of a hop names no server.
        if response.failure:
            return response.failure["code"], response.failure["outcome"]
        return "reply", outcome_of(order.call, response)

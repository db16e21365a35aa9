"""The clients. Each checks that what it hears is its own, and records it for the audit."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random
from threading import Event
from typing import Any

from load.client import Caller, Connection, Response

from .stage import CALL_TIMEOUT, SERVERS

USERS = ["ann", "bob", "cy"]
THREADS = 24
# Calls that may be given up have a tool of their own, so that the other's metrics can be known exactly.
AWAITED_TOOL, ABANDONED_TOOL = "tool0", "tool1"
# Far beyond every timeout in the config: a call that takes this long will never end.
FOREVER = 60
RESET = "MCP_SESSION_RESET"
# The proxy's own progress, for a call that a pause or a frozen server has held for long.
WAITING = ("The call is waiting for its turn.", "The call is waiting for its server to start.")


@dataclass(slots=True)
class Call:
    """One side effect that a client wants, and the outcome of each request for it."""

    nonce: str
    server: str
    tool: str
    outcomes: list[str] = field(default_factory=list)


@dataclass
class Record:
    calls: dict[str, Call] = field(default_factory=dict)
    # Replies by (server, tool, outcome).
    heard: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    # Those of them, by (server, tool), that gave up waiting for a keyed call.
    outlasted: Counter[tuple[str, str]] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)


class Client:
    """Makes one call after another. All clients use the same request ids and progress token."""

    def __init__(self, number: int, port: int, random: Random, record: Record) -> None:
        self.number, self.port, self.random, self.record = number, port, random, record
        self.serial = 0

    async def run(self, stop: Event) -> None:
        habits = {self.plain: 84, self.hang_up: 6, self.cancel: 3, self.retry: 3, self.race: 2, self.resume: 2}
        while not stop.is_set():
            self.caller = Caller(self.random.choice(USERS))
            with await Connection.open(self.port) as self.connection, await Connection.open(self.port) as stream:
                if self.random.random() < 0.5:
                    self.caller = await self.caller.initialize(self.connection)
                assert (await stream.begin(self.caller.listen())).status == 200
                for habit in self.random.choices(list(habits), list(habits.values()), k=self.random.randint(1, 200)):
                    if stop.is_set():
                        break
                    async with asyncio.timeout(FOREVER):
                        await habit()
                    self.record.events[f"{'legacy' if self.caller.session else 'modern'} {habit.__name__}"] += 1
                if self.caller.session and self.random.random() < 0.5:
                    assert (await self.connection.ask(self.caller.request("DELETE"))).status == 200

    async def plain(self) -> None:
        await self.ask(*self.prepare(AWAITED_TOOL))

    async def hang_up(self) -> None:
        await self.abandon(*self.prepare(ABANDONED_TOOL))

    async def cancel(self) -> None:
        """A modern client has no notification for this, so it breaks off in the middle of its request instead."""
        call, request = self.prepare(ABANDONED_TOOL)
        if not self.caller.session:
            return await self.abandon(call, request[: self.random.randrange(len(request))])
        note = {"method": "notifications/cancelled", "params": {"requestId": self.serial}}
        with await Connection.open(self.port) as other:
            await asyncio.gather(self.ask(call, request), self.after_a_moment(other, self.caller.request("POST", note)))

    async def retry(self) -> None:
        """Sends a keyed call again, whatever came of it."""
        call, request = self.prepare(AWAITED_TOOL, is_keyed=True)
        for _ in range(self.random.randint(2, 4)):
            await self.ask(call, request)

    async def race(self) -> None:
        """Sends a keyed call twice at once."""
        call, request = self.prepare(AWAITED_TOOL, is_keyed=True)
        with await Connection.open(self.port) as other:
            await asyncio.gather(self.ask(call, request), self.ask(call, request, other))

    async def resume(self) -> None:
        """Hangs up on a keyed call, and comes back for its result."""
        call, request = self.prepare(ABANDONED_TOOL, is_keyed=True)
        await self.abandon(call, request)
        await self.ask(call, request)

    def prepare(self, tool: str, is_keyed: bool = False) -> tuple[Call, bytes]:
        random, self.serial = self.random, self.serial + 1
        call = Call(f"{self.number}-{self.serial}", random.choice(list(SERVERS)), tool)
        self.record.calls[call.nonce] = call
        caller = replace(self.caller, thread=f"t{random.randrange(THREADS)}")
        arguments = {
            "nonce": call.nonce,
            "scope": f"{caller.user}/{caller.thread}",
            "end": random.choices(["ok", "tool_error", "rpc_error"], [18, 1, 1])[0],
            "seconds": random.choices([0, 0.01, 1.2 * CALL_TIMEOUT], [70, 29, 1])[0],
            # Large messages fill a pipe, so they can be cut off midway. A stored one would blur the memory check.
            "size": 0 if is_keyed else random.choices([0, 100_000], [99, 1])[0],
            "padding": " " * random.choices([0, 100_000], [99, 1])[0],
        }
        meta: dict[str, Any] = {"progressToken": "token"} if random.random() < 0.2 else {}
        meta |= {"mcp-sidecar/idempotencyKey": f"key-{call.nonce}"} if is_keyed else {}
        self.record.events["keys"] += is_keyed
        return call, caller.call(f"{call.server}__{tool}", arguments, meta, self.serial)

    async def after_a_moment(self, connection: Connection, request: bytes) -> None:
        await asyncio.sleep(self.random.choice([0, 0.001, 0.005]))
        assert (await connection.ask(request)).status == 202

    async def abandon(self, call: Call, request: bytes) -> None:
        with await Connection.open(self.port) as connection:
            connection.writer.write(request)
            await asyncio.sleep(self.random.choice([0, 0.001, 0.005]))
        call.outcomes.append("abandoned")

    async def ask(self, call: Call, request: bytes, connection: Connection | None = None) -> None:
        response = await (connection or self.connection).ask(request)
        assert (response.status, response.reply["id"]) == (200, self.serial), response
        self.record.events["progress"] += count_progress(call, response)
        if has_notice(response) or response.failure.get("code") == RESET:
            assert SERVERS[call.server].holds_state, f"{call} had no state to lose: {response}"
        outcome = outcome_of(call, response)
        call.outcomes.append(outcome)
        self.record.events[f"{response.failure.get('code', 'reply')} {outcome}"] += 1
        self.record.heard[call.server, call.tool, outcome] += 1
        self.record.outlasted[call.server, call.tool] += b"the call goes on" in response.body
        if outcome in ("not_sent", "disabled"):
            await asyncio.sleep(0.02)


def count_progress(call: Call, response: Response) -> int:
    """Counts the server's progress, which must be this call's."""
    notes = [note["params"] for note in response.messages[:-1]]
    relayed = [note for note in notes if note["message"] not in WAITING]
    assert all(note == {"progressToken": "token", "progress": 1, "message": call.nonce} for note in relayed), response
    return len(relayed)


def has_notice(response: Response) -> bool:
    """Whether a result tells of a lost session. It must tell the model and the program alike."""
    result = response.reply.get("result", {})
    is_listed = RESET in result.get("_meta", {}).get("mcp-sidecar/notices", [])
    blocks = result.get("content", [])
    assert is_listed == (len(blocks) > 1 and blocks[-1]["text"].startswith(f"[{RESET}:")), response
    return is_listed


def outcome_of(call: Call, response: Response) -> str:
    if response.failure:
        assert response.failure["server"] == call.server, response
        return str(response.failure["outcome"])
    code = response.reply.get("error", {}).get("code")
    if code == -32800 and call.tool == ABANDONED_TOOL:
        return "cancelled"
    if code == -32602 and "disabled" in response.text:
        return "disabled"
    assert response.text == call.nonce, f"{call} got a reply that is not its own: {response}"
    return "rpc_error" if code else "tool_error" if response.reply["result"]["isError"] else "ok"

"""Callers who keep a count in their session, and note whatever might tell them that it has been lost."""

import asyncio
import time
from dataclasses import dataclass
from random import Random
from threading import Event

from load.client import Caller, Connection, Response
from rig import Proxy

from .stage import CALL_TIMEOUT, IDLE_TIMEOUT, Server, Servers
from .traffic import AWAITED_TOOL, FOREVER, RESET, Call, Record, has_notice, outcome_of

DESTRUCTIVE_TOOL = "destroy"


@dataclass(slots=True)
class Step:
    """One request to add to the count."""

    call: Call
    # Whether the call must be refused on a blank session.
    is_guarded: bool
    began: float
    ended: float = 0
    # The code of the proxy's failure, or `reply`, or `cut_off` if the answer of her home was lost.
    source: str = "reply"
    count: int | None = None
    has_notice: bool = False
    # Whether its failure says that the session went down with it.
    went_down: bool = False
    # How many sessions the admin API found, if it was asked to close hers after this.
    closed: int | None = None

    @property
    def tells(self) -> bool:
        return self.has_notice or self.source == RESET


class CountingCaller:
    """Makes one call at a time in a scope that is hers alone, so it is known what she has heard before each."""

    def __init__(self, caller: Caller, name: str, server: Server, port: int, random: Random, record: Record) -> None:
        self.caller, self.name, self.server = caller, name, server
        self.port, self.random, self.record = port, random, record
        self.scope = f"{caller.user}/{caller.thread}"
        self.steps: list[Step] = []

    async def become_legacy(self) -> None:
        with await Connection.open(self.port) as connection:
            self.caller = await self.caller.initialize(connection)

    async def run(self, stop: Event, platform: Proxy | None = None) -> None:
        """With a `platform`, she now and then has it close her session."""
        while not stop.is_set():
            async with asyncio.timeout(FOREVER):
                step = await self.add()
            if platform and self.server.isolation != "shared" and step.count and self.random.random() < 0.03:
                step.closed = await self.close_session(platform)
            # She is idle most of the time, so that most losses come between calls.
            await asyncio.sleep(self.random.choices([0, 0.1, 1.5 * IDLE_TIMEOUT], [40, 52, 8])[0])

    async def close_session(self, platform: Proxy) -> int:
        path = f"/sessions?server={self.name}&user={self.caller.user}"
        path += f"&thread={self.caller.thread}" if self.server.isolation == "thread" else ""
        closed: int = (await asyncio.to_thread(platform.admin, "DELETE", path))["closed"]
        self.record.events["counts closed by API"] += closed
        return closed

    async def add(self) -> Step:
        random, events = self.random, self.record.events
        tool = random.choices([AWAITED_TOOL, DESTRUCTIVE_TOOL], [3, 1])[0]
        call = Call(f"{self.scope}-{len(self.steps)}", self.name, tool)
        self.record.calls[call.nonce] = call
        arguments = {
            "nonce": call.nonce,
            "scope": self.scope,
            "count": True,
            # An error or a timeout has no result to carry a notice, which must then wait for the next.
            "end": random.choices(["ok", "tool_error", "rpc_error"], [8, 1, 1])[0],
            "seconds": random.choices([0, 0.01, 1.2 * CALL_TIMEOUT], [70, 27, 3])[0],
        }
        step = Step(call, tool == DESTRUCTIVE_TOOL or self.server.refuses, time.monotonic())
        self.steps.append(step)
        response = await self.exchange(self.caller.call(f"{self.name}__{tool}", arguments, id=len(self.steps)))
        step.ended = time.monotonic()
        outcome = self.read(step, response)
        call.outcomes.append(outcome)
        self.record.heard[self.name, tool, outcome] += 1
        if step.tells:
            events[f"{'notice' if step.has_notice else 'refusal'} for a count on {self.name}"] += 1
        return step

    async def exchange(self, request: bytes) -> Response | None:
        with await Connection.open(self.port) as connection:
            try:
                return await connection.ask(request)
            except (EOFError, ConnectionError):
                return None

    def read(self, step: Step, response: Response | None) -> str:
        """Fills in the step, and returns its outcome."""
        if not response or response.status == 502:
            step.source = "cut_off"
            return "unknown"
        # A replica that has started while the database is down doesn't have the session key yet.
        if response.status == 503 and self.caller.session:
            step.source = "503"
            return "no_session"
        assert response.status == 200, response
        step.has_notice = has_notice(response)
        if response.failure:
            # The failure of a hop names no server.
            is_cut_off = not response.failure.get("server") and response.failure["outcome"] == "unknown"
            step.source = "cut_off" if is_cut_off else response.failure["code"]
            step.went_down = "The session is gone" in response.text
            return str(response.failure["outcome"])
        if "result" in response.reply:
            step.count = response.reply["result"]["structuredContent"]["count"]
        return outcome_of(step.call, response)


async def gather_callers(
    wanted: dict[str, int], servers: Servers, port: int, seeds: Random, record: Record
) -> list[CountingCaller]:
    """So many callers of each server, of each era in turn."""
    callers = []
    for name, number in ((name, number) for name, many in wanted.items() for number in range(many)):
        # As one user with many threads, they hold enough sessions to be made to give way.
        user = f"{name}-counter" if servers[name].isolation == "thread" else f"{name}-counter{number}"
        caller = CountingCaller(Caller(user, f"t{number}"), name, servers[name], port, Random(seeds.random()), record)
        if number % 2:
            await caller.become_legacy()
        callers.append(caller)
    return callers

"""A session with a stdio server, with no proxy in between."""

import asyncio
import itertools
import json
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "direct", "version": "1"}}


class DirectSession:
    """Its requests may overlap."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self.pid, self._input, self._output = process.pid, process.stdin, process.stdout
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    def send(self, **message: object) -> None:
        self._input.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def request(self, method: str, params: Mapping[str, Any]) -> Any:
        request_id = next(self._ids)
        reply = self._waiting[request_id] = asyncio.get_running_loop().create_future()
        self.send(id=request_id, method=method, params=params)
        return (await reply)["result"]

    async def read_replies(self) -> None:
        async for line in self._output:
            message = json.loads(line)
            if "method" not in message:
                self._waiting.pop(message["id"]).set_result(message)
        for reply in self._waiting.values():
            reply.set_exception(EOFError("the server exited"))


@asynccontextmanager
async def direct_session(entry: Mapping[str, Any]) -> AsyncIterator[DirectSession]:
    """Starts the server of a config entry, and ends it afterwards."""
    process = await asyncio.create_subprocess_exec(
        entry["command"],
        *entry.get("args", []),
        env={**os.environ, **entry.get("env", {})},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    session = DirectSession(process)
    reading = asyncio.create_task(session.read_replies())
    try:
        await session.request("initialize", HELLO)
        session.send(method="notifications/initialized")
        yield session
    finally:
        process.kill()
        await asyncio.gather(reading, process.wait())

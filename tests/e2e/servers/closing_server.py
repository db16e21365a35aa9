"""A legacy Streamable HTTP server that gives up idle connections, and notes all that it sees."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from load import http1
from remote.delaying_relay import reset
from rig import LEGACY

# The last two send no FIN, like a firewall that has forgotten the connection. They name what a later request gets.
Ending = Literal["fin", "reset", "nothing"]


@dataclass
class ClosingServer:
    limit: int
    ending: Ending
    states_limit: bool
    # When each of the idle connections that it still serves was opened or last answered on.
    idle_since: dict[asyncio.StreamWriter, float] = field(default_factory=dict)
    runs: Counter[str] = field(default_factory=Counter)
    connections: int = 0
    probes: int = 0

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        async with await asyncio.start_server(self.serve, "127.0.0.1", 0) as listener:
            yield listener.sockets[0].getsockname()[1]

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        with suppress(EOFError, OSError, asyncio.CancelledError):
            while head := await self.next_head(reader, writer):
                (verb, *_), headers = head
                writer.write(await self.respond(verb, await http1.read_body(reader, headers)))
            while self.ending != "fin" and await reader.read(65536):
                if self.ending == "reset":
                    reset(writer)
        writer.close()

    async def next_head(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> tuple[list[str], dict[str, str]] | None:
        self.idle_since[writer] = time.monotonic()
        try:
            return await asyncio.wait_for(http1.read_head(reader), self.limit)
        except TimeoutError:
            return None
        finally:
            del self.idle_since[writer]

    async def respond(self, verb: str, body: bytes) -> bytes:
        if verb != "POST":
            self.probes += verb == "OPTIONS"
            return self.response("405 Method Not Allowed")
        request = json.loads(body)
        if "id" not in request:
            return self.response("202 Accepted")
        reply = {"jsonrpc": "2.0", "id": request["id"], "result": await self.result(request)}
        return self.response("200 OK", json.dumps(reply).encode())

    def response(self, status: str, body: bytes = b"") -> bytes:
        headers = {"Content-Type": "application/json", "Content-Length": len(body), "Mcp-Session-Id": "only"}
        stated = {"Keep-Alive": f"timeout={self.limit}"} if self.states_limit else {}
        return http1.head(f"HTTP/1.1 {status}", headers | stated) + body

    async def result(self, request: Any) -> dict[str, Any]:
        match request["method"]:
            case "initialize":
                identity = {"name": "closing", "version": "1"}
                return {"protocolVersion": LEGACY, "capabilities": {"tools": {}}, "serverInfo": identity}
            case "tools/list":
                return {"tools": [{"name": "record", "inputSchema": {"type": "object"}}]}
            case "tools/call":
                arguments = request["params"]["arguments"]
                self.runs[arguments["id"]] += 1
                await asyncio.sleep(arguments["seconds"])
                return {"content": [{"type": "text", "text": "Recorded"}]}
        return {}

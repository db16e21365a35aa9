"""A Streamable HTTP client of either era. Requests are plain bytes, so a test can stall or hang up at will."""

import asyncio
import json
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from rig import MODERN

from . import http1

LEGACY = "2025-11-25"
TERMS = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}


@dataclass
class Response:
    status: int
    headers: dict[str, str]
    body: bytes

    @cached_property
    def messages(self) -> list[Any]:
        if self.headers["content-type"] == "text/event-stream":
            return [json.loads(line[5:]) for line in self.body.splitlines() if line.startswith(b"data:")]
        return [json.loads(self.body)]

    @property
    def reply(self) -> Any:
        return self.messages[-1]

    @property
    def text(self) -> str:
        """What a tool call said, less its padding."""
        text: str = (
            self.reply["error"]["message"] if "error" in self.reply else self.reply["result"]["content"][0]["text"]
        )
        return text.rstrip()

    @property
    def failure(self) -> dict[str, Any]:
        """The proxy's own account of a failed tool call. Empty if it gave none."""
        return dict(self.reply.get("result", {}).get("_meta", {}).get("mcp-sidecar/error", {}))


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def open(cls, port: int, window: int | None = None) -> Self:
        """A small `window` keeps the kernel from taking in a reply that the client doesn't read."""
        raw = socket.socket(proto=socket.IPPROTO_TCP)
        raw.setblocking(False)
        if window:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        await asyncio.get_running_loop().sock_connect(raw, ("127.0.0.1", port))
        return cls(*await asyncio.open_connection(sock=raw))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hang_up()

    def hang_up(self) -> None:
        self.writer.transport.abort()

    async def begin(self, request: bytes) -> Response:
        """Sends a request, and reads its response as far as the body."""
        self.writer.write(request)
        (_, status, *_), headers = await http1.read_head(self.reader)
        return Response(int(status), headers, b"")

    async def finish(self, response: Response) -> Response:
        is_last = response.headers.get("connection") == "close"
        response.body = await (self.reader.read() if is_last else http1.read_body(self.reader, response.headers))
        return response

    async def ask(self, request: bytes) -> Response:
        return await self.finish(await self.begin(request))


@dataclass(frozen=True)
class Caller:
    """Makes requests in one scope. It is of the legacy era if it has a session."""

    user: str = "default"
    thread: str = "default"
    session: str | None = None
    credential: str | None = None
    profile: str | None = None

    async def initialize(self, connection: Connection) -> Self:
        hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "load", "version": "1"}}
        response = await connection.ask(self.request("POST", {"id": 0, "method": "initialize", "params": hello}))
        caller = replace(self, session=response.headers["mcp-session-id"])
        assert (await connection.ask(caller.request("POST", {"method": "notifications/initialized"}))).status == 202
        return caller

    def request(self, verb: str, message: Mapping[str, Any] | None = None, extra: Mapping[str, str] = {}) -> bytes:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode() if message else b""
        headers = {
            "Host": "127.0.0.1",
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
            "Content-Length": len(body),
            "X-Mcp-User": self.user,
            "X-Mcp-Thread": self.thread,
            **({"Mcp-Session-Id": self.session, "MCP-Protocol-Version": LEGACY} if self.session else {}),
            **({"Authorization": f"Bearer {self.credential}"} if self.credential else {}),
            **extra,
        }
        path = f"/mcp/{self.profile}" if self.profile else "/mcp"
        return http1.head(f"{verb} {path} HTTP/1.1", headers) + body

    def rpc(self, method: str, params: Mapping[str, Any], id: int = 1) -> bytes:
        if self.session:
            return self.request("POST", {"id": id, "method": method, "params": params})
        mirrored = {"MCP-Protocol-Version": MODERN, "Mcp-Method": method}
        mirrored |= {"Mcp-Name": params["name"]} if "name" in params else {}
        params = {**params, "_meta": TERMS | params.get("_meta", {})}
        return self.request("POST", {"id": id, "method": method, "params": params}, mirrored)

    def call(self, tool: str, arguments: Mapping[str, Any], meta: Mapping[str, Any] = {}, id: int = 1) -> bytes:
        return self.rpc("tools/call", {"name": tool, "arguments": arguments, "_meta": meta}, id)

    def listen(self) -> bytes:
        """Opens the standing stream of its era."""
        wanted = {"notifications": {"toolsListChanged": True}}
        return self.request("GET") if self.session else self.rpc("subscriptions/listen", wanted)

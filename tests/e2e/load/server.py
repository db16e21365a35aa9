"""An MCP server whose tools do as their arguments say, and write down each run before anything else.

Arguments: `nonce` is echoed; `seconds` is how long to take; `size` pads the result; `end` is `ok`, `tool_error` or
`rpc_error`; `count` adds one to what the session holds for the `scope`, and returns that as structured content.
A journal line is `NONCE SERVER SESSION SCOPE`.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from . import http1

MODERN = "2026-07-28"
Message = dict[str, Any]
Send = Callable[[Message], None]


def is_modern(message: Message) -> bool:
    return "io.modelcontextprotocol/protocolVersion" in message.get("params", {}).get("_meta", {})


def encode(message: Message) -> bytes:
    return json.dumps({"jsonrpc": "2.0", **message}).encode()


class Server:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.journal = os.open(options.journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.running: dict[tuple[str, Any], asyncio.Task[None]] = {}
        self.counts: Counter[tuple[str, str]] = Counter()

    def speaks(self, message: Message) -> bool:
        return self.options.era in ("both", "modern" if is_modern(message) else "legacy")

    def start(self, session: str, request: Message, send: Send) -> asyncio.Task[None]:
        """Journals at once: a call has run even if its cancellation is right behind it."""
        count = None
        if request["method"] == "tools/call" and self.speaks(request):
            given = request["params"]["arguments"]
            os.write(self.journal, f"{given['nonce']} {self.options.name} {session} {given.get('scope')}\n".encode())
            if "count" in given:
                count = self.counts[session, given["scope"]] = self.counts[session, given["scope"]] + 1
        key = (session, request["id"])
        task = self.running[key] = asyncio.create_task(self.answer(request, send, count))
        task.add_done_callback(lambda _: self.running.pop(key, None))
        return task

    def notify(self, session: str, note: Message) -> None:
        is_cancellation = note["method"] == "notifications/cancelled"
        if is_cancellation and (task := self.running.get((session, note["params"]["requestId"]))):
            task.cancel()

    async def answer(self, request: Message, send: Send, count: int | None) -> None:
        about: Message = {"capabilities": {"tools": {}}}
        fresh = {"ttlMs": 3_600_000, "cacheScope": "public"}
        reply: Message
        match request["method"] if self.speaks(request) else None:
            case "tools/call":
                reply = await self.run(request["params"], send, count)
            case "initialize":
                identity = {"name": self.options.name, "version": "1"}
                reply = {"result": {**about, "protocolVersion": "2025-11-25", "serverInfo": identity}}
            case "server/discover":
                reply = {"result": {**about, **fresh, "supportedVersions": [MODERN]}}
            case "tools/list":
                tools = [tool(number) for number in range(self.options.tools)]
                if self.options.destructive:
                    tools.append(tool(0) | {"name": "destroy", "annotations": {"destructiveHint": True}})
                if self.options.personal:
                    tools.append(tool(0) | {"name": "personal", "description": os.urandom(8).hex()})
                reply = {"result": {**fresh, "tools": tools}}
            case "ping":
                reply = {"result": {}}
            case _:
                reply = {"error": {"code": -32601, "message": "Method not found"}}
        if is_modern(request) and "result" in reply:
            reply["result"]["resultType"] = "complete"
        send({"id": request["id"], **reply})

    async def run(self, params: Message, send: Send, count: int | None) -> Message:
        given = params["arguments"]
        if (token := params.get("_meta", {}).get("progressToken")) is not None:
            progress = {"progressToken": token, "progress": 1, "message": given["nonce"]}
            send({"method": "notifications/progress", "params": progress})
        if self.options.blocking:
            time.sleep(given.get("seconds", 0))
        elif "seconds" in given:
            await asyncio.sleep(given["seconds"])
        if given.get("end") == "rpc_error":
            return {"error": {"code": 1, "message": given["nonce"]}}
        content = [{"type": "text", "text": given["nonce"].ljust(given.get("size", 0))}]
        facts = {name: value for name, value in {"count": count, "mark": self.options.mark}.items() if value}
        structured = {"structuredContent": facts} if facts else {}
        return {"result": {"content": content, **structured, "isError": given.get("end") == "tool_error"}}


def tool(number: int) -> Message:
    fields = {"nonce": "string", "scope": "string", "end": "string", "seconds": "number", "size": "integer"}
    schema = {"type": "object", "properties": {name: {"type": kind} for name, kind in fields.items()}}
    return {"name": f"tool{number}", "description": "Does as its arguments say. " * 8, "inputSchema": schema}


async def serve_stdio(server: Server) -> None:
    reader, session = asyncio.StreamReader(limit=1 << 26), f"process-{os.urandom(8).hex()}"
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)

    def send(message: Message) -> None:
        sys.stdout.buffer.write(encode(message) + b"\n")
        sys.stdout.buffer.flush()

    while (line := await reader.readline()).endswith(b"\n"):
        message = json.loads(line)
        server.start(session, message, send) if "id" in message else server.notify(session, message)


class HttpConnection:
    """Streamable HTTP. A modern request has no session, which the journal shows as `-`."""

    STREAM = http1.head("HTTP/1.1 200 OK", {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})

    def __init__(self, server: Server, sessions: set[str], writer: asyncio.StreamWriter) -> None:
        self.server, self.sessions, self.writer = server, sessions, writer

    def respond(self, status: int, body: bytes = b"", session: str = "-") -> None:
        headers = {"Content-Type": "application/json", "Content-Length": len(body)}
        headers |= {"Mcp-Session-Id": session} if session != "-" else {}
        self.writer.write(http1.head(f"HTTP/1.1 {status} -", headers) + body)

    async def converse(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, EOFError):
            while True:
                async with asyncio.timeout(self.server.options.keep_alive):
                    (verb, *_), headers = await http1.read_head(reader)
                body, session = await http1.read_body(reader, headers), headers.get("mcp-session-id", "-")
                if session != "-" and session not in self.sessions:
                    self.respond(404)
                elif verb == "GET":
                    self.writer.write(self.STREAM)
                    await reader.read()
                elif verb == "DELETE":
                    self.sessions.discard(session)
                    self.respond(200)
                else:
                    await self.post(session, json.loads(body))
        self.writer.close()

    async def post(self, session: str, message: Message) -> None:
        if "id" not in message:
            self.server.notify(session, message)
            return self.respond(202)
        if not self.server.speaks(message):
            return self.respond(400, encode({"id": None, "error": {"code": -32600, "message": "Wrong era"}}))
        if message["method"] == "initialize":
            self.sessions.add(session := os.urandom(8).hex())
        is_streamed = "progressToken" in message.get("params", {}).get("_meta", {})

        def send(said: Message) -> None:
            if is_streamed:
                self.writer.write(http1.chunk(b"data: %b\n\n" % encode(said)))
            else:
                self.respond(200, encode(said), session)

        self.writer.write(self.STREAM if is_streamed else b"")
        await asyncio.wait([task := self.server.start(session, message, send)])
        if task.cancelled():
            raise EOFError
        self.writer.write(http1.chunk(b"") if is_streamed else b"")


async def serve_http(server: Server) -> None:
    sessions: set[str] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Coroutine[None, None, None]:
        return HttpConnection(server, sessions, writer).converse(reader)

    await (await asyncio.start_server(accept, "127.0.0.1", server.options.port, backlog=1024)).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("era", choices=["legacy", "modern", "both"])
    parser.add_argument("--journal", default=os.devnull)
    parser.add_argument("--tools", type=int, default=2, help="how many to list")
    parser.add_argument("--destructive", action="store_true", help="also list `destroy`, with that hint")
    parser.add_argument("--personal", action="store_true", help="also list a tool that differs each time")
    parser.add_argument("--blocking", action="store_true", help="do nothing else while a call takes its time")
    parser.add_argument("--mark", help="return this as structured content, to show what the process was given")
    parser.add_argument("--port", type=int, help="serve HTTP, and not stdio")
    parser.add_argument("--keep-alive", type=float, help="close connections that are idle for so many seconds")
    server = Server(parser.parse_args())
    asyncio.run(serve_http(server) if server.options.port else serve_stdio(server))

"""A legacy HTTP MCP server, in a thread, that sends the very text that a test gives it. It is a hook too."""

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any

import pytest

from rig import serving
from servers import scripted_server


def definition(name: str) -> str:
    return json.dumps({"name": name, "inputSchema": {"type": "object"}})


@dataclass
class RawServer:
    """A call's arguments choose its answer: `status` is a bare one, and `error` is the code of a JSON-RPC error.

    With `hold`, it waits for `release`. As a hook, at /call and /result, it denies a call whose `deny` is that path.
    """

    origin: str = ""
    tools: list[str] = field(default_factory=lambda: [definition("act")])
    result: str = '{"content": []}'
    # The path, headers and text of each call.
    calls: list[tuple[str, dict[str, str], str]] = field(default_factory=list)
    release: threading.Event = field(default_factory=threading.Event)
    may_list: threading.Event = field(default_factory=threading.Event)

    @property
    def entry(self) -> dict[str, Any]:
        return {"url": f"{self.origin}/mcp"}

    def answer(self, path: str, headers: dict[str, str], text: str) -> tuple[int, str]:
        request = json.loads(text)
        if path in ("/call", "/result"):
            return 200, '{"deny": "not this one"}' if request["arguments"].get("deny") == path else "{}"
        match request["method"]:
            case "initialize":
                member = '"result": ' + json.dumps(scripted_server.result("initialize", {}))
            case "tools/list":
                self.may_list.wait()
                member = '"result": {"tools": [' + ",".join(self.tools) + "]}"
            case "tools/call":
                self.calls.append((path, headers, text))
                arguments = request["params"]["arguments"]
                if "hold" in arguments:
                    self.release.wait()
                if "status" in arguments:
                    return arguments["status"], ""
                member = f'"result": {self.result}'
                if "error" in arguments:
                    member = '"error": ' + json.dumps({"code": arguments["error"], "message": "no such order"})
            case _:
                return 400 if "id" in request else 202, ""
        return 200, f'{{"jsonrpc": "2.0", "id": {json.dumps(request["id"])}, {member}}}'


@pytest.fixture(name="raw")
def raw_server() -> Iterator[RawServer]:
    raw = RawServer()
    raw.may_list.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            text = self.rfile.read(int(self.headers["Content-Length"])).decode()
            status, body = raw.answer(self.path, {name.lower(): value for name, value in self.headers.items()}, text)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body.encode())

    with serving(Handler) as raw.origin:
        yield raw
        raw.release.set()
        raw.may_list.set()

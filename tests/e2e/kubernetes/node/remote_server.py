"""An MCP server over HTTP, at the address and port given. Its tool `whoami` returns the caller's bearer token."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_notification = "id" not in request
        body = "" if is_notification else json.dumps({"jsonrpc": "2.0", "id": request["id"], **self.answer(request)})
        self.send_response(202 if is_notification else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self) -> None:
        self.send_error(405)

    def answer(self, request: Any) -> dict[str, Any]:
        match request["method"]:
            case "initialize":
                about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "remote", "version": "1"}}
                return {"result": {"protocolVersion": "2025-11-25", **about}}
            case "ping":
                return {"result": {}}
            case "tools/list":
                return {"result": {"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]}}
            case "tools/call":
                token = self.headers["Authorization"].removeprefix("Bearer ")
                return {"result": {"content": [{"type": "text", "text": token}]}}
            case _:
                return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()

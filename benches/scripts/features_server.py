"""A legacy stdio server for `features.py`, whose one tool returns its arguments.

Given a folder, it writes that in place of `/workspace`, as a server that knows only real paths would.
"""

import json
import sys
from typing import Any

FIELDS = {"path": {"type": "string"}, "text": {"type": "string"}, "rows": {"type": "array"}}
ECHO = {"name": "echo", "inputSchema": {"type": "object", "properties": FIELDS}}


def echo(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        "content": [{"type": "text", "text": arguments["text"]}],
        "structuredContent": {"path": arguments["path"], "rows": arguments["rows"]},
    }


def answer(request: dict[str, Any]) -> dict[str, Any]:
    match request["method"]:
        case "initialize":
            identity = {"name": "features", "version": "1"}
            return {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": identity}}
        case "tools/list":
            return {"result": {"tools": [ECHO]}}
        case "tools/call":
            return {"result": echo(request["params"]["arguments"])}
        case "ping":
            return {"result": {}}
        case _:
            return {"error": {"code": -32601, "message": "Method not found"}}


def main() -> None:
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if "id" not in request:
            continue
        # The clients send non-ASCII text as `\u` escapes, so raw UTF-8 here has the proxy meet both forms.
        reply = json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer(request)}, ensure_ascii=False)
        if len(sys.argv) > 1:
            reply = reply.replace("/workspace/", f"{sys.argv[1]}/")
        sys.stdout.buffer.write(reply.encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()

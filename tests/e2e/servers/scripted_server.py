"""A legacy stdio MCP server that a test can script.

It lists the tools in the JSON file that its first argument names, read afresh each time, and writes its other
arguments and `$NOTE` to stderr. A call returns the params that it came with, as an error if the arguments say `fail`.
"""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def entry(tools_file: Path, tools: Mapping[str, str], *stderr: str) -> dict[str, Any]:
    """Makes it list these names and descriptions, and returns its config entry."""
    definitions = [
        {"name": name, "description": text, "inputSchema": {"type": "object"}} for name, text in tools.items()
    ]
    tools_file.write_text(json.dumps(definitions))
    return {"command": sys.executable, "args": [__file__, str(tools_file), *stderr]}


def result(method: str, params: dict[str, Any]) -> dict[str, Any]:
    match method:
        case "initialize":
            identity = {"name": "scripted", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": identity}
        case "tools/list":
            return {"tools": json.loads(Path(sys.argv[1]).read_text())}
        case "tools/call":
            return {"content": [], "structuredContent": params, "isError": "fail" in params["arguments"]}
    return {}


if __name__ == "__main__":
    print(*sys.argv[2:], os.environ.get("NOTE", ""), sep="\n", file=sys.stderr, flush=True)
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = {
                "jsonrpc": "2.0",
                "id": request["id"],
                "result": result(request["method"], request.get("params", {})),
            }
            print(json.dumps(reply), flush=True)

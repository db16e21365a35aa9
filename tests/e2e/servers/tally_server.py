"""A legacy stdio MCP server that counts its calls. Its tools differ only in the form of their results."""

import json
import sys
from itertools import count
from typing import Any

SCHEMA = {"type": "object", "properties": {"tally": {"type": "string"}}, "required": ["tally"]}
# A tool may return `structuredContent` without declaring a schema for it.
TOOLS: dict[str, dict[str, Any]] = {"text": {}, "structured": {}, "with_schema": {"outputSchema": SCHEMA}}
calls = count(1)


def result(request: Any) -> dict[str, Any]:
    match request["method"]:
        case "initialize":
            identity = {"name": "tally", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": identity}
        case "tools/list":
            return {"tools": [{"name": name, "inputSchema": {"type": "object"}, **it} for name, it in TOOLS.items()]}
        case "tools/call":
            tally = f"Counted to {next(calls)}."
            structured = {} if request["params"]["name"] == "text" else {"structuredContent": {"tally": tally}}
            return {"content": [{"type": "text", "text": tally}], **structured}
    return {}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result(request)}), flush=True)

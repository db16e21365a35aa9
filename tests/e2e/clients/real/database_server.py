"""A legacy stdio MCP server for the database in its working folder, which is read-only if `read-only` exists there.

Its one tool, `sql`, only appends each query to `queries.txt` in that folder.
"""

import json
import sys
from pathlib import Path
from typing import Any

READ_ONLY_FILE, QUERIES_FILE = "read-only", "queries.txt"


def result(request: Any) -> dict[str, Any]:
    match request["method"]:
        case "initialize":
            identity = {"name": "database", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": identity}
        case "tools/list":
            hints = {"annotations": {"readOnlyHint": True}} if Path(READ_ONLY_FILE).exists() else {}
            return {"tools": [{"name": "sql", "inputSchema": {"type": "object"}, **hints}]}
        case "tools/call":
            with open(QUERIES_FILE, "a") as queries:
                print(request["params"]["arguments"]["query"], file=queries)
            return {"content": [{"type": "text", "text": "done"}]}
    return {}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result(request)}), flush=True)

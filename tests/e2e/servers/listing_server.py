"""A legacy stdio MCP server that only lists: `listing_server.py FILE`, where the file maps methods to results."""

import json
import sys
from pathlib import Path

HANDSHAKE = {
    "protocolVersion": "2025-11-25",
    "capabilities": {"tools": {}, "prompts": {}, "resources": {}},
    "serverInfo": {"name": "listing", "version": "1"},
}

if __name__ == "__main__":
    results = {"initialize": HANDSHAKE, **json.loads(Path(sys.argv[1]).read_text())}
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = results.get(request["method"], {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)

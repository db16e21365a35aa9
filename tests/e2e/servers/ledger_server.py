"""A stateless stdio MCP server that leaves proof of each call.

`record {id}` appends the id to the file `$REPLICA.ledger`. While `$REPLICA.hold` exists, it then creates
`$REPLICA.held.ID` and keeps its reply back.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

REPLICA = os.environ["REPLICA"]


def record(call: str) -> None:
    with open(f"{REPLICA}.ledger", "a") as ledger:
        ledger.write(f"{call}\n")
    while Path(f"{REPLICA}.hold").exists():
        Path(f"{REPLICA}.held.{call}").touch()
        time.sleep(0.02)


def answer(request: Any) -> None:
    result: Any = {}
    match request["method"]:
        case "initialize":
            identity = {"name": "ledger", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": identity}
        case "tools/list":
            result = {"tools": [{"name": "record", "inputSchema": {"type": "object"}}]}
        case "tools/call":
            record(request["params"]["arguments"]["id"])
            result = {"content": [{"type": "text", "text": REPLICA}]}
    # One write, so that the replies of two threads can't mix.
    os.write(1, json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode() + b"\n")


for message in map(json.loads, sys.stdin):
    if "id" in message:
        threading.Thread(target=answer, args=[message], daemon=True).start()

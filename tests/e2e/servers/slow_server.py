"""A legacy stdio MCP server whose one tool is slow: `slow_server.py JOURNAL`.

`build {target, seconds}` notes in the journal when it begins and when it has ended. Like many tools, it can't be
cancelled.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

INPUT = {"type": "object", "properties": {"target": {"type": "string"}, "seconds": {"type": "number"}}}
OUTPUT = {"type": "object", "properties": {"report": {"type": "string"}}, "required": ["report"]}


def report(target: str) -> str:
    return f"Built {target} without errors."


def reply(request: Any, result: Any) -> None:
    # One write, so that the replies of two threads can't mix.
    os.write(1, json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode() + b"\n")


def build(request: Any, target: str, seconds: float) -> None:
    with Path(sys.argv[1]).open("a", buffering=1) as journal:
        journal.write(f"began {target}\n")
        time.sleep(seconds)
        journal.write(f"ended {target}\n")
    text = report(target)
    reply(request, {"content": [{"type": "text", "text": text}], "structuredContent": {"report": text}})


def answer(request: Any) -> None:
    match request["method"]:
        case "initialize":
            identity = {"name": "slow", "version": "1"}
            reply(request, {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": identity})
        case "tools/list":
            reply(request, {"tools": [{"name": "build", "inputSchema": INPUT, "outputSchema": OUTPUT}]})
        case "tools/call":
            build(request, **request["params"]["arguments"])
        case _:
            reply(request, {})


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            threading.Thread(target=answer, args=[message], daemon=True).start()

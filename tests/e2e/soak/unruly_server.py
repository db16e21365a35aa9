"""A legacy stdio MCP server that misbehaves on request. It imports little, because tests start hundreds of it.

It can't start in a folder that holds a file named `BROKEN`. Its resources are named after its folder. Its one tool,
`act`, answers with the JSON text `{pid, nonce, calls, listings}`; the last two count what this process has served.

    nonce      is echoed
    size       pads the result to so many bytes
    seconds    delays the result
    die        exits without an answer
    freeze     stops the process
    flood      sends so many progress notifications, and no answer
    stubborn   from now on, ignores SIGTERM and the end of its input
    restless   from now on, announces list changes without end
"""

import json
import os
import signal
import sys
import threading
import time
from typing import Any

COMMAND = {"command": sys.executable, "args": ["-I", "-S", __file__], "protocol": "legacy"}
NOTE_BYTES = 8000
RESOURCES = 200


class Server:
    def __init__(self) -> None:
        self.output = threading.Lock()
        self.calls = self.listings = 0
        self.is_stubborn = self.is_restless = False

    def send(self, **message: Any) -> None:
        with self.output:
            print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

    def serve(self) -> None:
        for request in map(json.loads, sys.stdin):
            if request["method"] == "tools/call":
                self.act(request["id"], request["params"])
            elif "id" in request:
                self.send(id=request["id"], result=self.describe(request["method"]))
        if self.is_stubborn:
            time.sleep(60)

    def describe(self, method: str) -> dict[str, Any]:
        match method:
            case "initialize":
                capabilities = {"tools": {"listChanged": True}, "resources": {"listChanged": True}}
                identity = {"name": "unruly", "version": "1"}
                return {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": identity}
            case "tools/list":
                self.listings += 1
                edition = self.listings if self.is_restless else 0
                return {"tools": [{"name": "act", "description": f"v{edition}", "inputSchema": {"type": "object"}}]}
            case "resources/list":
                return {"resources": [{"uri": f"note://{os.getcwd()}/{n}", "name": str(n)} for n in range(RESOURCES)]}
            case "resources/templates/list":
                return {"resourceTemplates": []}
        return {}

    def act(self, id: Any, params: dict[str, Any]) -> None:
        given = params["arguments"]
        self.calls += 1
        if "die" in given:
            os._exit(1)
        if "freeze" in given:
            signal.raise_signal(signal.SIGSTOP)
        if "stubborn" in given:
            self.is_stubborn = True
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if "restless" in given and not self.is_restless:
            self.is_restless = True
            threading.Thread(target=self.announce_changes, daemon=True).start()
        if "flood" in given:
            note = {"progressToken": params["_meta"]["progressToken"], "message": " " * NOTE_BYTES}
            for number in range(given["flood"]):
                self.send(method="notifications/progress", params={**note, "progress": number})
            return
        report = {"pid": os.getpid(), "nonce": given.get("nonce"), "calls": self.calls, "listings": self.listings}
        result = {"content": [{"type": "text", "text": json.dumps(report).ljust(given.get("size", 0))}]}
        timer = threading.Timer(given.get("seconds", 0), self.send, kwargs={"id": id, "result": result})
        timer.daemon = True
        timer.start()

    def announce_changes(self) -> None:
        while True:
            self.send(method="notifications/tools/list_changed")
            self.send(method="notifications/resources/list_changed")
            time.sleep(0.005)


if __name__ == "__main__":
    if os.path.exists("BROKEN"):
        sys.exit("this workspace is broken")
    Server().serve()

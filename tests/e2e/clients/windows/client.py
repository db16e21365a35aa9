"""A legacy MCP client of one process, over its stdin and stdout."""

import json
import select
import subprocess
from collections.abc import Mapping
from itertools import count
from typing import Any

from rig import LEGACY

REPLY_SECONDS = 120


class Client:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self.process, self.stdin, self.stdout = process, process.stdin, process.stdout
        self.ids, self.unread = count(), b""

    def greet(self) -> None:
        identity = {"name": "benchmark", "version": "1"}
        self._request("initialize", {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": identity})
        self._send({"method": "notifications/initialized"})

    def greet_and_list(self) -> list[str]:
        """Does the handshake, and returns the names of the tools."""
        self.greet()
        return [tool["name"] for tool in self._request("tools/list", {})["tools"]]

    def call(self, tool: str, arguments: Mapping[str, Any]) -> str:
        """Returns the text of the result, which must be a success."""
        result = self._request("tools/call", {"name": tool, "arguments": arguments})
        assert not result.get("isError"), f"{tool}: {result}"
        return "".join(part.get("text", "") for part in result["content"])

    def close(self) -> None:
        self.stdin.close()
        self.stdout.close()
        self.process.terminate()
        self.process.wait()

    def _request(self, method: str, params: Mapping[str, Any]) -> Any:
        self._send({"id": next(self.ids), "method": method, "params": params})
        # Notifications may come before the reply.
        while "method" in (message := self._receive()):
            pass
        assert "result" in message, f"{self.process.args!r}, {method}: {message}"
        return message["result"]

    def _send(self, message: Mapping[str, Any]) -> None:
        self.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def _receive(self) -> Any:
        while b"\n" not in self.unread:
            assert select.select([self.stdout], [], [], REPLY_SECONDS)[0], f"{self.process.args!r} doesn't answer"
            more = self.stdout.read(1 << 16)
            assert more, f"{self.process.args!r} has ended"
            self.unread += more
        line, _, self.unread = self.unread.partition(b"\n")
        return json.loads(line)

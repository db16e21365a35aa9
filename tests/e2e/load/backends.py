"""Starts `server.py`, or has the proxy start it."""

import socket
import sys
from typing import Any

from rig import E2E, Rig, free_port, until

MODULE = ["-B", "-S", "-m", "load.server"]


def stdio_entry(*arguments: str) -> dict[str, Any]:
    return {"command": sys.executable, "args": [*MODULE, *arguments], "cwd": str(E2E)}


class HttpBackend:
    def __init__(self, rig: Rig, name: str, *arguments: str) -> None:
        self.rig, self.name, self.port = rig, name, free_port()
        self.argv = [sys.executable, *MODULE, name, *arguments, f"--port={self.port}"]
        self.start()

    def entry(self) -> dict[str, Any]:
        return {"url": f"http://127.0.0.1:{self.port}/mcp"}

    def start(self) -> None:
        self.process = self.rig.spawn(self.name, self.argv, cwd=E2E)
        until(self._listens, self.name)

    def _listens(self) -> bool:
        assert self.process.poll() is None, (self.rig.folder / f"{self.name}.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
